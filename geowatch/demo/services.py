"""The demo's background process: it runs the broker, the producer, the consumers and the exporter.

It reads `DemoOptions` from standard input and writes `DemoInfo` to standard output. It cleans up when its
input closes, which happens however the command ends, even by SIGKILL.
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

from geowatch.api.endpoint import Endpoint
from geowatch.brokers import BrokerDown
from geowatch.config.section import read_secret
from geowatch.demo.broker import PARTITIONS, DemoBroker, open_demo_broker
from geowatch.demo.consumers import HEADROOM, consume
from geowatch.demo.dataset import Dataset, load_dataset
from geowatch.demo.exporter import exporter_config, run_exporter
from geowatch.demo.launcher import DemoInfo, DemoOptions
from geowatch.demo.news import report_news
from geowatch.errors import GeowatchError
from geowatch.feed.publisher import publish
from geowatch.routing import Follower, Router
from geowatch.tasks import cancel_and_wait


async def _run_services(options: DemoOptions, directory: Path) -> None:
    """Run until cancelled, or until a service fails."""
    router = Router(options.resolution)
    dataset = load_dataset(options, router, directory)
    async with (
        open_demo_broker(options) as demo_broker,
        run_exporter(exporter_config(options, demo_broker, dataset, directory), directory) as exporter,
    ):
        url = await exporter.url()
        names = demo_broker.names
        follower = Follower.broker(
            router, names.topic("raw"), demo_broker.settings, salted_topic=names.topic("salted")
        )
        follower.start(wait=0)
        capacity = HEADROOM * options.rate / PARTITIONS
        tasks = [
            asyncio.create_task(exporter.watch()),
            asyncio.create_task(_produce(demo_broker, dataset, options.rate)),
            asyncio.create_task(
                consume(demo_broker.settings, names.topic("validated"), names.consumers, capacity)
            ),
        ]
        if options.headless:
            endpoint = Endpoint(url, read_secret(directory / "token"))
            tasks.append(
                asyncio.create_task(report_news(endpoint, lambda line: _send(DemoInfo(notes=(line,)))))
            )
        try:
            _send(DemoInfo(url, str(directory), demo_broker.description, names.prefix, dataset.notes))
            await next(asyncio.as_completed(tasks))
        finally:
            await cancel_and_wait(tasks)
            await asyncio.to_thread(follower.stop)


async def _produce(demo_broker: DemoBroker, dataset: Dataset, rate: float) -> None:
    topic = demo_broker.names.topic("raw")
    while True:
        with contextlib.suppress(BrokerDown):
            await publish(demo_broker.broker, topic, dataset.records, rate, lambda _: None)
        await asyncio.sleep(1)


def _send(info: DemoInfo) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), msgspec.json.encode(info) + b"\n")


async def _run_until_stopped(options: DemoOptions, directory: Path) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    loop.add_reader(sys.stdin, stop.set)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, stop.set)
    services = asyncio.create_task(_run_services(options, directory))
    services.add_done_callback(lambda _: stop.set())
    await stop.wait()
    loop.remove_reader(sys.stdin)
    services.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await services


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
            uvloop.run(_run_until_stopped(msgspec.json.decode(line, type=DemoOptions), Path(directory)))
        except GeowatchError as error:
            _send(DemoInfo(error=str(error)))


if __name__ == "__main__":
    main()
