import asyncio
import contextlib
import threading

import pytest
from aiohttp import web

from geowatch.errors import BadInput, Unavailable
from geowatch.routing import Follower, Router
from tests.support.machine import free_port
from tests.support.redis import RedisServer
from tests.support.salting import CELL, POINT, moved, put
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def follows(follower, salt):
    return eventually(
        lambda: follower.router.key(*POINT) == f"{CELL}:{salt}".encode(), lambda: follower.problem
    )


def reports_problem(follower, words):
    return eventually(lambda: words in (follower.problem or ""), lambda: follower.problem)


async def test_it_waits_for_the_topic_without_creating_it_and_follows_each_change(backend, broker, name):
    async with Follower.broker(Router(7), "rides", backend.settings, salted_topic=name) as follower:
        await eventually(lambda: follower.ready)
        assert follower.router.key(*POINT) == CELL.encode()
        assert await broker.topics([name]) == {}
        await broker.create_topic(name, 1, compacted=True)
        await put(broker, name, moved(1, version=1))
        await follows(follower, 1)
        await put(broker, name, moved(2, version=2), moved(3, version=2), moved(4, 9, topic="another"))
        await follows(follower, 2)
    assert "geowatch-follower" not in [thread.name for thread in threading.enumerate()]


async def test_records_that_cannot_be_read_never_wipe_the_set(backend, broker, name):
    await broker.create_topic(name, 1, compacted=True)
    await put(broker, name, moved(1, version=1), (b"rides/2/aa", b"{"), (b"stray", b"\xff"))
    async with Follower.broker(Router(7), "rides", backend.settings, salted_topic=name) as follower:
        await reports_problem(follower, "damaged")
        await put(broker, name, (b"rides/3/aa", b'{"format":2,"topic":"rides","version":3,"entries":[]}'))
        await reports_problem(follower, "format 2")
        await follows(follower, 1)
        await put(broker, name, moved(4, version=4))
        await follows(follower, 4)
        await eventually(lambda: follower.problem is None)


async def test_it_holds_the_set_through_an_outage_and_the_loss_of_the_topic(tmp_path):
    with RedisServer(tmp_path) as server:
        async with server.settings.connect() as broker:
            await broker.create_topic("sets", 1, compacted=True)
            await put(broker, "sets", moved(5, version=5))
        async with Follower.redis(Router(7), "rides", server.url, salted_topic="sets") as follower:
            await follows(follower, 5)
            server.stop()
            await eventually(lambda: follower.problem)
            assert follower.router.salted.version == 5
            server.start()
            await eventually(lambda: follower.problem is None)
            async with server.settings.connect() as broker:
                await broker.delete_topic("sets")
                await reports_problem(follower, "held in memory")
                assert follower.router.salted.version == 5
                await broker.create_topic("sets", 1, compacted=True)
                await put(broker, "sets", moved(1, version=1))
            await follows(follower, 1)


async def test_a_refused_login_is_reported_and_further_settings_reach_the_broker(tmp_path):
    (tmp_path / "password").write_text("hunter2\n")
    with RedisServer(tmp_path, "--requirepass", "hunter2") as server:
        without_password = Follower.redis(Router(7), "rides", server.url)
        without_password.start(0)
        try:
            await eventually(lambda: without_password.problem)
            assert not without_password.ready
        finally:
            without_password.stop()
        async with Follower.redis(
            Router(7), "rides", server.url, password_file=tmp_path / "password"
        ) as with_password:
            await eventually(lambda: with_password.ready)


def test_a_producer_may_start_without_the_set_or_require_it(tmp_path, caplog):
    stopped = RedisServer(tmp_path)
    follower = Follower.redis(Router(7), "rides", stopped.url.replace("//", "//user:hunter2@"))
    follower.start(0.2)
    assert not follower.ready
    assert follower.router.key(*POINT) == CELL.encode()
    with pytest.raises(Unavailable, match="could not be read") as refusal:
        follower.start(0.2, required=True)
    assert "Keys stay bare" in caplog.text
    assert "hunter2" not in caplog.text + str(refusal.value)


def test_stopping_at_once_leaves_no_thread(redis):
    for _ in range(20):
        follower = Follower.redis(Router(7), "rides", redis.url)
        follower.start(0)
        follower.stop()
    assert "geowatch-follower" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Follower.http(Router(7), "t", "localhost:10190"),
        lambda: Follower.http(Router(7), "t", "http://user:hunter2@localhost"),
        lambda: Follower.http(Router(7), "t", "http://localhost", token="hunter2\nX: 1"),
        lambda: Follower.kafka(Router(7), "t", "localhost:9092", password="hunter2"),
    ],
)
def test_bad_settings_are_refused_at_once_and_not_quoted(make):
    with pytest.raises(BadInput) as refusal:
        make()
    assert "hunter2" not in str(refusal.value)


@contextlib.asynccontextmanager
async def serving(handler):
    app, port = web.Application(), free_port()
    app.router.add_get("/api/v1/topics/rides/salted", handler)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        await runner.cleanup()


async def test_over_http_it_sends_the_etag_and_no_bad_reply_wipes_the_set():
    replies, asked = asyncio.Queue(), asyncio.Queue()

    async def handler(request):
        asked.put_nowait(request.headers)
        return web.Response(status=304) if replies.empty() else replies.get_nowait()

    replies.put_nowait(web.Response(text=moved(1, version=4).model_dump_json(), headers={"ETag": '"4"'}))
    async with (
        serving(handler) as url,
        Follower.http(Router(7), "rides", url, token="sesame\n", interval=0.01) as follower,
    ):
        await follows(follower, 1)
        first, second = await asked.get(), await asked.get()
        assert (first["Authorization"], second["If-None-Match"]) == ("Bearer sesame", '"4"')
        for reply in (
            web.Response(text="<html>Sign in</html>"),
            web.json_response({"version": 5}),
            web.json_response([]),
            web.json_response({"version": 0, "entries": []}),
            web.json_response({"error": "Not read yet."}, status=503),
            web.Response(status=302, headers={"Location": url}),
        ):
            replies.put_nowait(reply)
        await eventually(replies.empty)
        while not asked.empty():
            asked.get_nowait()
        await asked.get()
        assert follower.router.salted.version == 4
        replies.put_nowait(web.Response(text=moved(2, version=5).model_dump_json()))
        await follows(follower, 2)
