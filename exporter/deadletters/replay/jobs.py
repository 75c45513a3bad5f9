"""Starts, lists and stops the replays and dismissals of this exporter, and keeps the latest finished ones."""

import asyncio
import logging
from collections import Counter
from enum import StrEnum

from exporter.deadletters.replay.job import LetterJob
from geowatch.api.deadletters import Job
from geowatch.errors import Conflict, NotFound, Unavailable
from geowatch.tasks import cancel_and_wait
from geowatch.text import printable

log = logging.getLogger(__name__)

KEPT_JOBS = 100
MAX_DRY_RUNS = 4
_STOP_SECONDS = 15


class JobCounter(StrEnum):
    SENT = "letters_sent"
    REPAIRED = "letters_repaired"
    DISMISSED = "letters_dismissed"


class ReplayJobs:
    def __init__(self) -> None:
        self._running: dict[LetterJob, asyncio.Task[None]] = {}
        self._ended: dict[str, Job] = {}
        self._totals: Counter[tuple[str, str]] = Counter()
        self._stopping = False

    def start(self, replay: LetterJob) -> None:
        job, others = replay.job, [other.job for other in self._running]
        if self._stopping:
            raise Unavailable("The exporter is stopping: try again once it is back.")
        if job.dry_run and sum(other.dry_run for other in others) >= MAX_DRY_RUNS:
            raise Conflict(f"{MAX_DRY_RUNS} dry runs are running, which is the limit: wait, or cancel one.")
        active = next((other for other in others if other.topic == job.topic and not other.dry_run), None)
        if active and not job.dry_run:
            doing = "replaying" if active.action == "replay" else "dismissing letters of"
            raise Conflict(
                f"{active.who} is {doing} {job.topic} (job {active.id}): wait, or cancel that job."
            )
        self._running[replay] = asyncio.create_task(self._run(replay))

    async def wait(self, topic: str, job_id: str, seconds: float) -> Job:
        """Return the job when it has ended, or after `seconds`."""
        if tasks := [task for replay, task in self._running.items() if replay.job.id == job_id]:
            await asyncio.wait(tasks, timeout=seconds)
        return self.get(topic, job_id)

    def get(self, topic: str, job_id: str) -> Job:
        for job in self.on_topic(topic):
            if job.id == job_id:
                return job
        raise NotFound(
            f"This exporter has no job {printable(job_id, 40)} on {topic}: jobs end with a restart."
        )

    def on_topic(self, topic: str) -> list[Job]:
        """Return the topic's jobs, newest first."""
        jobs = [*self._ended.values(), *(replay.view() for replay in self._running)]
        return sorted(
            (job for job in jobs if job.topic == topic), key=lambda job: job.started_at, reverse=True
        )

    def cancel(self, topic: str, job_id: str) -> None:
        for replay in self._running:
            if (replay.job.topic, replay.job.id) == (topic, job_id):
                replay.cancel()

    def sending(self, topic: str) -> int:
        jobs = (replay.job for replay in self._running)
        return sum((job.topic, job.action, job.dry_run) == (topic, "replay", False) for job in jobs)

    def totals(self) -> Counter[tuple[str, str]]:
        """Count letters by topic and by outcome: a `Skip` of a replay, or a `JobCounter`."""
        return sum(map(_counts, self._running), self._totals)

    async def stop(self) -> None:
        self._stopping = True
        for replay in self._running:
            replay.cancel()
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_STOP_SECONDS)
        await cancel_and_wait(self._running.values())

    async def _run(self, replay: LetterJob) -> None:
        try:
            await replay.run()
        finally:
            del self._running[replay]
            self._totals = self._totals + _counts(replay)
            job = self._ended[replay.job.id] = replay.view()
            if len(self._ended) > KEPT_JOBS:
                del self._ended[next(iter(self._ended))]
            if not job.dry_run:
                counts = {"sent", "repaired"} if job.action == "replay" else {"dismissed"}
                fields = job.model_dump(
                    include={"id", "topic", "who", "why", "state", "error", *counts}, exclude_none=True
                )
                message = "replay ended" if job.action == "replay" else "dismissal ended"
                log.info(message, extra={**fields, "always": True})


def _counts(replay: LetterJob) -> Counter[tuple[str, str]]:
    if replay.job.dry_run:
        return Counter()
    report = replay.report
    counts: dict[str, int] = {
        JobCounter.SENT: report.sent,
        JobCounter.REPAIRED: report.repaired,
        JobCounter.DISMISSED: report.dismissed,
    }
    if replay.job.action == "replay":
        counts |= report.skipped.items()
    return Counter({(replay.job.topic, cause): count for cause, count in counts.items()})
