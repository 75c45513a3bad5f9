"""Real demos, without the dashboard."""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from geowatch.api.endpoint import Endpoint
from tests.support.exporter import Exporter
from tests.support.waiting import until


class Demo(Exporter):
    """Has the `get`, `request`, `metric`, `client`, `cli` and `endpoint` of a test's exporter.

    `topic` is the skewed topic that `group` reads; `raw_topic` and `dlq_topic` are the validator's.
    """

    def __init__(self, process, output):
        self.process = process
        self._output = output
        self.directory = None

    def attach(self):
        def announced():
            assert self.process.poll() is None, f"the demo ended:\n{self.output}"
            return "Ctrl-C" in self.output

        until(announced, lambda: self.output)
        self.url = re.search(r"URL: +(\S+)", self.output)[1]
        self.token_file = Path(re.search(r"Token file: +(.+)", self.output)[1])
        self.directory = self.token_file.parent
        self.token = self.token_file.read_text().strip()
        self.endpoint = Endpoint(self.url, self.token)
        named = re.search(r"topics named (\S+)\*", self.output)
        self.prefix = named[1] if named else ""
        self.topic, self.raw_topic, self.dlq_topic = (
            (self.prefix or "spatial.") + role for role in ("validated", "raw", "dlq")
        )
        self.group = f"{self.prefix}dispatch"
        return self.ready()

    @property
    def output(self):
        return self._output.read_text()

    @property
    def log(self):
        logs = self.directory.glob("*.log") if self.directory else ()
        with contextlib.suppress(FileNotFoundError):
            return "\n".join([self.output, *(log.read_text()[-4000:] for log in logs)])
        return self.output

    def topic_state(self):
        topics = (self.get("/state") or {"topics": ()})["topics"]
        return next((topic for topic in topics if topic["topic"] == self.topic), None)

    def group_state(self):
        groups = (self.topic_state() or {"groups": ()})["groups"]
        return next((group for group in groups if group["group"] == self.group), None)

    def wait_for_verdict(self, *verdicts):
        def reached():
            group = self.group_state()
            return group if group and group["verdict"] in verdicts else None

        return until(reached, lambda: f"{self.group_state()}\n{self.log}", timeout=150, every=0.3)

    def family(self):
        """Every process that the demo has started."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def discard(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
        self.process.wait(120)


@contextlib.contextmanager
def run_demo(*arguments, program=(sys.executable, "-m", "geowatch"), **options):
    """`geowatch demo --headless` with these further arguments, from its first poll to the block's end."""
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory) / "output"
        command = [*program, "demo", "--headless", "--listen", "127.0.0.1:0", *map(str, arguments)]
        with output.open("wb") as file:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)
        demo = Demo(process, output)
        try:
            yield demo.attach()
        finally:
            print(demo.log)
            demo.discard()
