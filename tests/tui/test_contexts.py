"""The dashboard and `status` on three real exporters, one of which is down."""

import json
import signal

import pytest

from geowatch.api.client import Client
from geowatch.api.endpoint import find_endpoint
from geowatch.api.salting import Promotion
from geowatch.tui.session import Host
from tests.support.exporter import geowatch
from tests.support.waiting import eventually
from tests.tui.driver import open_dashboard
from tests.tui.incident import MIDTOWN

pytestmark = pytest.mark.parametrize("backend", ["redis"], indirect=True)


@pytest.fixture
def clusters(backend, name, start_exporter, tmp_path, monkeypatch):
    """Each exporter watches a topic of the same name, and has its own salted set."""
    backend.create_topic(name, 4)
    exporters = {
        context: start_exporter(
            f'name = "{context}-1"\n{backend.config}[monitor]\ninterval = 0.5\n'
            f'[salting]\ntopic = "{name}.{context}"\n[[streams]]\ntopic = "{name}"\n',
            wait=False,
        )
        for context in ("asia", "eu", "us")
    }
    sections = [
        f'[contexts.{context}]\nurl = "{exporter.ready().url}"\ntoken_file = "{exporter.directory}/token"\n'
        for context, exporter in exporters.items()
    ]
    (tmp_path / "geowatch").mkdir()
    (tmp_path / "geowatch" / "client.toml").write_text("".join(sections))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return exporters


async def test_a_change_reaches_only_the_cluster_that_its_dialog_names(clusters, name):
    asia, eu, us = clusters.values()
    for exporter in (eu, us):
        await eventually(lambda exporter=exporter: exporter.get(f"/topics/{name}/salted"))
        async with exporter.client() as client:
            await client.promote(name, MIDTOWN, Promotion(salts=[3]))
    asia.process.send_signal(signal.SIGSTOP)

    client = Client(find_endpoint(context="eu"))
    async with open_dashboard(client, host=Host(poll_seconds=(0.5, 0.5)), ready="eu-1") as ui:
        await ui.press("3")
        await ui.wait_for(MIDTOWN)
        await ui.wait_until(lambda: not ui.session.refusal("write"))

        # A preview for eu stays in flight, and no key switches the cluster under its dialog.
        eu.process.send_signal(signal.SIGSTOP)
        await ui.press("u", "c")
        await ui.wait_for("eu-1 · Undo the last change")
        assert "Contexts" not in ui.text
        await ui.close_dialog()

        await ui.press("c")
        await ui.wait_for("us us-1", "Switch to eu")
        first = ui.session
        ui.send("j", "enter")
        await ui.wait_until(lambda: ui.session is not first)
        eu.process.send_signal(signal.SIGCONT)
        await ui.wait_until(lambda: "us-1" in ui.text.splitlines()[-1] and not ui.session.refusal("write"))
        assert not first.requests.open

        await ui.press("3")
        await ui.wait_for(MIDTOWN)
        await ui.press("u")
        await ui.wait_for("us-1 · Undo the last change")
        await ui.confirm()
        await ui.wait_for("No cell is salted")
    assert [len(exporter.get(f"/topics/{name}/salted")["entries"]) for exporter in (eu, us)] == [1, 0]

    asia.discard()
    result = geowatch("status", "--all-contexts", "--json")
    rows = json.loads(result.stdout)["contexts"]
    assert [(row["context"], row["cluster"]) for row in rows] == [
        ("asia", None),
        ("eu", "eu-1"),
        ("us", "us-1"),
    ]
    assert (result.returncode, asia.url in rows[0]["headline"]) == (3, True)
