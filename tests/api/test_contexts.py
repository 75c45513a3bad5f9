"""Contexts choose the exporter, and a request cannot reach another cluster than the one it is for."""

import pytest

from geowatch.api.endpoint import Endpoint, find_endpoint
from geowatch.api.salting import Proposal, Undo
from geowatch.errors import BadInput, Conflict
from tests.support.exporter import geowatch
from tests.support.salting import CELL
from tests.support.waiting import eventually


@pytest.fixture
def client_toml(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "geowatch").mkdir()
    (tmp_path / "geowatch" / "eu.token").write_text("eu-secret")
    return tmp_path / "geowatch" / "client.toml"


def test_a_context_has_only_its_own_token(client_toml, monkeypatch):
    client_toml.write_text(
        'context = "eu"\n[contexts.eu]\nurl = "eu:1"\ntoken_file = "eu.token"\n[contexts.us]\nurl = "us:1"\n'
    )
    monkeypatch.setenv("GEOWATCH_TOKEN", "other")
    assert find_endpoint() == Endpoint("http://eu:1", "eu-secret", context="eu")
    assert find_endpoint(context="us") == Endpoint("http://us:1", context="us")
    assert find_endpoint("elsewhere:1") == Endpoint("http://elsewhere:1", "other")
    with pytest.raises(BadInput, match="no context asia: it has eu, us"):
        find_endpoint(context="asia")
    with pytest.raises(BadInput, match="--url is empty"):
        find_endpoint("")


async def test_a_request_for_another_cluster_is_refused(redis, name, start_exporter, client_toml):
    redis.create_topic(name, 2)
    stream = f'{redis.config}[[streams]]\ntopic = "{name}"\n'
    exporter = start_exporter(f'name = "eu"\n{stream}').ready()
    token = f'token_file = "{exporter.directory}/token"\n'
    contexts = [
        f'[contexts.{each}]\nurl = "{exporter.url}"\ncluster = "{each}"\n{token}' for each in ("eu", "us")
    ]
    client_toml.write_text("".join(contexts))
    env = {"XDG_CONFIG_HOME": str(client_toml.parents[1])}
    assert geowatch("--context", "eu", "salt", "history", env=env).returncode == 0
    wrong = geowatch("salt", "undo", "--topic", name, "--context", "us", env=env)
    assert wrong.returncode == 2 and "for cluster us, but this exporter watches eu" in wrong.stderr
    added = geowatch("salt", "add", CELL, "--salts", "1", "--context", "eu", env=env)
    assert added.stderr == "Cluster: eu\n" and "`geowatch --context eu salt undo`" in added.stdout
    assert "\nCluster: eu\n" in geowatch("status", "--context", "eu", env=env).stdout

    async with exporter.client() as client:
        plan = await client.preview(name, Proposal(demote=[CELL]))
        assert (await client.whoami()).cluster == "eu"
        exporter.write_config(f'name = "us"\n{stream}')
        exporter.reload()
        await eventually(lambda: exporter.get("/whoami")["cluster"] == "us")
        with pytest.raises(Conflict, match="for cluster eu"):
            await client.undo(name, Undo())
    async with exporter.client() as client:
        with pytest.raises(Conflict, match="This plan is for cluster eu"):
            await client.apply(name, plan)
