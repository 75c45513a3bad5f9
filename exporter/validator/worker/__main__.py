"""The entry point of a worker.

Its standard input is a socket to the daemon; its arguments are a member name and the descriptor of
its crash journal.
"""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys

import uvloop

from exporter.runtime.logs import configure_logs
from exporter.validator.messages import WorkerConfig, receive, send
from exporter.validator.worker.journal import CrashJournal
from exporter.validator.worker.loop import WorkerLoop
from geowatch.tasks import cancel_and_wait

log = logging.getLogger("exporter.validator")

REPORT_SECONDS = 0.25
MEMORY_CHECK_SECONDS = 0.1
MEMORY_GROWTH_BYTES = 768 << 20
"""A worker exits when it has grown by this much since it loaded its rules and areas."""
EXIT_SECONDS = 30
"""A worker exits within this time after SIGTERM or the daemon's death, even if the broker hangs."""


async def _run(member: str, journal: CrashJournal) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=sys.stdin.fileno()))
    config: WorkerConfig | None = await receive(reader)
    if config is None:
        return
    configure_logs(*config.log_style)
    async with config.broker.connect() as broker:
        worker = WorkerLoop(broker, config, member, journal)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, _stop, worker)
        tasks = [
            asyncio.create_task(job)
            for job in (
                _receive_configs(worker, reader),
                _send_reports(worker, writer),
                _limit_memory(worker, journal),
            )
        ]
        try:
            await worker.run()
        finally:
            await cancel_and_wait(tasks)
            send(writer, worker.report())


async def _receive_configs(worker: WorkerLoop, reader: asyncio.StreamReader) -> None:
    """Apply each config, and stop when the socket closes. That happens however the daemon ends."""
    while (config := await receive(reader)) is not None:
        configure_logs(*config.log_style)
        worker.apply_config(config)
    _stop(worker)


async def _send_reports(worker: WorkerLoop, writer: asyncio.StreamWriter) -> None:
    while True:
        if not writer.is_closing() and not writer.transport.get_write_buffer_size():
            send(writer, worker.report())
        await asyncio.sleep(REPORT_SECONDS)


async def _limit_memory(worker: WorkerLoop, journal: CrashJournal) -> None:
    """Exit before the host runs out of memory. librdkafka expands a whole fetch, however large it becomes."""
    config, baseline = None, 0
    while True:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if config is None or config is not worker.loaded_config:
            config, baseline = worker.loaded_config, peak
        elif peak - baseline > MEMORY_GROWTH_BYTES:
            journal.note_out_of_memory()
            log.error(
                "the worker has grown by %d MiB; its successor will read in small pieces",
                peak - baseline >> 20,
            )
            os._exit(1)
        await asyncio.sleep(MEMORY_CHECK_SECONDS)


def _stop(worker: WorkerLoop) -> None:
    signal.alarm(EXIT_SECONDS)
    worker.stop()


def main() -> None:
    # A terminal sends these to the whole process group; only the daemon handles them.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # A batch makes many containers and no cycles, so frequent collections would find nothing.
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        uvloop.run(_run(sys.argv[1], CrashJournal(int(sys.argv[2]))))
    except Exception:
        log.exception("the worker failed")
        sys.exit(1)


if __name__ == "__main__":
    main()
