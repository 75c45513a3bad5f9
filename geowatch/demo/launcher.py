"""Starts the demo's background process, and makes sure that no process or file remains afterwards."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from geowatch.errors import BadInput, Unavailable

_CLEANUP_SECONDS = 90


class DemoOptions(msgspec.Struct, frozen=True):
    """The command's options. They are sent through a pipe, because a URL can contain a password."""

    listen: str | None = None
    resolution: int = 7
    rate: float = 600
    events: str | None = None
    areas: str | None = None
    area_id: str | None = None
    bootstrap: str | None = None
    redis: str | None = None
    auto: bool = False
    immediate: bool = False
    headless: bool = False


class DemoInfo(msgspec.Struct, frozen=True):
    """A message from the background process: where the exporter is, news in `notes`, or why it has ended."""

    url: str = ""
    directory: str = ""
    broker: str = ""
    prefix: str = ""
    notes: tuple[str, ...] = ()
    error: str | None = None

    @property
    def token_file(self) -> Path:
        return Path(self.directory) / "token"


class Demo:
    def __init__(self, messages: IO[bytes]) -> None:
        self._messages = messages
        self.info = self._next_message()

    def news(self) -> Iterator[str]:
        """Yield what happens while a headless demo runs. Raise with the reason if it stops by itself."""
        while True:
            yield from self._next_message().notes

    def _next_message(self) -> DemoInfo:
        line = self._messages.readline()
        if not line:
            raise Unavailable("The demo's broker and traffic have stopped.")
        return _parse_message(line)


def _parse_message(line: bytes) -> DemoInfo:
    info = msgspec.json.decode(line, type=DemoInfo)
    if info.error is not None:
        raise Unavailable(info.error)
    return info


@contextlib.contextmanager
def run_demo(options: DemoOptions) -> Iterator[Demo]:
    """Start the demo, and yield when the exporter listens."""
    try:
        request = msgspec.json.encode(options) + b"\n"
    except UnicodeEncodeError as error:
        raise BadInput(f"{error.object} is not UTF-8, which the demo's config must be. Rename it.") from None
    # In its own session the process gets no signals from the terminal, and can stop its services in order.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "geowatch.demo.services"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stdin is not None and process.stdout is not None
        demo = None
        try:
            process.stdin.write(request)
            process.stdin.flush()
            demo = Demo(process.stdout)
            yield demo
        finally:
            last_output = _stop(process)
            if demo is not None:
                shutil.rmtree(demo.info.directory, ignore_errors=True)
            for line in last_output.splitlines():
                _parse_message(line)


def _stop(process: "subprocess.Popen[bytes]") -> bytes:
    """Stop the process, kill what remains of its process group, and return its last output."""
    try:
        output = process.communicate(timeout=_CLEANUP_SECONDS)[0]
    except subprocess.TimeoutExpired:
        output = b""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    return output
