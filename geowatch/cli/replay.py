"""Runs the jobs of `geowatch dlq replay` and `dismiss`, and prints their progress and results."""

import asyncio
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

from geowatch.api.client import Client
from geowatch.api.deadletters import DismissRequest, Job, ReplayRequest
from geowatch.api.repairs import RepairExample, repair_text
from geowatch.cli.deadletters import NO_MATCH, choose_topic, position_text
from geowatch.cli.output import print_json, say
from geowatch.cli.repaircommand import pass_through
from geowatch.commandline import CANNOT_RUN, complain
from geowatch.text import counted, printable

_POLL_SECONDS = 0.3
_EXIT_CODES = {"done": 0, "cancelled": 1, "failed": CANNOT_RUN}
_LEFT_OUT = "left_out"


async def replay(
    client: Client, topic: str | None, body: ReplayRequest, command: str | None, as_json: bool
) -> int:
    """Replay, wait for the end, and return the exit code."""
    topic = await choose_topic(client, topic)
    if command is None:
        [job] = await _run_jobs(client, [partial(client.replay, topic, body)])
        return _report(job, as_json)
    results = await pass_through(client, topic, body, command)
    jobs = await _run_jobs(client, (partial(client.replay, topic, part) for part in results.requests(body)))
    return _report(_combined(jobs, results.left_out), as_json)


async def dismiss(client: Client, topic: str | None, body: DismissRequest, as_json: bool) -> int:
    [job] = await _run_jobs(client, [partial(client.dismiss, await choose_topic(client, topic), body)])
    return _report(job, as_json)


async def _run_jobs(client: Client, starts: Iterable[Callable[[], Awaitable[Job]]]) -> list[Job]:
    """Run jobs one after another, until one is cancelled or fails."""
    # A job runs in the exporter, so exiting would not stop it. A second Ctrl-C does exit.
    interrupted = asyncio.Event()

    def interrupt() -> None:
        interrupted.set()
        loop.remove_signal_handler(signal.SIGINT)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, interrupt)
    jobs: list[Job] = []
    for start in starts:
        if jobs and interrupted.is_set():
            jobs[-1] = jobs[-1].model_copy(update={"state": "cancelled"})
            break
        job = await start()
        while job.state == "running":
            _show_progress(job)
            await asyncio.sleep(_POLL_SECONDS)
            job = await (client.cancel_replay if interrupted.is_set() else client.replay_job)(
                job.topic, job.id
            )
        _show_progress(job)
        jobs.append(job)
        if job.state != "done":
            break
    return jobs


def _show_progress(job: Job) -> None:
    """Redraw the progress line on the terminal, or clear it when the job has ended."""
    if sys.stderr.isatty():
        note = " (waiting for another exporter)" if job.waiting else " (slowed by lag)" if job.slowed else ""
        if job.action == "dismiss":
            count = f"{job.dismissed:,} {'to dismiss' if job.dry_run else 'dismissed'}"
        else:
            count = f"{job.sent:,} {'to send' if job.dry_run else 'sent'}"
        line = f"{job.progress:4.0%}  {count}{note}"
        print(f"\r\x1b[K{line if job.state == 'running' else ''}", end="", file=sys.stderr, flush=True)


def _combined(jobs: Sequence[Job], left_out: int) -> Job:
    """Add up the jobs of one replay through a command. The state is that of the last job."""
    names = ("matched", "would_pass", "sent", "repaired")
    totals = {name: sum(getattr(job, name) for job in jobs) for name in names}
    totals["matched"] += left_out
    skipped = sum((Counter(job.skipped) for job in jobs), Counter({_LEFT_OUT: left_out}))
    lines = [job.summary for job in jobs if job.matched]
    if left_out:
        lines.append(
            f"The command printed nothing for {counted(left_out, 'letter')}, which stay as they are."
        )
    if len(lines) > 1:
        verb = "would be sent" if jobs[-1].dry_run else "sent"
        lines.append(f"In total: {totals['sent']:,} of {counted(totals['matched'], 'letter')} {verb}.")
    reasons = (job.unrepairable_reason for job in jobs)
    return jobs[-1].model_copy(
        update={
            **totals,
            "started_at": jobs[0].started_at,
            "oldest": min(filter(None, (job.oldest for job in jobs)), default=None),
            "newest": max(filter(None, (job.newest for job in jobs)), default=None),
            "skipped": dict(skipped),
            "summary": "\n".join(lines),
            "destinations": sorted({topic for job in jobs for topic in job.destinations}),
            "refused": [position for job in jobs for position in job.refused],
            "example": next(filter(None, (job.example for job in jobs)), None),
            "unrepairable_reason": next(filter(None, reasons), None),
            "proposals": [],
        }
    )


def _report(job: Job, as_json: bool) -> int:
    if as_json:
        print_json(job)
    else:
        say(NO_MATCH if job.state == "done" and not job.matched else job.summary)
        if job.refused:
            say(f"Refused: {' '.join(map(position_text, job.refused))}")
        if job.unrepairable_reason:
            say(f"The first letter that could not be repaired: {job.unrepairable_reason}.")
        if job.example:
            _show_example(job.example)
        for proposal in job.proposals:
            flags = shlex.join(
                word for repair in proposal.repairs for word in ("--repair", repair_text(repair))
            )
            rescued = "about " * proposal.estimated + counted(proposal.rescued, "letter")
            say(printable(f"To rescue {rescued}, add: {flags}"))
    if job.error:
        complain(job.error)
    return _EXIT_CODES[job.state]


def _show_example(example: RepairExample) -> None:
    say(f"\nLetter {example.partition}:{example.offset}\nBefore   {example.before}\nAfter    {example.after}")
    for change in example.changes:
        say(f"Changed  {change.path}: {change.before or '(absent)'} → {change.after or '(absent)'}")
    if example.still_fails:
        say(f"It is still invalid: {example.still_fails}.")
