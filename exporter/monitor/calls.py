"""Broker calls made side by side, so that a dead server's share does not hold up the rest."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from geowatch.brokers import BrokerDown, BrokerError

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

GRACE = 0.25


class Calls(Generic[Key, Result]):
    """A late call runs on to its own deadline, and is not repeated meanwhile.

    Until it has once succeeded, later rounds wait for it only a moment longer than for the others.
    """

    def __init__(self) -> None:
        self._running: dict[Key, asyncio.Task[Result]] = {}
        self._late: set[Key] = set()

    async def make(
        self, calls: Mapping[Key, Callable[[], Coroutine[Any, Any, Result]]], patience: float
    ) -> dict[Key, Result | BrokerError]:
        self._late &= calls.keys()
        tasks = {key: self._start(key, call) for key, call in calls.items() if key not in self._running}
        if trusted := [task for key, task in tasks.items() if key not in self._late]:
            await asyncio.wait(trusted, timeout=patience)
        if pending := [task for task in tasks.values() if not task.done()]:
            await asyncio.wait(pending, timeout=GRACE)
        return {key: self._outcome(key, tasks.get(key)) for key in calls}

    async def close(self) -> None:
        """A client library can swallow a cancellation, so it is repeated."""
        while running := [task for task in self._running.values() if not task.done()]:
            for task in running:
                task.cancel()
            await asyncio.wait(running, timeout=1)

    def _start(self, key: Key, call: Callable[[], Coroutine[Any, Any, Result]]) -> asyncio.Task[Result]:
        task = self._running[key] = asyncio.create_task(call())
        task.add_done_callback(partial(self._ended, key))
        return task

    def _ended(self, key: Key, task: asyncio.Task[Result]) -> None:
        del self._running[key]
        if not task.cancelled() and not isinstance(task.exception(), BrokerDown):
            self._late.discard(key)

    def _outcome(self, key: Key, task: asyncio.Task[Result] | None) -> Result | BrokerError:
        if task is None or not task.done() or task.cancelled():
            self._late.add(key)
            return BrokerDown("The broker did not answer in time.")
        try:
            return task.result()
        except BrokerError as error:
            return error
