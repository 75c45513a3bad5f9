"""Clients that send half a request, or read nothing, cost the exporter a bounded amount."""

import asyncio
import contextlib
import os
import signal
import socket
import tracemalloc
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest
from aiohttp import web

from exporter.http import connections
from exporter.http.packed import PackedBody, PackedResponse
from exporter.http.server import Listener
from geowatch.config.daemon import HttpSettings
from tests.support.waiting import eventually, until

WITH_1024_FILES = (
    "-c",
    "import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024));"
    "runpy.run_module('exporter', run_name='__main__')",
)


def connect(stack, port, text):
    client = stack.enter_context(socket.socket())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", port))
    client.sendall(text)
    return client


def is_closed(client):
    try:
        return client.recv(1) == b""
    except ConnectionError:
        return True


def test_half_sent_requests_harm_neither_health_nor_workers(redis, name, start_exporter):
    topics = {"input_topic": name, "output_topic": f"{name}.out", "dlq_topic": f"{name}.dlq"}
    for topic in topics.values():
        redis.create_topic(topic, 1)
    validator = "".join(f'{key} = "{topic}"\n' for key, topic in topics.items())
    exporter = start_exporter(f"{redis.config}[validator]\n{validator}", program=WITH_1024_FILES).ready()

    def running_worker():
        (worker,) = exporter.get("/validator")["workers"]
        return worker["state"] == "running" and worker["pid"]

    first = until(running_worker)
    with contextlib.ExitStack() as stack:
        clients = [connect(stack, exporter.port, b"GET /metrics HTTP/1.1\r\nHost: x") for _ in range(1100)]
        assert exporter.request("GET", "/healthz")[0] == 200
        assert psutil.Process(exporter.process.pid).num_fds() < 600
        os.kill(first, signal.SIGKILL)
        until(lambda: running_worker() not in (False, None, first), lambda: exporter.log)
        assert all(map(is_closed, clients))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["one page", "a new page each time", "a packed page"])
async def test_clients_that_do_not_read_take_bounded_memory(kind, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNSENT_BYTES", 30 << 20)
    size, served = 10 << 20, []
    page, packed = b"x" * size, PackedBody()
    for _ in range(40):
        packed.append(b"x" * (size // 40))

    async def metrics(request):
        served.append(request.path)
        if kind == "a packed page":
            return PackedResponse(packed, "text/plain")
        return web.Response(body=page if kind == "one page" else b"x" * size)

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    async with Listener(HttpSettings(listen="127.0.0.1:0")).serving(app) as url:
        with contextlib.ExitStack() as stack:
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
            for count in range(1, 201):
                connect(stack, urlsplit(url).port, b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")
                await eventually(lambda count=count: len(served) == count, every=0)
            await asyncio.sleep(0)
            assert tracemalloc.get_traced_memory()[0] < 200 << 20
            async with aiohttp.ClientSession() as session, session.get(f"{url}/metrics") as reply:
                assert await reply.read() == page
