"""Waiting for conditions. Limits are generous: they only bound a failure."""

import asyncio
import inspect
import time

PATIENCE = 90


def _late(condition, what, timeout):
    where = getattr(condition, "__code__", None)
    name = what or (f"{where.co_filename}:{where.co_firstlineno}" if where else repr(condition))
    return AssertionError(f"not true after {timeout} s: {name() if callable(name) else name}")


def until(condition, what=None, *, timeout=PATIENCE, every=0.05):
    """The first true result of `condition()`. `what` is text, or a function that gives it on failure."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise _late(condition, what, timeout)
        time.sleep(every)
    return result


async def eventually(condition, what=None, *, timeout=PATIENCE, every=0.05):
    """`until` for coroutines; the condition may be async."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if time.monotonic() > deadline:
            raise _late(condition, what, timeout)
        await asyncio.sleep(every)
