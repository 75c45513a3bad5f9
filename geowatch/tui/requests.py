"""Runs API requests in the background.

A request never touches a widget or a screen. It stores its outcome and posts `Changed`, which Textual
drops if the listener is closing. So a response is safe at any time, even after its screen has closed.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Generic, ParamSpec, TypeVar

from textual.message import Message
from textual.message_pump import MessagePump

from geowatch.errors import GeowatchError
from geowatch.tasks import cancel_and_wait

Answer = TypeVar("Answer")
Arguments = ParamSpec("Arguments")

DEBOUNCE_SECONDS = 0.08
"""A held cursor key passes many rows. This delay avoids a request for each of them."""


class Changed(Message, bubble=False):
    """Tells a screen to redraw. Several queued messages count as one."""

    def can_replace(self, message: Message) -> bool:
        return isinstance(message, Changed)


class Requests:
    """Owns every background task, so that closing it ends them all."""

    def __init__(self, monotonic: Callable[[], float]) -> None:
        self.monotonic = monotonic
        self.listeners: list[MessagePump] = []
        self.poll_seconds = 1.0
        """Seconds between polls."""
        self.refresh_off = False
        self.open = True
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Callable[[], Coroutine[None, None, None]]) -> asyncio.Task[None] | None:
        if not self.open:
            return None
        task = asyncio.create_task(work())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def notify(self) -> None:
        for listener in self.listeners if self.open else ():
            listener.post_message(Changed())

    def stop(self) -> None:
        self.open = False
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        self.open = False
        await cancel_and_wait(self._tasks)


class BackgroundCall(Generic[Answer]):
    """Runs one request in the background, and stores its value or error. It never retries."""

    def __init__(self, requests: Requests) -> None:
        self.value: Answer | None = None
        self.error: GeowatchError | None = None
        self.asked_at: float | None = None
        """When the request was sent. None if no request is in flight."""
        self.answered_at = 0.0
        self._requests = requests
        self._task: asyncio.Task[None] | None = None

    @property
    def pending(self) -> bool:
        return self._task is not None and not self._task.done() and self.value is None and self.error is None

    def start(self, fetch: Callable[[], Awaitable[Answer]]) -> None:
        self.clear()
        self._task = self._requests.spawn(lambda: self._ask(fetch))

    def stop(self) -> None:
        """Cancel the request, and keep the last value and error."""
        if self._task is not None:
            self._task.cancel()
        self._task = self.asked_at = None

    def clear(self) -> None:
        self.stop()
        self.value = self.error = None

    async def _ask(self, fetch: Callable[[], Awaitable[Answer]]) -> None:
        self.asked_at = self._requests.monotonic()
        try:
            self.value, self.error = await fetch(), None
            self.answered_at = self._requests.monotonic()
        except GeowatchError as error:
            self.error = error
        except Exception as error:
            # Show only the type: a library's message could quote the header that holds the token.
            self.error = GeowatchError(f"The request failed unexpectedly ({type(error).__name__}).")
        self.asked_at = None
        self._requests.notify()


class PolledResource(BackgroundCall[Answer]):
    """Repeats a request at an interval. After a failure it keeps the last value."""

    def __init__(
        self,
        requests: Requests,
        every: float = 1,
        final: Callable[[Answer], bool] | None = None,
        *,
        pausable: bool = True,
    ) -> None:
        """Poll once in `every` poll intervals, until `final` returns true for a value."""
        super().__init__(requests)
        self._every = every
        self._final = final
        self._pausable = pausable
        self._call: object = None
        self._fetch: Callable[[], Awaitable[Answer]] | None = None

    def follow(
        self, ask: Callable[Arguments, Awaitable[Answer]], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        """Poll this call. If it differs from the current call, the old value is dropped at once."""
        call = (ask, args, kwargs)
        if call != self._call:
            delay = DEBOUNCE_SECONDS if self._task is not None else 0
            self.clear()
            self._call, self._fetch = call, lambda: ask(*args, **kwargs)
            self._begin(delay)
        elif self._task is None and not (
            self._has_final_value() or (self._pausable and self._requests.refresh_off and self.value)
        ):
            self._begin(0)

    def poll_now(self) -> None:
        """Poll now, even while automatic refresh is off."""
        self.stop()
        self._begin(0)

    def poll_soon(self) -> None:
        """Poll after a short delay. Calls that follow each other quickly cause one request."""
        self.stop()
        self._begin(DEBOUNCE_SECONDS)

    def clear(self) -> None:
        super().clear()
        self._call = self._fetch = None

    def _has_final_value(self) -> bool:
        return bool(self._final and self.value is not None and self.error is None and self._final(self.value))

    def _begin(self, delay: float) -> None:
        if (fetch := self._fetch) is not None:
            self._task = self._requests.spawn(lambda: self._poll(fetch, delay))

    async def _poll(self, fetch: Callable[[], Awaitable[Answer]], delay: float) -> None:
        await asyncio.sleep(delay)
        await self._ask(fetch)
        while not self._has_final_value():
            await asyncio.sleep(
                self._requests.poll_seconds * (min(self._every, 1) if self.error else self._every)
            )
            if not (self._pausable and self._requests.refresh_off):
                await self._ask(fetch)
