"""A worker process. The daemon starts it with a socket as its standard input, and a member's name."""

import asyncio
import gc
import logging
import signal
import socket
import sys

import uvloop

from exporter.runtime.logs import configure_logs
from exporter.validator.messages import WorkerConfig, receive, send
from exporter.validator.worker.loop import WorkerLoop

REPORT_SECONDS = 0.25
LAST_SECONDS = 30
"""Once told to stop, or orphaned, a worker is gone within this time whatever the broker does."""


async def _work(member: str) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=sys.stdin.fileno()))
    orders: WorkerConfig | None = await receive(reader)
    if orders is None:
        return
    configure_logs(*orders.log_style)
    async with orders.broker.connect() as broker:
        worker = WorkerLoop(broker, orders, member)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, _stop, worker)
        errands = [asyncio.create_task(job) for job in (_listen(worker, reader), _report(worker, writer))]
        try:
            await worker.run()
        finally:
            for errand in errands:
                errand.cancel()
            send(writer, worker.report())


async def _listen(worker: WorkerLoop, reader: asyncio.StreamReader) -> None:
    """The socket closes when the daemon dies, however it dies."""
    while (orders := await receive(reader)) is not None:
        configure_logs(*orders.log_style)
        worker.order(orders)
    _stop(worker)


async def _report(worker: WorkerLoop, writer: asyncio.StreamWriter) -> None:
    while True:
        if not writer.is_closing() and not writer.transport.get_write_buffer_size():
            send(writer, worker.report())
        await asyncio.sleep(REPORT_SECONDS)


def _stop(worker: WorkerLoop) -> None:
    signal.alarm(LAST_SECONDS)
    worker.stop()


def main() -> None:
    # A terminal sends these to the whole process group; they are the daemon's to act on.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # A batch makes many containers and no cycles, so frequent collections would find nothing.
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        uvloop.run(_work(sys.argv[1]))
    except Exception:
        logging.getLogger("exporter.validator").exception("the worker failed")
        sys.exit(1)


if __name__ == "__main__":
    main()
