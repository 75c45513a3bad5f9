"""Worker processes: started, listened to, and started again when they die or fall silent."""

import asyncio
import contextlib
import itertools
import logging
import os
import secrets
import signal
import socket
import sys

from exporter.validator.messages import State, WorkerConfig, WorkerCounts, WorkerReport, receive, send

log = logging.getLogger(__name__)

STOP_SECONDS = 25
START_SECONDS = 120
OBEY_SECONDS = 10
RESTART_PAUSES = (0.1, 10.0)
"""The pause doubles while a worker keeps dying before it has got to work."""


class WorkerProcess:
    """One worker's place, which outlives the processes that fill it."""

    def __init__(self, number: int, member: str, orders: WorkerConfig) -> None:
        self.number = number
        self.state: State = "starting"
        self.error: str | None = None
        self.salted_version: int | None = None
        self.restarts = 0
        self.tally = WorkerCounts()
        self._member, self._orders = member, orders
        self._process: asyncio.subprocess.Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._dismissed = asyncio.Event()
        self.up_to_date = asyncio.Event()
        """Set unless a process may still judge events by earlier orders."""
        self.up_to_date.set()
        self._keeping = asyncio.create_task(self._keep_filled())

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def order(self, orders: WorkerConfig) -> None:
        self._orders = orders
        if self._writer is not None:
            self.up_to_date.clear()
            send(self._writer, orders)

    async def dismiss(self) -> None:
        """Let the worker finish its batch and leave the group."""
        self._dismissed.set()
        for number in (signal.SIGTERM, signal.SIGKILL):
            self._signal(number)
            await asyncio.wait([self._keeping], timeout=STOP_SECONDS)

    async def _keep_filled(self) -> None:
        shortest, longest = RESTART_PAUSES
        pause = shortest
        while not self._dismissed.is_set():
            try:
                ending = await self._serve()
            except OSError as error:
                ending = f"could not be started: {error.strerror}"
            if self._dismissed.is_set():
                return
            pause = shortest if self.state == "running" else min(2 * pause, longest)
            self.state, self.error = "restarting", f"The worker {ending}."
            self.restarts += 1
            log.warning("worker %s; starting another", ending, extra={"worker": self.number})
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._dismissed.wait(), pause)

    async def _serve(self) -> str:
        """One process's life; says how it ended."""
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        with contextlib.closing(writer):
            with theirs:
                self._process = process = await _spawn(self._member, theirs)
            try:
                self._writer = writer
                send(writer, self._orders)
                if self._dismissed.is_set():
                    self._signal(signal.SIGTERM)
                await self._listen(reader)
                code = await asyncio.wait_for(process.wait(), STOP_SECONDS)
                return f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
            except TimeoutError:
                return "fell silent and was killed"
            finally:
                self._signal(signal.SIGKILL)
                await process.wait()
                self._process = self._writer = None
                self.up_to_date.set()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        patience: float = START_SECONDS
        while True:
            async with asyncio.timeout(patience):
                report: WorkerReport | None = await receive(reader)
            if report is None:
                return
            self.state, self.error, news, self.salted_version, obeyed = report
            self.tally += news
            if obeyed == self._orders.serial:
                self.up_to_date.set()
            patience = self._orders.settings.stuck_after

    def _signal(self, number: int) -> None:
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(number)


async def _spawn(member: str, channel: socket.socket) -> asyncio.subprocess.Process:
    """The worker finds the daemon's modules and no others, and cannot speak to systemd in its name."""
    environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    command = sys.executable, "-P", "-m", "exporter.validator.worker", member
    return await asyncio.create_subprocess_exec(*command, stdin=channel.fileno(), env=environment)


class WorkerPool:
    def __init__(self) -> None:
        self.posts: list[WorkerProcess] = []
        self._orders: WorkerConfig | None = None
        self._former, self._former_restarts = WorkerCounts(), 0
        self._changing = asyncio.Lock()
        self._serials = itertools.count(1)

    @property
    def tally(self) -> WorkerCounts:
        """Of every worker since the daemon started."""
        return sum((post.tally for post in self.posts), self._former)

    @property
    def restarts(self) -> int:
        return self._former_restarts + sum(post.restarts for post in self.posts)

    async def follow(self, orders: WorkerConfig | None) -> None:
        """Have as many workers as the orders say; with None, none."""
        async with self._changing:
            before, self._orders = self._orders, orders
            same_wiring = before is not None and orders is not None and before.wiring == orders.wiring
            await self._keep(orders.settings.workers if orders and same_wiring else 0)
            if orders is None:
                return
            orders = orders._replace(serial=next(self._serials))
            for post in self.posts:
                post.order(orders)
            for number in range(len(self.posts), orders.settings.workers):
                # A worker's successor bears its name, and so takes its partitions without a rebalance.
                self.posts.append(
                    WorkerProcess(number, f"{socket.gethostname()}-{number}-{secrets.token_hex(3)}", orders)
                )

    async def obeyed(self) -> None:
        """Wait until the last orders are in force, but not for a worker that the broker holds up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(OBEY_SECONDS):
                for post in list(self.posts):
                    await post.up_to_date.wait()

    async def _keep(self, count: int) -> None:
        await asyncio.gather(*(post.dismiss() for post in self.posts[count:]))
        for post in self.posts[count:]:
            self._former += post.tally
            self._former_restarts += post.restarts
        del self.posts[count:]
