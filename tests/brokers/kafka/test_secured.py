"""Logins and rights on a real Kafka with an authorizer."""

import contextlib
import datetime
import logging
import shlex
import time
import traceback

import pytest
import trustme
from confluent_kafka import Producer

from geowatch.brokers import (
    BrokerDown,
    ConsumerOptions,
    Denied,
    LoginFailed,
    Partition,
    ProducerRecord,
    RequiredAccess,
)
from geowatch.brokers.kafka.rdkafka.client import NativeClient, QuotaDelays, wait_until_closed
from geowatch.config.kafka import KafkaSettings
from tests.support.oauth import token_server
from tests.support.secured import LOGIN_SECONDS, PASSWORD, SecuredKafka, pkcs8, unsigned_token
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

WRONG = "wrong-battery-77e1"


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with SecuredKafka(tmp_path_factory.mktemp("secured")) as cluster:
        yield cluster


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def with_certificate(authority, directory, password=None, **subject):
    issued = authority.issue_cert("client.example", **subject)
    return {
        "listener": "MUTUAL",
        "cert_file": saved(directory / "client.pem", issued.cert_chain_pems[0].bytes()),
        "key_file": saved(directory / "client.key", pkcs8(issued, password)),
        "key_password_file": password and saved(directory / "key-password", password),
    }


def with_token(directory, token):
    file = saved(directory / "token", token)
    return {"sasl_mechanism": "OAUTHBEARER", "username": None, "password_file": None, "token_file": file}


async def copy_records(consumer, to):
    """Copy what waits, and return its values."""
    values = [
        record.value for batch in await eventually(lambda: consumer.poll(0.2)) for record in batch.records
    ]
    await consumer.produce_and_commit({to: [ProducerRecord(b"k", value) for value in values]})
    return values


async def refusal(call):
    with pytest.raises(Denied) as caught:
        await call
    return str(caught.value)


async def allowed(call):
    """A grant reaches the broker a moment after it is acknowledged."""

    async def attempt():
        try:
            return [await call()]
        except Denied:
            return None

    return (await eventually(attempt))[0]


@pytest.mark.parametrize(
    "way", ["TLS", "intermediate CA", "mutual TLS", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]
)
async def test_each_login_works_end_to_end_and_logs_no_secret(secured, name, tmp_path, caplog, way):
    caplog.set_level(logging.DEBUG)
    token = unsigned_token("app")
    keys = {
        "TLS": {"listener": "TLS"},
        "intermediate CA": {"listener": "CHAINED", "ca_file": secured.intermediate_file},
        "mutual TLS": with_certificate(secured.authority, tmp_path, PASSWORD, common_name=name),
        "OAUTHBEARER": with_token(tmp_path, token),
    }.get(way, {"sasl_mechanism": way})
    source, target = f"{name}-in", f"{name}-out"
    secured.create_topic(source, 1)
    secured.create_topic(target, 1)
    needs = [
        RequiredAccess("", "topic", topic, access)
        for topic in (source, target)
        for access in ("read", "write")
    ]
    async with secured.connect(**keys) as broker:
        await grant_what_is_missing(secured, broker, [*needs, RequiredAccess("", "group", name, "read")])
        await broker.write(source, [ProducerRecord(b"k", b"a private place")])
        consumer = broker.group_consumer(source, name, "worker")
        try:
            assert await copy_records(consumer, target) == [b"a private place"]
        finally:
            await consumer.close()
        assert (await broker.read(Partition(target, 0), 0)).records[0].value == b"a private place"
        assert (await broker.commits(name, [source]))[Partition(source, 0)].offset == 1
    logging.getLogger("aiokafka.conn").debug("the application's own connection")
    assert "the application's own connection" in caplog.text
    assert not [secret for secret in (PASSWORD, token, "a private place") if secret in caplog.text]


async def grant_what_is_missing(secured, broker, needs):
    async def fixes():
        return [finding.fix for finding in await broker.diagnose(needs) if finding.level != "ok"]

    async def none_left():
        return not await fixes()

    for fix in await fixes():
        secured.run_grant(fix)
    await eventually(none_left)


@pytest.mark.parametrize(
    ("mistake", "kind", "advice"),
    [
        ("wrong SCRAM password", LoginFailed, "refused the SCRAM-SHA-512 login of app: check username"),
        ("wrong PLAIN password", LoginFailed, "refused the PLAIN login of app: check username"),
        ("expired token", LoginFailed, "refused the token in"),
        ("untrusted broker", LoginFailed, "not trusted .*: set ca_file"),
        ("other host name", LoginFailed, "certificate for another name"),
        ("mechanism not offered", LoginFailed, "does not offer SCRAM-SHA-256"),
        ("SASL not offered", LoginFailed, "accepts no SASL login"),
        ("untrusted client", BrokerDown, "cert_file"),
        ("no client certificate", BrokerDown, "cert_file"),
        ("no TLS", BrokerDown, "check security_protocol"),
        ("no SASL", BrokerDown, "check security_protocol"),
        ("needless TLS", BrokerDown, "check security_protocol"),
    ],
)
async def test_a_failed_login_gives_one_clear_line_without_secrets(
    secured, tmp_path, caplog, mistake, kind, advice
):
    stranger, expired = trustme.CA(), unsigned_token("app", -3600)
    wrong = saved(tmp_path / "wrong", WRONG)
    keys = {
        "wrong SCRAM password": {"password_file": wrong},
        "wrong PLAIN password": {"password_file": wrong, "sasl_mechanism": "PLAIN"},
        "expired token": with_token(tmp_path, expired),
        "untrusted broker": {"ca_file": saved(tmp_path / "other-ca.pem", stranger.cert_pem.bytes())},
        "other host name": {"listener": "MISNAMED"},
        "mechanism not offered": {"listener": "BRIEF", "sasl_mechanism": "SCRAM-SHA-256"},
        "SASL not offered": {"bootstrap": secured.address("TLS")},
        "untrusted client": with_certificate(stranger, tmp_path),
        "no client certificate": {"listener": "MUTUAL"},
        "no TLS": {"listener": "BRIEF", "bootstrap": secured.address("LOGIN")},
        "no SASL": {"listener": "TLS", "bootstrap": secured.address("LOGIN")},
        "needless TLS": {"listener": "TLS", "bootstrap": secured.address()},
    }[mistake]
    async with secured.connect(**keys) as broker:
        with pytest.raises(kind, match=advice) as caught:
            await broker.topics()
        finding = (await broker.diagnose([]))[-1]
    assert "\n" not in str(caught.value)
    assert (finding.level, bool(finding.fix)) == ("failure", True)
    assert not caplog.records
    error = caught.value
    report = traceback.TracebackException(
        type(error), error, error.__traceback__.tb_next, capture_locals=True
    )
    shown = "".join(report.format()) + repr(broker.settings) + repr(finding)
    assert not [secret for secret in (PASSWORD, WRONG, expired) if secret in shown]


async def test_a_token_from_a_token_server_logs_in(secured, name):
    secured.create_topic(name, 1)
    with token_server([(200, {"access_token": unsigned_token("app"), "expires_in": 3600})], []) as url:
        keys = {
            "sasl_mechanism": "OAUTHBEARER",
            "token_url": url,
            "token_extensions": {"logicalCluster": "a"},
        }
        async with secured.connect(**keys) as broker:
            assert await broker.write(name, [ProducerRecord(b"k", b"v")]) == [(0, 0)]


@pytest.mark.parametrize("mistake", ["untrusted broker", "other host name", "wrong password"])
async def test_librdkafka_refuses_a_bad_login_too(secured, tmp_path, mistake):
    keys, advice = {
        "untrusted broker": ({"listener": "TLS", "ca_file": secured.intermediate_file}, "verify failed"),
        "other host name": ({"listener": "MISNAMED"}, "verify failed"),
        "wrong password": ({"password_file": saved(tmp_path / "wrong", WRONG)}, "check username"),
    }[mistake]
    client = NativeClient(KafkaSettings(**secured.keys(**keys)), QuotaDelays("quota"))
    try:
        await client.open(Producer, {})
        await eventually(lambda: client.native.poll(0) is None or client.login_error)
    finally:
        await wait_until_closed(client.close(len))
    assert advice in str(client.login_error)
    assert WRONG not in str(client.login_error)


async def test_diagnosis_warns_of_an_unencrypted_password_and_an_expiring_certificate(secured, tmp_path):
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=3)
    for keys, warning in [
        ({"listener": "BRIEF"}, "The secret crosses the network unencrypted."),
        (
            with_certificate(secured.authority, tmp_path, not_after=soon),
            f"The client certificate expires on {soon:%F}.",
        ),
    ]:
        async with secured.connect(**keys) as broker:
            assert [finding.message for finding in await broker.diagnose([]) if finding.level != "ok"] == [
                warning
            ]


async def test_a_corrected_password_file_is_used_without_a_restart(secured, tmp_path):
    file = saved(tmp_path / "password", WRONG)
    async with secured.connect(password_file=file) as broker:
        with pytest.raises(LoginFailed):
            await broker.topics([])
        saved(file, f"\ufeff{PASSWORD}\r\n")
        assert await broker.topics([]) == {}


async def test_logins_that_the_broker_expires_are_renewed(secured, name):
    source, target = f"{name}-in", f"{name}-out"
    secured.create_topic(source, 1)
    secured.create_topic(target, 1)
    sent = []
    async with secured.connect("BRIEF") as broker:
        consumer = broker.group_consumer(source, name, "worker")

        async def copied():
            """On a busy machine a login can expire before it is renewed, which may repeat a batch."""
            with contextlib.suppress(BrokerDown):
                return sent[-1] in await copy_records(consumer, target)

        try:
            end = None
            while end is None or time.monotonic() < end:
                sent.append(b"%d" % len(sent))
                await broker.write(source, [ProducerRecord(b"k", sent[-1])])
                await eventually(copied)
                assert (await broker.watermarks([source]))[Partition(source, 0)].end == len(sent)
                end = end or time.monotonic() + 2.5 * LOGIN_SECONDS
        finally:
            await consumer.close()
        copies = [record.value async for record in broker.scan(Partition(target, 0), 0, 10**9)]
    assert list(dict.fromkeys(copies)) == sent


async def test_each_missing_right_names_the_command_that_grants_it(secured, name, caplog):
    secured.create_topic(name, 1)
    group, first = f"{name} it's $(odd)", Partition(name, 0)
    async with secured.connect(username="nobody") as broker:
        assert await broker.topics([name]) == await broker.topics([name]) == {}
        assert caplog.text.count(f"--operation Describe --topic {name}") == 1
        assert await broker.limits([name]) == {}
        for call, right in [
            (lambda: broker.commits(group, [name]), ["Describe", "--group", group]),
            (lambda: broker.read(first, 0), ["Read", "--topic", name]),
            (lambda: broker.write(name, [ProducerRecord(b"k", b"v")]), ["Write", "--topic", name]),
        ]:
            command = (await refusal(call())).partition("Grant it: ")[2]
            assert shlex.split(command)[-6:] == ["--allow-principal", "User:nobody", "--operation", *right]
            secured.run_grant(command)
            await allowed(call)
        message = await refusal(broker.create_topic(f"{name}-new", 1, compacted=True))
        assert message.endswith(f"--create --topic {name}-new --partitions 1 --config cleanup.policy=compact")


async def test_kafkas_own_tool_takes_the_printed_line_for_a_certificate(secured, name, tmp_path):
    secured.create_topic(name, 1)
    subject = {
        "common_name": "Zoe's exporter",
        "organization_name": "Acme, Inc. #1",
        "organization_unit_name": "a+b",
    }
    async with secured.connect(**with_certificate(secured.authority, tmp_path, **subject)) as broker:
        tool, *words = shlex.split(
            (await refusal(broker.read(Partition(name, 0), 0))).partition("Grant it: ")[2]
        )
        assert [tool, *words[:3]] == ["kafka-acls", "--bootstrap-server", broker.address, "--command-config"]
        secured.tool("org.apache.kafka.tools.AclCommand", "--bootstrap-server", secured.address(), *words[4:])
        await allowed(lambda: broker.read(Partition(name, 0), 0))


async def test_a_consumer_without_access_to_its_group_says_so(secured, name):
    secured.create_topic(name, 1)
    secured.grant("User:nobody", "Read", "topic", name)
    async with secured.connect(username="nobody") as broker:
        await allowed(lambda: broker.read(Partition(name, 0), 0))
        consumer = broker.group_consumer(name, name, "worker")
        try:
            assert (await refusal(eventually(lambda: consumer.poll(0.2)))).endswith(f"Read --group {name}")
        finally:
            await consumer.close()


async def test_transactions_need_one_more_right_and_the_diagnosis_names_it(secured, name):
    source, target = f"{name}-in", f"{name}-out"
    secured.create_topic(source, 1)
    secured.create_topic(target, 1)
    needs = [
        RequiredAccess("", "topic", source, "write"),
        RequiredAccess("", "topic", source, "read"),
        RequiredAccess("", "topic", target, "write"),
        RequiredAccess("", "group", name, "read"),
    ]
    transactions = RequiredAccess("exactly_once", "transactional_id", name, "write")
    async with secured.connect(username="least") as broker:
        await grant_what_is_missing(secured, broker, needs)
        await broker.write(source, [ProducerRecord(b"k", b"v")])
        consumer = broker.group_consumer(source, name, "worker")
        consumer.options = ConsumerOptions(exactly_once=True)
        try:
            [finding] = [
                finding for finding in await broker.diagnose([transactions]) if finding.level != "ok"
            ]
            assert (finding.level, finding.fix[-len(name) - 20 :]) == (
                "failure",
                f"--transactional-id {name}.",
            )
            assert (await refusal(eventually(lambda: consumer.poll(0.2)))).endswith(finding.fix)
            await grant_what_is_missing(secured, broker, [transactions])
            assert await copy_records(consumer, target) == [b"v"]
        finally:
            await consumer.close()
        commits = await eventually(lambda: broker.commits(name, [source]))  # The marker comes a moment later.
        assert commits[Partition(source, 0)].offset == 1
