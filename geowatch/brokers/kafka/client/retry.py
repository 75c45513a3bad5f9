"""Ways to ask a cluster in which some broker may be dead, frozen or handing over."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar

from geowatch.brokers.errors import BrokerDown, BrokerError, LoginFailed
from geowatch.tasks import cancel_and_wait

HEAD_START = 0.5
"""Seconds that one broker has to itself before the next is asked too."""

Key = TypeVar("Key")
Answer = TypeVar("Answer")


class RetriableError(BrokerDown):
    """A leader or coordinator is on the move: ask again shortly."""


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
async def _running() -> AsyncIterator[dict[asyncio.Task[Any], Any]]:
    tasks: dict[asyncio.Task[Any], Any] = {}
    try:
        yield tasks
    finally:
        await cancel_and_wait(tasks)


async def first_answer(
    keys: Iterable[Key], ask: Callable[[Key], Coroutine[Any, Any, Answer]]
) -> tuple[Key, Answer]:
    """Ask in turn, without waiting out a silent one. If all fail, the most telling error is raised."""
    untried, failures = list(keys), []
    async with _running() as tasks:
        while untried or tasks:
            if untried:
                key = untried.pop(0)
                tasks[asyncio.create_task(ask(key))] = key
            done, _ = await asyncio.wait(
                tasks, timeout=HEAD_START if untried else None, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                key = tasks.pop(task)
                try:
                    return key, task.result()
                except BrokerDown as error:
                    failures.append(error)
    raise max(failures, key=lambda error: isinstance(error, LoginFailed))


async def timely_answers(
    questions: Mapping[Key, Coroutine[Any, Any, Answer]], grace: float | None
) -> tuple[dict[Key, Answer], dict[Key, BrokerError]]:
    """Ask all at once. Whoever is silent `grace` seconds after the first answer is in neither result."""
    answers: dict[Key, Answer] = {}
    failures: dict[Key, BrokerError] = {}
    deadline = None
    async with _running() as tasks:
        tasks.update({asyncio.create_task(question): key for key, question in questions.items()})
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
