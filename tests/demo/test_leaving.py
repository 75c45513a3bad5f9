"""However a demo ends, no process or file remains."""

import contextlib
import os
import pty
import select
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.demo import run_demo
from tests.support.exporter import geowatch
from tests.support.waiting import until

pytestmark = pytest.mark.slow

PROCESS_COUNT = 3
"""The background process, the exporter and a validator worker."""


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def all_processes(demo):
    return until(lambda: len(family := demo.family()) >= PROCESS_COUNT and family)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL], ids=lambda how: how.name)
def test_a_signal_leaves_no_process_and_no_file(how):
    def as_from_a_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with run_demo(preexec_fn=as_from_a_terminal) as demo:
        family = all_processes(demo)
        demo.process.send_signal(how)
        assert demo.process.wait(120) == (-how if how == signal.SIGKILL else 0)
        until(lambda: not any(map(is_alive, family)))
        assert not demo.directory.exists()
        assert "Traceback" not in demo.output


def test_if_the_background_process_is_killed_the_command_says_so_and_ends_the_rest():
    with run_demo() as demo:
        family = all_processes(demo)
        psutil.Process(demo.process.pid).children()[0].kill()
        assert demo.process.wait(120) == 2
        until(lambda: not any(map(is_alive, family)))
        assert not demo.directory.exists()
        assert "have stopped" in demo.output


def test_the_dashboard_opens_and_quitting_it_leaves_nothing():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "geowatch", "demo", "--listen", "127.0.0.1:0"]
    environment = {**os.environ, "TERM": "xterm-256color", "COLUMNS": "160", "LINES": "50"}
    demo = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment)
    shown = bytearray()

    def drawn():
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 1 << 16))
        return shown

    try:
        until(lambda: b"dispatch" in drawn(), lambda: repr(shown[-3000:]))
        family = psutil.Process(demo.pid).children(recursive=True)
        os.write(screen, b"q")
        until(lambda: drawn() and demo.poll() is not None, lambda: repr(shown[-3000:]))
        assert demo.returncode == 0
        until(lambda: not any(map(is_alive, family)))
    finally:
        demo.kill()
        demo.wait()
        os.close(screen)
        os.close(terminal)


def test_a_startup_error_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            ("--events", tmp_path / "none.csv"): "No such file",
            ("--listen", f"127.0.0.1:{taken.getsockname()[1]}"): "Cannot listen",
        }
        for arguments, cause in cases.items():
            result = geowatch("demo", "--headless", *arguments)
            assert result.returncode == 2
            assert [cause in line for line in result.stderr.splitlines()] == [False, True]
