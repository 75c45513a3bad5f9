"""What the tests need of the machine: programs, public data, ports and a download cache."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"
DATA = ROOT.parent / "shared" / "data"
NO_DATA = "the public data is absent"
NO_HISTORY = "this clone does not hold the last release"

_PORTS = range(20000, 32000)


def needs(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not installed")


def data(name):
    """A file of the public data that lies beside the checkout."""
    if not (DATA / name).exists():
        pytest.skip(f"{NO_DATA}: ../shared/data/{name}")
    return DATA / name


@contextlib.contextmanager
def locked(path):
    """Keep other test processes out while a shared file or download is made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def free_port():
    """A port that no other test process is given, and that no outgoing connection can take.

    Ports come from below the ephemeral range, so a server can stop and start again on its own.
    """
    with locked(Path(tempfile.gettempdir()) / f"geowatch-test-ports-{os.getuid()}") as file:
        file.seek(0)
        turn = int(file.read() or 0)
        for index in range(turn, turn + len(_PORTS)):
            port = _PORTS[index % len(_PORTS)]
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind(("127.0.0.1", port))
                file.truncate(0)
                file.write(str(index + 1))
                return port
    raise AssertionError("no free port")
