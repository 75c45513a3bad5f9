"""The entry point of a worker.

Its standard input is a socket to the daemon; its arguments are a member name and the descriptor of
its crash journal.
"""

import asyncio
import gc
import logging
import signal
import socket
import sys

import uvloop

from exporter.runtime.logs import configure_logs
from exporter.validator.messages import WorkerConfig, receive, send
from exporter.validator.worker.journal import CrashJournal, limit_memory
from exporter.validator.worker.loop import WorkerLoop
from geowatch.tasks import cancel_and_wait

log = logging.getLogger("exporter.validator")

REPORT_SECONDS = 0.25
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
                limit_memory(journal, lambda: worker.loaded_config),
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
