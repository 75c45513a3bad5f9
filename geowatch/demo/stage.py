"""The process that runs a demo behind the dashboard.

It reads its script from standard input, answers with cues on standard output, and clears everything
away when its input closes. That happens however the command ends, even by SIGKILL.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

import msgspec
import uvloop

from geowatch.brokers import BrokerDown
from geowatch.demo.cast import Dataset, assemble
from geowatch.demo.consumers import consume
from geowatch.demo.exporting import config_text, run_exporter
from geowatch.demo.script import HEADROOM, PARTITIONS, DemoInfo, DemoOptions
from geowatch.demo.venue import DemoBroker, open_demo_broker
from geowatch.errors import GeowatchError
from geowatch.feed.publisher import publish
from geowatch.routing import Follower, Router
from geowatch.tasks import cancel_and_wait


async def perform(script: DemoOptions, directory: Path) -> None:
    """Runs until it is cancelled or something fails."""
    router = Router(script.resolution)
    cast = assemble(script, router, directory)
    async with (
        open_demo_broker(script) as venue,
        run_exporter(config_text(script, venue, cast), directory) as exporter,
    ):
        url = await exporter.url()
        names = venue.names
        follower = Follower.broker(
            router, names.topic("raw"), venue.settings, salted_topic=names.topic("salted")
        )
        follower.start(wait=0)
        capacity = HEADROOM * script.rate / PARTITIONS
        tasks = [
            asyncio.create_task(exporter.watch()),
            asyncio.create_task(_produce(venue, cast, script.rate)),
            asyncio.create_task(consume(venue.settings, names.topic("validated"), names.consumers, capacity)),
        ]
        try:
            _say(DemoInfo(url, str(directory), venue.description, names.prefix, cast.notes))
            await next(asyncio.as_completed(tasks))
        finally:
            await cancel_and_wait(tasks)
            await asyncio.to_thread(follower.stop)


async def _produce(venue: DemoBroker, cast: Dataset, rate: float) -> None:
    topic = venue.names.topic("raw")
    while True:
        with contextlib.suppress(BrokerDown):
            await publish(venue.broker, topic, cast.records, rate, lambda _: None)
        await asyncio.sleep(1)


def _say(cue: DemoInfo) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), msgspec.json.encode(cue) + b"\n")


async def _until_dismissed(script: DemoOptions, directory: Path) -> None:
    loop = asyncio.get_running_loop()
    dismissed = asyncio.Event()
    loop.add_reader(sys.stdin, dismissed.set)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, dismissed.set)
    show = asyncio.create_task(perform(script, directory))
    show.add_done_callback(lambda _: dismissed.set())
    await dismissed.wait()
    loop.remove_reader(sys.stdin)
    show.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await show


def main() -> None:
    line = sys.stdin.buffer.readline()
    if not line:
        return
    with tempfile.TemporaryDirectory(prefix="geowatch-demo-") as directory:
        # Standard error may be the dashboard's screen.
        log = (Path(directory) / "demo.log").open("w", encoding="utf-8", errors="replace")
        logging.basicConfig(stream=log, level=logging.WARNING)
        logging.captureWarnings(True)
        try:
            uvloop.run(_until_dismissed(msgspec.json.decode(line, type=DemoOptions), Path(directory)))
        except GeowatchError as error:
            _say(DemoInfo(error=str(error)))


if __name__ == "__main__":
    main()
