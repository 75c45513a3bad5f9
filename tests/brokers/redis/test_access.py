"""URLs, logins, TLS, rights, outages, and what `--check` says of them."""

import asyncio
import re
import traceback

import pytest
import trustme
from pydantic import ValidationError

from geowatch.brokers import (
    BrokerDown,
    Denied,
    LoginFailed,
    Partition,
    ProducerRecord,
    RequiredAccess,
    Unsupported,
)
from geowatch.config.redis import RedisSettings
from tests.support.machine import ROOT, free_port
from tests.support.redis import RedisServer
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SECRET = "s3cr3t" + "-word"


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """Also listens with TLS, for clients that show a certificate, and on a socket."""
    directory, authority, port = tmp_path_factory.mktemp("tls"), trustme.CA(), free_port()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    trustme.CA().cert_pem.write_to_path(directory / "other.pem")
    both = directory / "both.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    options = ["--tls-port", port, "--tls-cert-file", both, "--tls-key-file", both, "--unixsocket", "s"]
    with RedisServer(directory, *options, "--tls-ca-cert-file", directory / "ca.pem") as server:
        server.tls_url = f"rediss://127.0.0.1:{port}"
        server.create_topic("spatial.raw", 2)
        yield server


@pytest.fixture
def login(secured, connect, name, tmp_path):
    """A broker for a new user with these ACL rules."""

    def logged_in(*rules):
        secured.client().execute_command("ACL", "SETUSER", name, "reset", "on", f">{SECRET}", *rules)
        (tmp_path / "password").write_text(f"{SECRET}\n")
        return connect(url=secured.url, username=name, password_file=tmp_path / "password")

    return logged_in


def documented_rules(user):
    text = (ROOT / "docs" / "redis.md").read_text().replace("\\\n", " ")
    return re.search(rf"ACL SETUSER {user} on >\S+ (.*)", text)[1].split()


@pytest.mark.parametrize(
    "url",
    [
        f"redis://user:{SECRET}/x@127.0.0.1",
        f"redis://user:12#{SECRET}@127.0.0.1",
        f"redis://127.0.0.1?password={SECRET}",
        f"redis://[{SECRET}",
        f"http://:{SECRET}@127.0.0.1",
        f":{SECRET}@127.0.0.1:6379",
        "",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValidationError, match="write redis://") as caught:
        RedisSettings(url=url)
    assert SECRET not in str(caught.value)


def test_certificates_without_tls_are_an_error():
    with pytest.raises(ValidationError, match="rediss://"):
        RedisSettings(url="redis://127.0.0.1", ca_file="ca.pem")


@pytest.mark.parametrize("user", ["", "nobody"])
async def test_a_refused_login_shows_no_secret(secured, connect, user):
    broker = connect(url=secured.url.replace("//", f"//{user}:{SECRET}@"))
    with pytest.raises(LoginFailed) as caught:
        await broker.topics(["spatial.raw"])
    (finding,) = await broker.diagnose([])
    assert (finding.level, broker.address) == ("failure", secured.url)
    assert SECRET not in repr([finding, vars(broker), traceback.format_exception(caught.value)])


async def test_a_rotated_password_needs_no_restart(login, secured, name, tmp_path):
    broker = login("~*", "+@all")
    assert await broker.topics(["spatial.raw"])
    secured.client().execute_command("ACL", "SETUSER", name, "resetpass", ">new")
    secured.client().client_kill_filter(user=name)
    with pytest.raises(BrokerDown):
        await broker.topics(["spatial.raw"])
    (tmp_path / "password").write_bytes("new\r\n".encode("utf-16"))
    assert await broker.topics(["spatial.raw"])


async def test_tls_checks_the_server_and_shows_a_certificate(secured, connect):
    files = {"ca_file": secured.directory / "ca.pem", "cert_file": secured.directory / "both.pem"}
    assert await connect(url=secured.tls_url, **files).topics(["spatial.raw"])
    for url, wrong in [
        (secured.tls_url, {"ca_file": secured.directory / "other.pem"}),
        (secured.tls_url, {"ca_file": secured.directory / "absent.pem"}),
        (secured.tls_url, {"cert_file": secured.directory / "ca.pem"}),
        (secured.tls_url.replace("127.0.0.1", "localhost"), {}),
    ]:
        with pytest.raises(LoginFailed):
            await connect(url=url, **files | wrong).topics(["spatial.raw"])
    with pytest.raises(BrokerDown, match="TLS"):
        await connect(url=secured.tls_url.replace("rediss", "redis")).topics(["spatial.raw"])


async def test_a_socket_and_a_database_number(secured, connect, monkeypatch):
    # A socket's path has a short limit, which a temporary directory can exceed.
    monkeypatch.chdir(secured.directory)
    assert await connect(url="unix:s").topics(["spatial.raw"])
    assert await connect(url="unix:s?db=3").topics(["spatial.raw"]) == {}


async def test_the_documented_rights_suffice_for_watching(login, secured, connect):
    admin, broker = connect(url=secured.url), login(*documented_rules("geowatch-monitor"))
    await admin.create_topic("spatial.watched", 1)
    earlier = await broker.watermarks(["spatial.watched"])
    await admin.write("spatial.watched", [ProducerRecord(b"%d" % number, b"v") for number in range(100)])
    client, partition = secured.client(), Partition("spatial.watched", 0)
    client.xgroup_create("spatial.watched:0", "readers", "0")
    client.xtrim("spatial.watched:0", maxlen=90, approximate=False)
    client.xreadgroup("readers", "one", {"spatial.watched:0": ">"}, 10, noack=True)
    client.acl_log_reset()

    assert "spatial.watched" in await broker.topics()
    assert await broker.groups(["spatial.watched"]) == ["readers"]
    assert (await broker.commits("readers", ["spatial.watched"]))[partition].offset == 20
    assert await broker.members("readers") is not None
    later = await broker.watermarks(["spatial.watched"])
    assert (await broker.sample(partition, earlier[partition], later[partition], 0.5, 1)).records[
        0
    ].key == b"55"
    await broker.read(partition, later[partition].end_position, wait=0.01)
    assert [entry["object"] for entry in client.acl_log() if entry["reason"] == "command"] in (
        [],
        ["client|setinfo"],
    )
    with pytest.raises(Denied, match=r"ACL SETUSER \w+ \+xadd"):
        await broker.write("spatial.watched", [ProducerRecord(b"k", b"v")])


async def test_the_documented_rights_suffice_for_everything(login, name):
    broker = login(*documented_rules("geowatch"))
    source, compacted = f"spatial.{name}", f"geowatch.{name}"
    await broker.create_topic(source, 1)
    await broker.create_topic(compacted, 1, compacted=True)
    await broker.write(compacted, [ProducerRecord(b"k", b"v"), ProducerRecord(b"k", None)])
    await broker.write(source, [ProducerRecord(b"k", b"v")])
    consumer = broker.group_consumer(source, "group", "member")
    assert await consumer.poll(0) == await consumer.poll(0) != []
    await consumer.produce_and_commit({"spatial.raw": [ProducerRecord(b"k", b"v")]})
    await consumer.close()
    assert (await broker.members("group")).members == 0
    needs = [
        RequiredAccess("all", "topic", source, access) for access in ("describe", "read", "write", "create")
    ]
    findings = await broker.diagnose([*needs, RequiredAccess("all", "group", "group", "read")])
    assert {finding.level for finding in findings} == {"ok"}


async def test_without_the_right_to_acknowledge_nothing_is_written(login, name):
    broker = login("~*", "+@all", "-xack")
    for topic in (name, f"{name}.out"):
        await broker.create_topic(topic, 1)
    await broker.write(name, [ProducerRecord(b"k", b"v")])
    consumer = broker.group_consumer(name, "group", "member")
    await consumer.poll(0)
    with pytest.raises(Denied, match=r"\+xack"):
        await consumer.produce_and_commit({f"{name}.out": [ProducerRecord(b"k", b"v")]})
    assert (await broker.watermarks([f"{name}.out"]))[f"{name}.out", 0].end == 0


async def test_the_fixes_of_a_diagnosis_work_and_it_changes_nothing(login, secured):
    broker, client = login(), secured.client()
    needs = [RequiredAccess("f", "topic", "spatial.raw", access) for access in ("describe", "read", "write")]
    needs += [
        RequiredAccess("f", "group", "g", "read"),
        RequiredAccess("f", "topic", "spatial.new", "create"),
    ]
    changes = client.info("persistence")["rdb_changes_since_last_save"]
    for _ in range(8):
        failures = [finding for finding in await broker.diagnose(needs) if finding.level == "failure"]
        for command in {command for finding in failures for command in finding.fix.split("; ")}:
            client.execute_command(*command.split())
    assert failures == []
    assert client.info("persistence")["rdb_changes_since_last_save"] == changes
    await broker.write("spatial.raw", [ProducerRecord(b"k", b"v")])


async def test_warns_of_a_server_that_would_lose_data_and_recovers_after_its_outage(connect, tmp_path):
    with RedisServer(tmp_path, "--maxmemory-policy", "allkeys-lru", durable=False) as server:
        broker = connect(url=server.url)
        findings = await broker.diagnose([RequiredAccess("f", "topic", "absent", "read")])
        assert [(finding.level, finding.subject) for finding in findings[1:]] == [
            *(("warning", "durability"), ("warning", "eviction"), ("failure", "topic absent")),
        ]
        server.client().execute_command(*re.search("XADD [^,]*", findings[-1].fix)[0].split())
        assert await broker.topics(["absent"])

        server.freeze()
        with pytest.raises(BrokerDown, match="in time"):
            await connect(url=server.url, timeout=0.2).topics([])
        server.stop()
        with pytest.raises(BrokerDown):
            await broker.topics(["absent"])
        await asyncio.to_thread(server.start)
        assert await broker.topics(["absent"]) == {}


async def test_a_cluster_node_serves_topics_that_share_a_hash_tag(connect, tmp_path):
    with RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as server:
        client = server.client()
        client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        until(lambda: b"cluster_state:ok" in client.execute_command("CLUSTER", "INFO"))
        broker = connect(url=server.url)
        with pytest.raises(Unsupported, match="hash tag"):
            await broker.create_topic("raw", 2)
        for topic in ("{geo}.raw", "{geo}.out"):
            await broker.create_topic(topic, 2)
        await broker.write("{geo}.raw", [ProducerRecord(b"k", b"v")])
        consumer = broker.group_consumer("{geo}.raw", "group", "member")
        assert await consumer.poll(0)
        await consumer.produce_and_commit({"{geo}.out": [ProducerRecord(b"k", b"v")]})
        assert sum(log.end for log in (await broker.watermarks(["{geo}.out"])).values()) == 1
