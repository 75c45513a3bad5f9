"""The daemon as systemd sees it."""

import signal
import socket
import subprocess
import sys
import threading

import pytest
import trustme

from geowatch.api.client import Client
from geowatch.api.endpoint import Endpoint
from geowatch.api.transport import Unreachable
from tests.support.machine import ROOT, free_port, needs
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.slow

UNIT = ROOT / "systemd" / "geowatch-exporter@.service"

# No broker can stage a poll that outlives its deadlines.
HANGING = """
import asyncio
from exporter.main import main
from exporter.monitor.service import Monitor

async def hang(*_):
    await asyncio.Event().wait()

Monitor.run = hang
main()
"""


class Systemd:
    """Reads all the time, as systemd does: the kernel queues only a few datagrams."""

    def __init__(self, channel):
        self.told = []
        self.env = {"NOTIFY_SOCKET": "@" + channel.getsockname()[1:].decode(), "WATCHDOG_USEC": "400000"}
        threading.Thread(target=self._listen, args=(channel.dup(),), daemon=True).start()

    def _listen(self, channel):
        with channel:
            while datagram := channel.recv(4096):
                self.told += datagram.decode().splitlines()

    def wait_for(self, line, times=1):
        until(lambda: self.told.count(line) >= times, lambda: f"{line} in {self.told}")


@pytest.fixture
def systemd(name):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind(f"\0{name}")
        yield Systemd(channel)
        channel.shutdown(socket.SHUT_RD)


def watching(broker, *topics, more=""):
    streams = "".join(f'[[streams]]\ntopic = "{topic}"\n' for topic in topics)
    return f"{broker}\n{streams}[monitor]\ninterval = 0.2\n{more}"


def no_broker():
    return f'[kafka]\nbootstrap = "127.0.0.1:{free_port()}"'


def topics_of(exporter):
    return [topic["topic"] for topic in exporter.get("/state")["topics"]]


def test_ready_watchdog_reloading_and_stopping_are_notified(systemd, embedded, start_exporter):
    for topic in ("first", "second"):
        embedded.create_topic(topic, 1)
    exporter = start_exporter(watching(embedded.config, "first"), env=systemd.env).ready()
    systemd.wait_for("READY=1")
    systemd.wait_for("WATCHDOG=1")
    until(lambda: topics_of(exporter) == ["first"])

    exporter.write_config(watching(embedded.config, "second"))
    exporter.reload()
    systemd.wait_for("READY=1", 2)
    until(lambda: topics_of(exporter) == ["second"])

    assert exporter.stop() == 0
    systemd.wait_for("STOPPING=1")
    states = [line for line in systemd.told if line.endswith("=1") and line != "WATCHDOG=1"]
    assert states == ["READY=1", "RELOADING=1", "READY=1", "STOPPING=1"]
    assert "Traceback" not in exporter.log


def test_a_bad_reload_keeps_the_old_config_and_a_good_one_changes_the_token(
    systemd, embedded, start_exporter
):
    embedded.create_topic("first", 1)
    exporter = start_exporter(watching(embedded.config, "first"), env=systemd.env).ready()
    validator = '[validator]\ninput_topic = "a"\noutput_topic = "b"\ndlq_topic = "c"\nworkers = 0\n'
    refused = {
        "not valid TOML": "[kafka",
        "did you mean interval": watching(embedded.config, "second", more="intervall = 1"),
        "restart the exporter": watching(no_broker(), "second"),
        "gone.geojson": watching(embedded.config, more=validator + 'areas = "gone.geojson"\narea_id = "id"'),
    }
    (exporter.directory / "token").write_text("a-new-token")
    for count, (cause, config) in enumerate(refused.items(), start=2):
        exporter.write_config(config)
        exporter.reload()
        systemd.wait_for("READY=1", count)
        assert any(line.startswith("STATUS=Reload refused") and cause in line for line in systemd.told)
        assert cause in exporter.log
        until(lambda: topics_of(exporter) == ["first"])

    exporter.write_config(watching(embedded.config, "first"))
    exporter.reload()
    systemd.wait_for("STATUS=Reloaded")
    assert exporter.request("GET", "/api/v1/state")[0] == 401
    exporter.token = "a-new-token"
    assert exporter.get("/whoami")["name"] == "admin"


def test_the_watchdog_is_fed_while_the_broker_is_down(systemd, start_exporter):
    exporter = start_exporter(watching(no_broker(), "t", more="stuck_after = 3"), env=systemd.env)
    until(lambda: exporter.metric("geowatch_up") == 0)
    systemd.wait_for("WATCHDOG=1", 45)  # one in 0.1 s, so well past `stuck_after`
    until(lambda: exporter.request("GET", "/healthz")[0] == 200)
    assert exporter.request("GET", "/readyz")[0] == 503
    assert exporter.stop(signal.SIGINT) == 0


def test_the_watchdog_stops_when_the_poll_loop_hangs(systemd, start_exporter):
    config = watching(no_broker(), "t", more="stuck_after = 1")
    exporter = start_exporter(config, env=systemd.env, program=("-c", HANGING))
    until(lambda: "poll loop is stuck" in exporter.log)
    assert exporter.request("GET", "/healthz")[0] == 503
    for count in range(2, 30):  # the daemon still runs, and the watchdog has many turns meanwhile
        exporter.reload()
        systemd.wait_for("READY=1", count)
    assert "WATCHDOG=1" not in systemd.told[systemd.told.index("RELOADING=1") :]


async def test_tls_is_served_and_a_reload_renews_the_certificate(start_exporter, tmp_path):
    def issue(name):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / name)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            tmp_path / "server.pem"
        )

    async def answer(ca):
        async with Client(
            Endpoint(f"https://127.0.0.1:{exporter.port}", exporter.token, tmp_path / ca)
        ) as api:
            try:
                return (await api.whoami()).name
            except Unreachable as error:
                return str(error)

    async def trusted_by(ca):
        return await answer(ca) == "admin"

    issue("old.pem")
    exporter = start_exporter(
        watching(no_broker(), "t", more='[http]\ncert_file = "../server.pem"'), wait=False
    )
    await eventually(lambda: trusted_by("old.pem"))
    issue("new.pem")
    assert "is not trusted" in await answer("new.pem")
    exporter.reload()
    await eventually(lambda: trusted_by("new.pem"))


@pytest.mark.parametrize("fault", ["empty token", "port taken", "bad certificate"])
def test_what_stops_the_start_is_one_line_and_exit_code_2(fault, tmp_path):
    (tmp_path / "empty").write_text("\n")
    setting, told = {
        "empty token": ('token_file = "empty"', "is empty"),
        "port taken": ("", "Cannot listen"),
        "bad certificate": ('cert_file = "empty"', "Cannot serve TLS"),
    }[fault]
    (tmp_path / "c.toml").write_text(watching(no_broker(), "t", more=f"[http]\n{setting}"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--config", tmp_path / "c.toml", "--listen", f"127.0.0.1:{taken.getsockname()[1]}"]
        run = subprocess.run([sys.executable, "-m", "exporter", *flags], capture_output=True, text=True)
    assert run.returncode == 2
    [line] = run.stderr.splitlines()
    assert told in line


def test_the_unit_verifies_and_its_exposure_is_at_most_2(tmp_path):
    needs("systemd-analyze")
    unit = tmp_path / "geowatch-exporter@main.service"
    unit.write_text(UNIT.read_text().replace("/opt/geowatch", sys.prefix))
    verify = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verify.returncode == 0, verify.stderr
    assert "geowatch" not in verify.stdout + verify.stderr
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=20", unit]
    security = subprocess.run(command, capture_output=True, text=True)
    assert security.returncode == 0, security.stdout
