"""Starting a demo, and seeing that nothing of it is left."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import IO

import msgspec

from geowatch.demo.script import DemoInfo, DemoOptions
from geowatch.errors import BadInput, Unavailable

_CLEARING_SECONDS = 90


class Demo:
    def __init__(self, cues: IO[bytes]) -> None:
        self._cues = cues
        self.cue = self._next_cue()

    def wait(self) -> None:
        """Blocks while the demo runs, and raises with the reason if it stops by itself."""
        self._next_cue()

    def _next_cue(self) -> DemoInfo:
        line = self._cues.readline()
        if not line:
            raise Unavailable("The demo's broker and traffic have stopped.")
        return _read_cue(line)


def _read_cue(line: bytes) -> DemoInfo:
    cue = msgspec.json.decode(line, type=DemoInfo)
    if cue.error is not None:
        raise Unavailable(cue.error)
    return cue


@contextlib.contextmanager
def running(script: DemoOptions) -> Iterator[Demo]:
    """Yields once the exporter listens."""
    try:
        orders = msgspec.json.encode(script) + b"\n"
    except UnicodeEncodeError as error:
        raise BadInput(f"{error.object} is not UTF-8, which the demo's config must be. Rename it.") from None
    # In a session of its own the stage is spared the terminal's signals, and ends its parts in order.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "geowatch.demo.stage"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as stage:
        assert stage.stdin is not None and stage.stdout is not None
        demo = None
        try:
            stage.stdin.write(orders)
            stage.stdin.flush()
            demo = Demo(stage.stdout)
            yield demo
        finally:
            last_words = _dismiss(stage)
            if demo is not None:
                shutil.rmtree(demo.cue.directory, ignore_errors=True)
            for line in last_words.splitlines():
                _read_cue(line)


def _dismiss(stage: "subprocess.Popen[bytes]") -> bytes:
    """The stage's last words. Whatever then remains of its process group is killed."""
    try:
        words = stage.communicate(timeout=_CLEARING_SECONDS)[0]
    except subprocess.TimeoutExpired:
        words = b""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(stage.pid, signal.SIGKILL)
    return words
