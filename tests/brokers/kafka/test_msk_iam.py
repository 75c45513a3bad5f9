"""Amazon MSK's IAM login, with made-up keys, against a real Kafka that verifies the signature."""

import time
from pathlib import Path

import botocore.session
import pytest

from geowatch.brokers import BrokerError, BrokerSettings, LoginFailed, ProducerRecord, RequiredAccess
from tests.support import jvm
from tests.support.kafka import KafkaCluster
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

KEY_ID, LOGIN_SECONDS = "MADEUPKEY", 3


@pytest.fixture(autouse=True)
def no_credential_chain(monkeypatch):
    monkeypatch.setattr(
        botocore.session.Session, "__init__", lambda *_, **__: pytest.fail("AWS was asked for keys")
    )


@pytest.fixture(scope="module")
def msk(tmp_path_factory):
    directory = tmp_path_factory.mktemp("msk")
    module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
    login = {
        "sasl.jaas.config": f'{module} required unsecuredLoginStringClaim_sub=k keys="{directory}";',
        "sasl.server.callback.handler.class": "IamVerifier",
        "connections.max.reauth.ms": LOGIN_SECONDS * 1000,
    }
    properties = {f"listener.name.iam.oauthbearer.{key}": value for key, value in login.items()}
    properties["listener.name.iam.sasl.enabled.mechanisms"] = "OAUTHBEARER"
    classes = jvm.compiled(Path(__file__).with_name("IamVerifier.java")).partition(":")[0]
    flags = {
        "properties": properties,
        "listeners": {"IAM": "SASL_PLAINTEXT"},
        "classpath": f"{classes}:{jvm.classpath()}",
    }
    with KafkaCluster(directory, **flags) as cluster:
        yield cluster


def connect(msk, tmp_path, secret="first secret", **more):
    (msk.directory / KEY_ID).write_text("first secret")
    (tmp_path / "secret").write_text(secret)
    login = {
        "sasl_mechanism": "AWS_MSK_IAM",
        "aws_region": "eu-west-1",
        "username": KEY_ID,
        "password_file": tmp_path / "secret",
    }
    address = {"bootstrap": msk.address("IAM"), "security_protocol": "SASL_PLAINTEXT", "timeout": 30}
    return BrokerSettings(kafka=address | login | more).connect()


async def test_every_client_logs_in_and_renews_its_login_with_a_new_key(msk, name, tmp_path):
    msk.create_topic(name, 1)
    async with connect(msk, tmp_path) as broker:
        consumer = broker.group_consumer(name, name, "worker")

        async def round_trip(value):
            try:
                await broker.write(name, [ProducerRecord(b"k", value)])
                polled = [record.value for batch in await consumer.poll(1) for record in batch.records]
                await consumer.produce_and_commit({})
                return value in polled and await broker.watermarks([name])
            except BrokerError:
                return False

        try:
            await eventually(lambda: round_trip(b"first"))
            for file in (msk.directory / KEY_ID, tmp_path / "secret"):
                file.write_text("second secret")
            expired = time.monotonic() + 2 * LOGIN_SECONDS
            await eventually(lambda: time.monotonic() > expired)
            await eventually(lambda: round_trip(b"second"), timeout=200)
        finally:
            await consumer.close()


@pytest.mark.parametrize("mistake", [{"secret": "wrong secret"}, {"aws_region": "us-east-1"}])
async def test_a_wrong_key_or_region_is_refused(msk, tmp_path, mistake):
    async with connect(msk, tmp_path, **mistake) as broker:
        with pytest.raises(LoginFailed, match=r"IAM login.*aws_region") as caught:
            await broker.topics()
    assert "secret" not in str(caught.value)


async def test_the_check_prints_the_iam_actions(msk, name, tmp_path):
    msk.create_topic(name, 1)
    async with connect(msk, tmp_path) as broker:
        findings = await broker.diagnose([RequiredAccess("sampling", "topic", name, "read")])
    assert [found.message for found in findings if found.subject == "IAM policy"] == [
        "kafka-cluster:Connect on arn:aws:kafka:eu-west-1:ACCOUNT:cluster/CLUSTER/*",
        "kafka-cluster:DescribeTopic and kafka-cluster:ReadData on "
        f"arn:aws:kafka:eu-west-1:ACCOUNT:topic/CLUSTER/*/{name}",
    ]
