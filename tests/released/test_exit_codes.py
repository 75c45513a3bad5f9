"""The exit codes that need no broker. test_running.py has the others."""

import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

import geowatch.cli.main
from tests.released import facts
from tests.released.scenario import VALID


@pytest.mark.parametrize(
    ("command", "text", "code"),
    [
        ("geowatch validate -", VALID, 0),
        ("geowatch validate -", b"not JSON", 1),
        ("geowatch validate missing.jsonl", b"", 2),
        ("geowatch feed - --dry-run", b"lat,lon\n40.75,-73.98\n", 0),
        ("geowatch feed - --dry-run", b"lat,lon\n40.75,-73.98\nnorth,west\n", 1),
        ("geowatch salt list --url {closed}", b"", 2),
        ("geowatch status --url {closed}", b"", 3),
        ("geowatch status --no-such-flag", b"", 3),
        ("exporter --config missing.toml", b"", 2),
    ],
)
def test_exit_code(command, text, code, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(facts.ROOT))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        arguments = command.format(closed=f"127.0.0.1:{closed.getsockname()[1]}").split()
        result = subprocess.run(
            [sys.executable, "-m", *arguments], input=text, capture_output=True, cwd=tmp_path
        )
    assert result.returncode == code, result.stderr
    assert b"Traceback" not in result.stderr


@pytest.mark.parametrize(("verdict", "code"), facts.VERDICT_EXIT_CODES.items())
def test_status_exits_by_the_verdict_in_a_released_exporter_s_state(verdict, code):
    state = (facts.FROZEN / "state.json").read_text().replace('"healthy"', f'"{verdict}"').encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(state)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = CliRunner().invoke(
            geowatch.cli.main.app, ["status", "--url", f"127.0.0.1:{server.server_port}"]
        )
    assert (result.exit_code, "validators" in result.output) == (code, True), result.output
