"""Every route that the OpenAPI document lists, against every kind of caller and bad request."""

import asyncio
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from geowatch.brokers import ProducerRecord
from tests.support.exporter import exporters
from tests.support.redis import RedisServer
from tests.support.waiting import until

pytestmark = pytest.mark.slow

CELL = "872a100d6ffffff"
PRIVATE = "a-persons-whereabouts"
TOKENS = {"reader": "read-secret-1", "viewer": "payloads-secret-2", "writer": "write-secret-3"}
GOOD = {"cell": CELL, "partition": "0"}
CONFIG = """
[monitor]
interval = 0.3
[[streams]]
topic = "out"
[validator]
input_topic = "in"
output_topic = "out"
dlq_topic = "dead"
workers = 0
"""
NAMED = """
[http]
max_body_bytes = 200000
tokens = [
    {name = "reader", file = "../reader"},
    {name = "viewer", file = "../viewer", scopes = ["payloads"]},
    {name = "writer", file = "../writer", scopes = ["write"]},
]
"""
BAD_BODIES = [
    b"",
    b"{",
    b"[]",
    b"null",
    b"\xff\xfe\x00",
    b"[" * 100_000,
    b'{"dryrun": true}',
    b'{"why": "\\ud800", "base_version": 1e999, "salts": [NaN], "force": "maybe"}',
    b'{"base_version": ' + b"9" * 5000 + b"}",
    b'{"salts": [-1], "by": "child", "records": [{"partition": -1}], "crowd": {"lat": 95}}',
    b'{"base_version": 0, "partitions": 4, "changes": [{"topic": "other", "cell": "x", "by": "entity"}]}',
    b" " * 300_000,
]
BAD_STEPS = [
    "%00",
    "%ff%fe",
    "..%2F..%2Fetc",
    "unlisted",
    "-1",
    "9" * 5000,
    "%1B%5B2J",
    "%E2%80%AE",
    "%C2%B2",
]
BAD_VALUES = [
    "",
    "-1",
    "nan",
    "inf",
    "9" * 30,
    "%00",
    "%ff",
    "0001-01-01T00:00:00%2B23:00",
    "e30",
    "x" * 3000,
]


class ApiHarness:
    def __init__(self, guarded, open_, backend, offset):
        self.guarded, self.open, self._backend = guarded, open_, backend
        self._steps = {**GOOD, "offset": offset}
        self.document = guarded.get("/openapi.json")
        self.routes = [
            (method.upper(), path, operation["security"][0]["token"][0], operation)
            for path, methods in self.document["paths"].items()
            for method, operation in methods.items()
        ]

    def path(self, template, **steps):
        known = {**self._steps, "topic": "dead" if "/dlq" in template else "out", **steps}
        return re.sub(r"\{(\w+)\}", lambda match: known.get(match[1], "1"), template)

    def send(self, method, path, token, body=None, exporter=None, **headers):
        if token is not None:
            headers["Authorization"] = f"Bearer {TOKENS.get(token, token)}"
        status, reply = (exporter or self.guarded).request(method, path, body, headers)
        assert status < 500 or status == 503, (method, path[:200], body and body[:80], reply)
        assert not any(secret.encode() in reply for secret in (*TOKENS.values(), self.guarded.token))
        if status >= 400:
            assert PRIVATE.encode() not in reply
            assert list(json.loads(reply)) == ["error"]
        return status, reply

    def stored(self):
        async def read():
            async with self._backend.settings.connect() as broker:
                return await broker.watermarks(["in", "out", "dead", "geowatch.salted", "geowatch.replayed"])

        return asyncio.run(read())


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    for name, token in TOKENS.items():
        (folder / name).write_text(token)

    async def fill(backend):
        source = [("rule", b"STR_AOI_001"), ("source_topic", b"in"), ("source_partition", b"0")]
        async with backend.settings.connect() as broker:
            await broker.write("unlisted", [ProducerRecord(PRIVATE.encode(), PRIVATE.encode())])
            [written] = await broker.write(
                "dead", [ProducerRecord(PRIVATE.encode(), PRIVATE.encode(), source)]
            )
            return str(broker.spell_position(written.position))

    with RedisServer(tmp_path_factory.mktemp("redis")) as backend, exporters(folder) as start:
        for topic, partitions in {"in": 4, "out": 4, "dead": 1, "unlisted": 1}.items():
            backend.create_topic(topic, partitions)
        offset = asyncio.run(fill(backend))
        guarded = start(backend.config + CONFIG + NAMED).ready()
        yield ApiHarness(guarded, start(backend.config + CONFIG, token=False).ready(), backend, offset)


@pytest.fixture
def api(served):
    """Whatever a test sends, nothing changes and nothing secret is logged."""
    before = served.stored()
    yield served
    assert served.stored() == before
    log = served.guarded.log + served.open.log
    assert not [
        text for text in (*TOKENS.values(), served.guarded.token, PRIVATE, "Traceback") if text in log
    ]


def test_the_document_lists_the_contract_and_its_references_resolve(api):
    listed = {(method, re.sub(r"\{\w+\}", "{}", path[7:])) for method, path, *_ in api.routes}
    assert listed >= {
        ("GET", "/state"),
        *(("GET", f"/topics/{{}}/{leaf}") for leaf in ("cells", "plan", "salted", "map")),
        ("POST", "/topics/{}/plan"),
        ("PUT", "/topics/{}/salted/{}"),
        ("DELETE", "/topics/{}/salted/{}"),
        ("GET", "/dlq/{}/records"),
        ("POST", "/dlq/{}/replays"),
        ("GET", "/dlq/{}/replays/{}"),
    }
    references = re.findall(r'"\$ref": "([^"]+)"', json.dumps(api.document))
    assert {f"#/components/schemas/{name}" for name in api.document["components"]["schemas"]} >= {*references}


@pytest.mark.parametrize("token", [None, "", "wrong", "read-secret-", "read-secret-11", "é" * 3000])
def test_no_token_or_a_wrong_one_gets_401_everywhere(api, token):
    for method, path, *_ in [*api.routes, ("GET", "/api/v2/unknown")]:
        assert api.send(method, api.path(path), token, b"{}")[0] == 401, path


def test_a_read_only_token_changes_nothing_and_sees_no_payload(api):
    for method, path, scope, _ in api.routes:
        status, reply = api.send(method, api.path(path), "reader", None if method == "GET" else b"{}")
        assert PRIVATE.encode() not in reply, path
        if scope != "read" or (method != "GET" and not path.endswith("/preview")):
            assert status == 403, (method, path)
        elif method == "GET":
            assert status not in (401, 403), path


def test_only_the_payloads_scope_shows_or_searches_keys_and_values(api):
    detail = api.path("/api/v1/dlq/{topic}/records/{partition}/{offset}")
    assert PRIVATE.encode() in api.send("GET", detail, "viewer")[1]
    assert PRIVATE.encode() not in api.send("GET", detail, "writer")[1]
    for field in ("key", "text"):
        assert api.send("GET", f"/api/v1/dlq/dead/records?{field}=a", "reader")[0] == 403
        assert api.send("POST", "/api/v1/dlq/dead/replays", "writer", {field: "a", "dry_run": True})[0] == 403


def test_without_tokens_the_api_is_read_only_local_and_has_no_dead_letters(api):
    for method, path, scope, _ in api.routes:
        status, _ = api.send(method, api.path(path), None, b"{}", api.open)
        assert (status == 403) == (scope != "read" or "/dlq" in path), (method, path)
        for host in ("rebound.example", "127.0.0.1.example", "localhost.example:80"):
            assert api.send(method, api.path(path), None, b"{}", api.open, Host=host)[0] == 403
    for host in ("localhost:1", "[::1]:1"):
        assert api.send("GET", "/api/v1/state", None, None, api.open, Host=host)[0] == 200


def test_the_open_pages_need_no_token(api):
    for path in ("/", "/metrics", "/healthz", "/readyz"):
        until(lambda path=path: api.send("GET", path, None)[0] == 200)


def test_malformed_and_oversized_bodies_are_refused(api):
    for method, path, _, operation in api.routes:
        for body in BAD_BODIES if "requestBody" in operation else BAD_BODIES[1:]:
            status, _ = api.send(method, api.path(path), api.guarded.token, body)
            assert status == (413 if len(body) > 200_000 else 400), (method, path, body[:80])


def test_odd_paths_and_queries_break_nothing_and_reach_no_other_topic(api):
    token = api.guarded.token
    for method, path, _, operation in api.routes:
        body = b"{}" if "requestBody" in operation else None
        for parameter in operation["parameters"]:
            name = parameter["name"]
            if parameter["in"] == "path":
                for step in BAD_STEPS:
                    status, _ = api.send(method, api.path(path, **{name: step}), token, body)
                    assert status >= 400, (method, path, name, step[:20])
            else:
                needed = "lat=1&lon=1&" if path.endswith("locate") else ""
                query = re.sub(f"{name}=1&", "", needed)
                for value in BAD_VALUES:
                    api.send(method, f"{api.path(path)}?{query}{name}={value}", token, body)
        assert api.send(method, api.path(path) + "?limt=1", token, body)[0] == 400
    assert api.send("GET", "/api/v1/dlq/dead/records?limit=1000000", token)[0] == 400
    assert api.send("PATCH", "/api/v1/state", token)[0] == 405


@pytest.mark.parametrize(
    "tail",
    [
        b"Content-Length: 50\r\n\r\n{}",
        b"Content-Length: -1\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"Content-Encoding: gzip\r\nContent-Length: 3\r\n\r\nabc",
        b"X: " + b"x" * 20_000 + b"\r\n\r\n",
    ],
    ids=["cut short", "negative length", "bad chunk", "not gzip", "long header"],
)
def test_broken_http_starts_nothing(api, tail):
    head = (
        f"POST /api/v1/dlq/dead/replays HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {api.guarded.token}\r\n"
    )
    with socket.create_connection(("127.0.0.1", api.guarded.port), timeout=60) as connection:
        connection.sendall(head.encode() + tail)
        connection.shutdown(socket.SHUT_WR)
        try:
            reply = connection.recv(4096)
        except ConnectionResetError:
            reply = b""
    assert reply == b"" or reply.split()[1].startswith(b"4")
    assert api.guarded.get("/dlq/dead/replays") == {"jobs": []}


def test_many_callers_at_once_get_an_answer_or_429(api):
    with ThreadPoolExecutor(16) as pool:
        statuses = pool.map(lambda _: api.send("GET", "/api/v1/dlq/dead/records", "reader")[0], range(64))
    assert 200 in (seen := set(statuses))
    assert seen <= {200, 429}
