"""Makes broker calls that a poll can do without, so that a slow one does not delay the poll."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from geowatch.brokers import BrokerDown, BrokerError

Result = TypeVar("Result")
Call = Callable[[], Coroutine[Any, Any, Result]]

GRACE = 0.25


class Calls(Generic[Result]):
    """A late call runs on to its own deadline, and is not repeated meanwhile.

    Until it has succeeded again, later polls wait for it only a moment longer than for the others.
    """

    def __init__(self) -> None:
        self._running: dict[int, asyncio.Task[Result]] = {}
        self._late: set[int] = set()

    async def make(self, call: Call[Result], timeout: float) -> Result | BrokerError:
        return (await self.make_all({0: call}, timeout))[0]

    async def make_all(
        self, calls: Mapping[int, Call[Result]], timeout: float
    ) -> dict[int, Result | BrokerError]:
        self._late &= calls.keys()
        tasks = {key: self._start(key, call) for key, call in calls.items() if key not in self._running}
        if trusted := [task for key, task in tasks.items() if key not in self._late]:
            await asyncio.wait(trusted, timeout=timeout)
        if pending := [task for task in tasks.values() if not task.done()]:
            await asyncio.wait(pending, timeout=GRACE)
        return {key: self._outcome(key, tasks.get(key)) for key in calls}

    async def close(self) -> None:
        """A client library can swallow a cancellation, so it is repeated."""
        while running := [task for task in self._running.values() if not task.done()]:
            for task in running:
                task.cancel()
            await asyncio.wait(running, timeout=1)

    def _start(self, key: int, call: Call[Result]) -> asyncio.Task[Result]:
        task = self._running[key] = asyncio.create_task(call())
        task.add_done_callback(partial(self._ended, key))
        return task

    def _ended(self, key: int, task: asyncio.Task[Result]) -> None:
        del self._running[key]
        if not task.cancelled() and not isinstance(task.exception(), BrokerDown):
            self._late.discard(key)

    def _outcome(self, key: int, task: asyncio.Task[Result] | None) -> Result | BrokerError:
        if task is None or not task.done() or task.cancelled():
            self._late.add(key)
            return BrokerDown("The broker did not answer in time.")
        try:
            return task.result()
        except BrokerError as error:
            return error
