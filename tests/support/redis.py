"""A real redis-server on loopback."""

import asyncio
import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import redis

from geowatch.brokers import BrokerSettings
from tests.support.machine import free_port, needs
from tests.support.waiting import until


class RedisServer:
    """Runs redis-server with extra `options`. Written data survives `stop` and `start`."""

    kind = "redis"

    def __init__(self, directory, *options, durable=True):
        self.directory = directory
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.settings = BrokerSettings.model_validate({"redis": {"url": self.url}})
        self.config = f"[redis]\nurl = {json.dumps(self.url)}\n"
        self._options = ["--appendonly", "yes" if durable else "no", *map(str, options)]
        self._server = self._watchdog = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def pid(self):
        return self._server.pid

    def start(self):
        needs("redis-server")
        self.directory.mkdir(parents=True, exist_ok=True)
        log = self.directory / "redis.log"
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        command += ["--dir", str(self.directory), "--appendfsync", "no", *self._options]
        with log.open("ab") as output:
            self._server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        # The watchdog kills the server when its input ends, which happens however this process exits.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", f"read _; kill -9 {self.pid}"], stdin=subprocess.PIPE, start_new_session=True
        )
        until(lambda: self._server.poll() is not None or self._answers(), log.read_text, every=0.01)
        if self._server.poll() is not None:
            self.stop()
            raise AssertionError(log.read_text())

    def stop(self):
        """Kill the server, as a crash would."""
        for process in (self._watchdog, self._server):
            if process is not None:
                process.kill()
                process.communicate()
        self._server = self._watchdog = None

    def freeze(self):
        """Connections stay open and nothing answers, until `thaw`."""
        self._server.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._server.send_signal(signal.SIGCONT)

    def client(self, **options):
        """A plain blocking client, to act as another application would."""
        return redis.Redis.from_url(self.url, protocol=2, socket_timeout=60, **options)

    def create_topic(self, name, partitions, *, compacted=False):
        async def create():
            async with self.settings.connect() as broker:
                await broker.create_topic(name, partitions, compacted=compacted)

        # In a thread of its own, since the caller may be inside an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, create()).result()

    def _answers(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(64).startswith((b"+PONG", b"-NOAUTH", b"-NOPERM", b"-ERR"))
        except OSError:
            return False
