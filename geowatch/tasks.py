"""Ends asyncio tasks, and waits for events."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

_CANCEL_AGAIN_SECONDS = 4


async def cancel_and_wait(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel the tasks, and return when all have ended. Their results and errors are dropped.

    A client library can swallow a cancellation that meets one of its own timeouts, so it is repeated.
    """
    tasks = list(tasks)
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=_CANCEL_AGAIN_SECONDS)
    for task in tasks:
        if not task.cancelled():
            task.exception()


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    """Wait at most `seconds` for the event."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
