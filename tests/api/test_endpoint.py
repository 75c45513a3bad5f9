import pytest

from geowatch.api import endpoint
from geowatch.api.client import Client
from geowatch.api.endpoint import Endpoint, find_endpoint
from geowatch.api.transport import Unreachable
from geowatch.errors import BadInput
from tests.support.machine import free_port


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    for name in ("GEOWATCH_URL", "GEOWATCH_TOKEN", "GEOWATCH_CA_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setattr(endpoint, "SYSTEM_FILE", tmp_path / "system" / "geowatch" / "client.toml")


def save(folder, name):
    (folder / "geowatch").mkdir(parents=True)
    (folder / "geowatch" / "client.toml").write_text(f'url = "http://{name}:1"\ntoken_file = "token"')
    (folder / "geowatch" / "token").write_text(f"\ufeff{name}-token\r\n")


def test_flags_then_variables_then_the_users_file_then_the_systems(tmp_path, monkeypatch):
    assert find_endpoint() == Endpoint("http://127.0.0.1:10190")
    save(tmp_path / "system", "system")
    assert find_endpoint() == Endpoint("http://system:1", "system-token")
    save(tmp_path / "user", "user")
    assert find_endpoint() == Endpoint("http://user:1", "user-token")
    monkeypatch.setenv("GEOWATCH_URL", "variable:1/")
    monkeypatch.setenv("GEOWATCH_TOKEN", "variable-token")
    assert find_endpoint() == Endpoint("http://variable:1", "variable-token")
    flagged = find_endpoint("https://flag", tmp_path / "user" / "geowatch" / "token")
    assert flagged == Endpoint("https://flag", "user-token")
    assert "user-token" not in repr(flagged)


def test_a_saved_token_is_not_sent_to_another_url(tmp_path):
    save(tmp_path / "user", "user")
    assert find_endpoint("http://elsewhere:1").token is None


@pytest.mark.parametrize("url", ["ftp://host", "http://", "http://[", "http://a:b", "http://me:hunter2@host"])
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(BadInput, match="must look like") as caught:
        find_endpoint(url)
    assert "hunter2" not in str(caught.value)


async def test_an_absent_exporter_is_one_clear_error():
    async with Client(Endpoint(f"http://127.0.0.1:{free_port()}")) as client:
        with pytest.raises(Unreachable, match="No exporter answers"):
            await client.state()
