"""Starts the worker processes, reads their reports, and restarts those that exit or stop reporting."""

import asyncio
import contextlib
import itertools
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile

from exporter.validator.messages import WorkerConfig, WorkerCounts, WorkerReport, WorkerState, receive, send

log = logging.getLogger(__name__)

STOP_SECONDS = 25
START_SECONDS = 120
APPLY_SECONDS = 10
RESTART_BACKOFF = (0.1, 10.0)
"""The shortest and longest wait. It doubles each time a worker exits before it is running."""


class WorkerProcess:
    """Supervises one worker. Its number, member name and counts stay the same across restarts."""

    def __init__(self, number: int, member: str, config: WorkerConfig) -> None:
        self.number = number
        self.state: WorkerState = "starting"
        self.error: str | None = None
        self.salted_version: int | None = None
        self.pause_rule: str | None = None
        self.restarts = 0
        self.counts = WorkerCounts()
        self._member, self._config = member, config
        self._process: asyncio.subprocess.Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._stopping = asyncio.Event()
        self.up_to_date = asyncio.Event()
        """Clear while the process may still validate events with an older config."""
        self.up_to_date.set()
        self._task = asyncio.create_task(self._supervise())

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def apply_config(self, config: WorkerConfig) -> None:
        self._config = config
        if self._writer is not None:
            self.up_to_date.clear()
            send(self._writer, config)

    async def stop(self) -> None:
        """Let the worker finish its batch and leave the group."""
        self._stopping.set()
        for number in (signal.SIGTERM, signal.SIGKILL):
            self._signal(number)
            await asyncio.wait([self._task], timeout=STOP_SECONDS)

    async def _supervise(self) -> None:
        with tempfile.TemporaryFile() as journal:
            await self._keep_running(journal.fileno())

    async def _keep_running(self, journal: int) -> None:
        shortest, longest = RESTART_BACKOFF
        backoff = shortest
        while not self._stopping.is_set():
            try:
                outcome = await self._run_once(journal)
            except OSError as error:
                outcome = f"could not be started: {error.strerror}"
            if self._stopping.is_set():
                return
            backoff = shortest if self.state == "running" else min(2 * backoff, longest)
            self.state, self.error = "restarting", f"The worker {outcome}."
            self.restarts += 1
            log.warning("worker %s; starting another", outcome, extra={"worker": self.number})
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff)

    async def _run_once(self, journal: int) -> str:
        """Run one process until it ends, and return how it ended."""
        daemon_end, worker_end = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=daemon_end)
        with contextlib.closing(writer):
            with worker_end:
                self._process = process = await _spawn(self._member, worker_end, journal)
            try:
                self._writer = writer
                send(writer, self._config)
                if self._stopping.is_set():
                    self._signal(signal.SIGTERM)
                await self._read_reports(reader)
                code = await asyncio.wait_for(process.wait(), STOP_SECONDS)
                return f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
            except TimeoutError:
                return "stopped reporting and was killed"
            finally:
                self._signal(signal.SIGKILL)
                await process.wait()
                self._process = self._writer = None
                self.up_to_date.set()

    async def _read_reports(self, reader: asyncio.StreamReader) -> None:
        timeout: float = START_SECONDS
        while True:
            async with asyncio.timeout(timeout):
                report: WorkerReport | None = await receive(reader)
            if report is None:
                return
            self.state, self.error, self.pause_rule = report.state, report.error, report.pause_rule
            self.salted_version = report.salted_version
            self.counts += report.counts
            if report.applied_serial == self._config.serial:
                self.up_to_date.set()
            timeout = self._config.settings.stuck_after

    def _signal(self, number: int) -> None:
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(number)


async def _spawn(member: str, channel: socket.socket, journal: int) -> asyncio.subprocess.Process:
    """Start a worker with the daemon's import path only, and without access to systemd's notify socket."""
    environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    command = sys.executable, "-P", "-m", "exporter.validator.worker", member, str(journal)
    return await asyncio.create_subprocess_exec(
        *command, stdin=channel.fileno(), env=environment, pass_fds=[journal]
    )


class WorkerPool:
    def __init__(self) -> None:
        self.workers: list[WorkerProcess] = []
        self._config: WorkerConfig | None = None
        self._stopped_counts, self._stopped_restarts = WorkerCounts(), 0
        self._lock = asyncio.Lock()
        self._serials = itertools.count(1)

    @property
    def counts(self) -> WorkerCounts:
        """The sum over all workers since the daemon started."""
        return sum((worker.counts for worker in self.workers), self._stopped_counts)

    @property
    def restarts(self) -> int:
        return self._stopped_restarts + sum(worker.restarts for worker in self.workers)

    async def apply_config(self, config: WorkerConfig | None) -> None:
        """Start, stop and reconfigure workers to match `config`. None stops all of them."""
        async with self._lock:
            previous, self._config = self._config, config
            reusable = previous and config and previous.restart_keys == config.restart_keys
            await self._shrink_to(config.settings.workers if config and reusable else 0)
            if config is None:
                return
            config = config._replace(serial=next(self._serials))
            for worker in self.workers:
                worker.apply_config(config)
            for number in range(len(self.workers), config.settings.workers):
                # A restarted worker keeps this name, so it gets its partitions back without a rebalance.
                member = f"{socket.gethostname()}-{number}-{secrets.token_hex(3)}"
                self.workers.append(WorkerProcess(number, member, config))

    async def wait_until_applied(self) -> None:
        """Wait until all workers use the latest config. The wait is limited: the broker may block one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(APPLY_SECONDS):
                for worker in list(self.workers):
                    await worker.up_to_date.wait()

    async def _shrink_to(self, count: int) -> None:
        await asyncio.gather(*(worker.stop() for worker in self.workers[count:]))
        for worker in self.workers[count:]:
            self._stopped_counts += worker.counts
            self._stopped_restarts += worker.restarts
        del self.workers[count:]
