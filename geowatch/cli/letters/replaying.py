"""`dlq replay` and `jobs`."""

import asyncio
import signal
import sys

from geowatch.api.client import Client
from geowatch.api.deadletters import Job, ReplayRequest
from geowatch.cli.letters.choosing import NO_MATCH, choose_topic, spelled
from geowatch.cli.output import print_json, print_table, say
from geowatch.commandline import CANNOT_RUN, complain

_POLL_SECONDS = 0.3
_EXITS = {"done": 0, "cancelled": 1, "failed": CANNOT_RUN}


async def run(client: Client, topic: str | None, request: ReplayRequest, as_json: bool) -> int:
    """The exit code."""
    topic = await choose_topic(client, topic)
    # The job runs in the exporter, so merely leaving would not stop it. A second Ctrl-C does leave.
    interrupted = asyncio.Event()

    def interrupt() -> None:
        interrupted.set()
        loop.remove_signal_handler(signal.SIGINT)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, interrupt)
    job = await client.replay(topic, request)
    while job.state == "running":
        _progress(job)
        await asyncio.sleep(_POLL_SECONDS)
        job = await (client.cancel_replay if interrupted.is_set() else client.replay_job)(topic, job.id)
    _progress(job)
    if as_json:
        print_json(job)
    else:
        say(NO_MATCH if job.state == "done" and not job.matched else job.summary)
        if job.refused:
            say(f"Refused: {' '.join(map(spelled, job.refused))}")
    if job.error:
        complain(job.error)
    return _EXITS[job.state]


async def jobs(client: Client, topic: str | None, cancel: str | None, as_json: bool) -> None:
    topic = await choose_topic(client, topic)
    if cancel is not None:
        await client.cancel_replay(topic, cancel)
    found = await client.replays(topic)
    if as_json:
        print_json(found)
    elif not found.jobs:
        say("This exporter has run no replay since it started.")
    else:
        rows = [
            (job.id, f"{job.started_at:%Y-%m-%d %H:%M:%S}", job.who, job.state, job.error or job.summary)
            for job in found.jobs
        ]
        print_table(("JOB", "STARTED (UTC)", "WHO", "STATE", "RESULT"), rows)


def _progress(job: Job) -> None:
    """One line of the terminal, redrawn, and cleared when the job ends."""
    if sys.stderr.isatty():
        note = " (waiting for another exporter)" if job.waiting else " (slowed by lag)" if job.slowed else ""
        line = f"{job.progress:4.0%}  {job.sent:,} {'to send' if job.dry_run else 'sent'}{note}"
        print(f"\r\x1b[K{line if job.state == 'running' else ''}", end="", file=sys.stderr, flush=True)
