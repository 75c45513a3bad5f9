"""Real exporter processes."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import textwrap
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from geowatch.api.client import Client
from geowatch.api.endpoint import Endpoint
from tests.support.machine import free_port
from tests.support.waiting import until

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def geowatch(*arguments, env=None, **options):
    """Run the command line to its end."""
    command = [sys.executable, "-m", "geowatch", *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, timeout=180, env=environment, **options)


class Exporter:
    """An exporter process on a free port. It has a token with every scope, unless `token=False`."""

    def __init__(self, directory, config, *, token=True, env=None, program=("-m", "exporter")):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.config_file = directory / "exporter.toml"
        self.write_config(config)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.token = secrets.token_hex(16) if token else None
        self.endpoint = Endpoint(self.url, self.token)
        self.process = None
        self._program = program
        self._env = {**os.environ, **(env or {})}
        if token:
            (directory / "token").write_text(self.token)
            self._env["GEOWATCH_HTTP_TOKEN_FILE"] = str(directory / "token")

    def write_config(self, config):
        self.config_file.write_text(textwrap.dedent(config))

    def start(self, wait=True):
        """Returns once it listens; `ready` waits for the first poll."""
        flags = ["--config", self.config_file, "--listen", f"127.0.0.1:{self.port}"]
        with (self.directory / "exporter.log").open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, *self._program, *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                start_new_session=True,
            )
        if wait:
            until(lambda: self._answers("/"), lambda: self.log)
        return self

    def ready(self):
        until(lambda: self._answers("/readyz"), lambda: self.log)
        return self

    def _answers(self, path):
        assert self.process.poll() is None, f"the exporter ended:\n{self.log}"
        try:
            return self.request("GET", path)[0] == 200
        except OSError:
            return False

    @property
    def log(self):
        return (self.directory / "exporter.log").read_text()

    def client(self):
        return Client(self.endpoint)

    def cli(self, *arguments, **options):
        env = {"GEOWATCH_URL": self.url, "GEOWATCH_TOKEN": self.token or "", **options.pop("env", {})}
        return geowatch(*arguments, env=env, **options)

    def request(self, method, path, body=None, headers=None):
        """`(status, bytes)`. Sends the token unless `headers` is given."""
        if headers is None:
            headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with _DIRECT.open(request, timeout=60) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def get(self, path):
        """The JSON at a path under /api/v1, or None while it is not there."""
        status, body = self.request("GET", f"/api/v1{path}")
        assert status in (200, 404, 503), body
        return json.loads(body) if status == 200 else None

    def samples(self, name, **labels):
        page = self.request("GET", "/metrics")[1].decode()
        return [
            sample
            for family in text_string_to_metric_families(page)
            for sample in family.samples
            if sample.name == name and all(sample.labels.get(k) == str(v) for k, v in labels.items())
        ]

    def metric(self, name, **labels):
        """The sum of the matching series; None if there is none."""
        found = self.samples(name, **labels)
        return sum(sample.value for sample in found) if found else None

    def reload(self):
        self.process.send_signal(signal.SIGHUP)

    def stop(self, how=signal.SIGTERM):
        """Send a signal, and return the exit code."""
        self.process.send_signal(how)
        return self.process.wait(90)

    def discard(self):
        """Kill the exporter and its workers."""
        if self.process is not None:
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@contextlib.contextmanager
def exporters(directory):
    """Yields `start(config, wait=True, **options)`. Logs are printed, for a failed test to show."""
    started = []

    def start(config, wait=True, **options):
        started.append(Exporter(directory / f"exporter{len(started)}", config, **options))
        return started[-1].start(wait)

    try:
        yield start
    finally:
        for exporter in started:
            exporter.discard()
            print(exporter.log[-6000:])
