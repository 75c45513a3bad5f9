"""Requests in the background.

A request never touches a widget or a screen. It stores its outcome and posts `Changed`, which Textual
drops if the listener is closing. So it does not matter when an answer arrives, or what was closed meanwhile.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Generic, ParamSpec, TypeVar

from textual.message import Message
from textual.message_pump import MessagePump

from geowatch.errors import GeowatchError

Answer = TypeVar("Answer")
Arguments = ParamSpec("Arguments")

SETTLE = 0.08
"""A held-down cursor key passes many rows: ask only about the one that it stops on."""


class Changed(Message, bubble=False):
    def can_replace(self, message: Message) -> bool:
        return isinstance(message, Changed)


class Requests:
    """Owns every background task, so that closing it ends them all."""

    def __init__(self, monotonic: Callable[[], float]) -> None:
        self.monotonic = monotonic
        self.listeners: list[MessagePump] = []
        self.pace = 1.0
        """Seconds between polls."""
        self.paused = False
        self.open = True
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Callable[[], Coroutine[None, None, None]]) -> asyncio.Task[None] | None:
        if not self.open:
            return None
        task = asyncio.create_task(work())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def announce(self) -> None:
        for listener in self.listeners if self.open else ():
            listener.post_message(Changed())

    def stop(self) -> None:
        self.open = False
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        self.stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class BackgroundCall(Generic[Answer]):
    """One request, never repeated by itself, and its outcome."""

    def __init__(self, requests: Requests) -> None:
        self.value: Answer | None = None
        self.error: GeowatchError | None = None
        self.asked_at: float | None = None
        """Set while an answer is awaited."""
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
        """Keeps the last outcome."""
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
            # Only the kind is shown: a library's message could quote a header, and so the token.
            self.error = GeowatchError(f"The request failed unexpectedly ({type(error).__name__}).")
        self.asked_at = None
        self._requests.announce()


class PolledResource(BackgroundCall[Answer]):
    """A question asked again and again. A failure leaves the last answer in place."""

    def __init__(
        self,
        requests: Requests,
        every: float = 1,
        final: Callable[[Answer], bool] | None = None,
        *,
        pausable: bool = True,
    ) -> None:
        """Polls once in `every` paces, until an answer is `final`."""
        super().__init__(requests)
        self._every = every
        self._final = final
        self._pausable = pausable
        self._question: object = None
        self._fetch: Callable[[], Awaitable[Answer]] | None = None

    def follow(
        self, ask: Callable[Arguments, Awaitable[Answer]], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        """Does nothing if this is the question already. Another question's answer is dropped at once."""
        question = (ask, args, kwargs)
        if question != self._question:
            delay = SETTLE if self._task is not None else 0
            self.clear()
            self._question, self._fetch = question, lambda: ask(*args, **kwargs)
            self._begin(delay)
        elif self._task is None and not (
            self._settled() or (self._pausable and self._requests.paused and self.value)
        ):
            self._begin(0)

    def again(self) -> None:
        """Ask now, even while paused."""
        self.stop()
        self._begin(0)

    def clear(self) -> None:
        super().clear()
        self._question = self._fetch = None

    def _settled(self) -> bool:
        return bool(self._final and self.value is not None and self.error is None and self._final(self.value))

    def _begin(self, delay: float) -> None:
        if (fetch := self._fetch) is not None:
            self._task = self._requests.spawn(lambda: self._poll(fetch, delay))

    async def _poll(self, fetch: Callable[[], Awaitable[Answer]], delay: float) -> None:
        await asyncio.sleep(delay)
        await self._ask(fetch)
        while not self._settled():
            await asyncio.sleep(self._requests.pace * (min(self._every, 1) if self.error else self._every))
            if not (self._pausable and self._requests.paused):
                await self._ask(fetch)
