"""Retries requests and sends them to several brokers, because any broker may be down or frozen."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar

from geowatch.brokers.errors import BrokerDown, BrokerError, LoginFailed
from geowatch.tasks import cancel_and_wait

NEXT_BROKER_DELAY = 0.5
"""Seconds to wait for one broker before the request also goes to the next."""

Key = TypeVar("Key")
Answer = TypeVar("Answer")


class RetriableError(BrokerDown):
    """A temporary failure, such as a change of leader or coordinator. Try again soon."""


async def retry(attempt: Callable[[], Awaitable[Answer]], seconds: float) -> Answer:
    deadline, pause = time.monotonic() + seconds, 0.02
    while True:
        try:
            return await attempt()
        except RetriableError:
            if time.monotonic() + pause > deadline:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.5)


@contextlib.asynccontextmanager
async def _task_scope() -> AsyncIterator[dict[asyncio.Task[Any], Any]]:
    tasks: dict[asyncio.Task[Any], Any] = {}
    try:
        yield tasks
    finally:
        await cancel_and_wait(tasks)


async def first_answer(
    keys: Iterable[Key], ask: Callable[[Key], Coroutine[Any, Any, Answer]]
) -> tuple[Key, Answer]:
    """Try one broker after another, and return the first answer. If all fail, prefer a login error."""
    untried, failures = list(keys), []
    async with _task_scope() as tasks:
        while untried or tasks:
            if untried:
                key = untried.pop(0)
                tasks[asyncio.create_task(ask(key))] = key
            done, _ = await asyncio.wait(
                tasks, timeout=NEXT_BROKER_DELAY if untried else None, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                key = tasks.pop(task)
                try:
                    return key, task.result()
                except BrokerDown as error:
                    failures.append(error)
    raise max(failures, key=lambda error: isinstance(error, LoginFailed))


async def gather_answers(
    requests: Mapping[Key, Coroutine[Any, Any, Answer]], grace: float | None
) -> tuple[dict[Key, Answer], dict[Key, BrokerError]]:
    """Send all requests at once, and return the answers and the errors.

    A request that is still open `grace` seconds after the first answer is cancelled, and is in neither
    result.
    """
    answers: dict[Key, Answer] = {}
    failures: dict[Key, BrokerError] = {}
    deadline = None
    async with _task_scope() as tasks:
        tasks.update({asyncio.create_task(request): key for key, request in requests.items()})
        while tasks:
            left = None if deadline is None else max(0, deadline - time.monotonic())
            done, _ = await asyncio.wait(tasks, timeout=left, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                break
            for task in done:
                key = tasks.pop(task)
                try:
                    answers[key] = task.result()
                except BrokerError as error:
                    failures[key] = error
            if answers and deadline is None and grace is not None:
                deadline = time.monotonic() + grace
    return answers, failures
