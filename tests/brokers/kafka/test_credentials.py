"""The `[kafka]` section, and the files and the token server that it names."""

import base64
import datetime

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import ValidationError

from geowatch.brokers import LoginFailed
from geowatch.brokers.kafka.auth.login import client_options
from geowatch.brokers.kafka.auth.principal import principal, read_certificate
from geowatch.config.kafka import KafkaSettings
from tests.support.oauth import token_server
from tests.support.secured import pkcs8, unsigned_token

SECRET = "s3cret: with spaces"
SASL = {"security_protocol": "SASL_SSL"}
OAUTH = {**SASL, "sasl_mechanism": "OAUTHBEARER"}
AUTHORITY = trustme.CA()


def kafka(**keys):
    return KafkaSettings(**{"bootstrap": "broker.example", **keys})


def test_addresses_are_taken_in_their_usual_spellings():
    assert kafka(bootstrap=" a , b.example:9093,[::1]:1").addresses == [
        ("a", 9092),
        ("b.example", 9093),
        ("::1", 1),
    ]
    assert kafka(bootstrap=["a:1", "b:2"], security_protocol="ssl").bootstrap == "a:1,b:2"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bootstrap": ""}, "host:port"),
        ({"bootstrap": "a:99999"}, "host:port"),
        ({"bootstrap": "SASL_SSL://a:9092"}, "without a scheme"),
        ({"bootstrap": "me:hunter2@a:9092"}, "or a login"),
        ({"password": "hunter2"}, "password"),
        ({"ca_file": "ca.pem"}, "ca_file needs security_protocol"),
        ({"security_protocol": "SSL", "key_file": "k"}, "key_file needs cert_file"),
        ({"security_protocol": "SSL", "username": "me"}, "username needs security_protocol"),
        (SASL, "needs sasl_mechanism"),
        ({**SASL, "sasl_mechanism": "plain", "username": "me"}, "PLAIN needs password_file"),
        (OAUTH, "either token_file or token_url"),
        ({**OAUTH, "token_url": "http://login.example/token"}, "must be https"),
        ({**OAUTH, "token_url": "https://me:hunter2@login.example/token"}, "without a login"),
        ({**OAUTH, "token_url": "https://login.example/token"}, "needs username and password_file"),
    ],
)
def test_settings_that_cannot_work_are_refused_without_quoting_them(keys, message):
    with pytest.raises(ValidationError, match=message) as caught:
        kafka(**keys)
    assert "hunter2" not in str(caught.value)


@pytest.fixture
def files(tmp_path):
    mine, other = AUTHORITY.issue_cert("me.example"), AUTHORITY.issue_cert("other.example")
    contents = {
        "cert": mine.cert_chain_pems[0].bytes(),
        "key": pkcs8(mine),
        "both": b"Bag Attributes: \xc3\xa9\n" + pkcs8(mine) + mine.cert_chain_pems[0].bytes(),
        "locked": pkcs8(mine, SECRET),
        "other-key": pkcs8(other),
        "windows-ca": b"\xef\xbb\xbf# \xc3\xa9\r\n" + AUTHORITY.cert_pem.bytes().replace(b"\n", b"\r\n"),
        "keystore": b"\xfe\xed\xfe\xed\0\0\0\2",
        "password": SECRET.encode(),
        "empty": b"\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    return lambda **names: kafka(security_protocol="SSL", **{key: tmp_path / n for key, n in names.items()})


def test_pem_files_are_taken_as_people_save_them(files):
    context = client_options(files(ca_file="windows-ca", cert_file="both"))["ssl_context"]
    assert (len(context.get_ca_certs()), context.check_hostname) == (1, True)
    assert client_options(files(cert_file="cert", key_file="locked", key_password_file="password"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"ca_file": "absent"}, "Cannot read .*absent"),
        ({"ca_file": "key"}, "holds no PEM certificate"),
        ({"ca_file": "keystore"}, "export a JKS"),
        ({"cert_file": "key", "key_file": "cert"}, "holds no PEM certificate"),
        ({"cert_file": "cert"}, "holds no PEM private key"),
        ({"cert_file": "cert", "key_file": "other-key"}, "is not that of the certificate"),
        ({"cert_file": "cert", "key_file": "locked"}, "set key_password_file"),
        ({"cert_file": "cert", "key_file": "locked", "key_password_file": "cert"}, "check the password in"),
        ({"cert_file": "cert", "key_file": "locked", "key_password_file": "empty"}, "is empty"),
    ],
)
def test_an_unusable_file_is_named_with_its_fault(files, names, message):
    with pytest.raises(LoginFailed, match=message):
        client_options(files(**names))


def test_the_principal_is_what_kafka_will_call_the_client(tmp_path):
    expiry = datetime.datetime(2061, 2, 3, tzinfo=datetime.UTC)
    issued = AUTHORITY.issue_cert(
        "a", common_name="me", organization_name="A, B", organization_unit_name="ops", not_after=expiry
    )
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    (tmp_path / "token").write_text(unsigned_token("service-7"))
    assert read_certificate(tmp_path / "cert").expires == expiry
    assert (
        principal(kafka(security_protocol="SSL", cert_file=tmp_path / "cert")) == r"User:CN=me,OU=ops,O=A\, B"
    )
    assert principal(kafka(**OAUTH, token_file=tmp_path / "token")) == "User:service-7"
    assert principal(kafka(**OAUTH, token_file=tmp_path / "cert")) == "User:NAME"
    assert principal(kafka(principal="User:mapped")) == "User:mapped"


@pytest.mark.parametrize(
    ("subject", "in_java"),
    [
        (r"CN=a=b#c\;d,DC=example,C=DE", r"CN=a\=b\#c\;d,DC=example,C=DE"),
        (r"CN=\ \ Zoë\ \ ,STREET=x", r"CN=\ \ Zoë\ \ ,STREET=x"),
        ("CN=a+UID=7,O=x", "CN=a+UID=7,O=x"),
        ("1.2.840.113549.1.9.1=a@b.c,CN=a", "1.2.840.113549.1.9.1=#16056140622e63,CN=a"),
        ("2.5.4.5=12,CN=a", None),
    ],
)
def test_a_subject_is_spelled_as_in_java_or_not_at_all(tmp_path, subject, in_java):
    name, key, day = (
        x509.Name.from_rfc4514_string(subject),
        Ed25519PrivateKey.generate(),
        datetime.datetime(2030, 1, 1),
    )
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, day, day).sign(key, None)
    (tmp_path / "cert").write_bytes(certificate.public_bytes(Encoding.PEM))
    assert read_certificate(tmp_path / "cert").subject == in_java


@pytest.fixture
def granting(tmp_path):
    """Gives the provider, the answers that it will get, and the requests that it made."""
    answers, requests = [], []
    (tmp_path / "secret").write_text(SECRET)
    with token_server(answers, requests) as url:
        client = {"username": "me", "password_file": tmp_path / "secret", "token_scope": "kafka"}
        options = client_options(kafka(**OAUTH, **client, token_url=url, timeout=90))
        yield options["sasl_oauth_token_provider"], answers, requests


async def test_a_granted_token_is_reused_until_it_ages(granting):
    tokens, answers, requests = granting
    answers += [
        (200, {"access_token": "a.b.", "expires_in": 0}),
        (200, {"access_token": "c.d.", "expires_in": 3600}),
    ]
    assert [await tokens.token() for _ in range(3)] == ["a.b.", "c.d.", "c.d."]
    login = base64.b64encode(b"me:s3cret%3A+with+spaces").decode()
    assert requests == [(f"Basic {login}", b"grant_type=client_credentials&scope=kafka")] * 2


@pytest.mark.parametrize(
    ("answer", "message"),
    [((401, SECRET), "answered 401"), ((302, {}), "answered 302"), ((200, [SECRET]), "no access_token")],
)
async def test_a_refusal_by_the_token_server_is_one_line(granting, answer, message):
    tokens, answers, requests = granting
    answers.append(answer)
    with pytest.raises(LoginFailed, match=message) as caught:
        await tokens.token()
    assert (len(requests), caught.value.__context__) == (1, None)
    assert SECRET not in str(caught.value)
