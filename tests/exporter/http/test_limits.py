import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from exporter.http.access import Access
from exporter.http.api import Api
from exporter.http.route import RawResponse, Route
from geowatch.config.daemon import HttpSettings
from geowatch.errors import BadInput, Forbidden
from tests.support.waiting import eventually


def serve(handler, **settings):
    app = web.Application()
    Api(HttpSettings(**settings), [Route("GET", "/scan", "", handler, None, costly=True)]).install(app)
    return TestClient(TestServer(app, host="127.0.0.1"))


async def test_scans_past_the_limit_get_429_until_one_ends():
    running, finish = [], asyncio.Event()

    async def scan(call):
        running.append(call)
        await finish.wait()
        return RawResponse(b"{}")

    async with serve(scan, max_scans=2) as client:
        first = asyncio.gather(client.get("/api/v1/scan"), client.get("/api/v1/scan"))
        await eventually(lambda: len(running) == 2)
        assert (await client.get("/api/v1/scan")).status == 429
        assert (await client.get("/api/v1/whoami")).status == 200
        finish.set()
        assert [response.status for response in await first] == [200, 200]
        assert (await client.get("/api/v1/scan")).status == 200


async def test_a_known_etag_gets_304():
    async def versioned(_):
        return RawResponse(b"{}", etag="7")

    async with serve(versioned) as client:
        assert (await client.get("/api/v1/scan")).headers["ETag"] == '"7"'
        for tag, status in {'"7"': 304, '"6"': 200}.items():
            assert (await client.get("/api/v1/scan", headers={"If-None-Match": tag})).status == status


async def test_a_bug_tells_the_caller_nothing():
    async def broken(_):
        raise KeyError("hunter2")

    async with serve(broken) as client:
        response = await client.get("/api/v1/scan")
        assert response.status == 500
        assert "hunter2" not in await response.text()


def test_without_tokens_a_remote_peer_is_refused_whatever_host_it_names():
    access = Access(HttpSettings())
    assert access.identify(None, "::ffff:127.0.0.1", "localhost").name == "anonymous"
    with pytest.raises(Forbidden):
        access.identify(None, "192.0.2.7", "localhost")


def test_two_names_cannot_share_a_token(tmp_path):
    (tmp_path / "token").write_text("same")
    settings = HttpSettings(
        token_file=tmp_path / "token", tokens=[{"name": "ops", "file": tmp_path / "token"}]
    )
    with pytest.raises(BadInput, match="ops and admin have the same token"):
        Access(settings)
