"""Framing, and a registry that is down, asks for a login, or does not know a schema."""

import base64
import json
import socket
import ssl
import sys
import types
from uuid import UUID

import pytest
import trustme
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from pydantic import ValidationError

from geowatch.config.loader import Sources
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput, Unavailable
from geowatch.validation.checker import Checker
from geowatch.validation.codecs import registry as client
from geowatch.validation.codecs.decoder import SCHEMA_HEADER, Decoder
from geowatch.validation.codecs.registry import Registry
from geowatch.validation.outcomes import VALIDATED_BY
from tests.support.machine import free_port
from tests.support.oauth import token_server
from tests.support.registry import StubRegistry
from tests.support.schemas import Proto, avro, record, zigzag
from tests.validation.codecs.samples import FLAT, judge
from tests.validation.samples import event, polygon, town

POSITION = record("Position", lon="double", lat="double")
PAYLOAD = avro(POSITION, {"lon": 1, "lat": 2})
JSON = b'{"lon": 1, "lat": 2}'
PROTO = Proto('syntax = "proto3"; message Other {} message Position { double lon = 1; double lat = 2; }')
ADDED = [("area_id", b"west"), ("validated_by", VALIDATED_BY.encode())]


@pytest.fixture
def clock(monkeypatch):
    """Stop the client's clock. A test moves it by adding to `now`."""
    clock = types.SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(client, "time", clock)
    return clock


def checker_for(registry, rules=None, **keys):
    return Checker(RuleSettings(**FLAT, **rules or {}), town(), registry=registry.settings(**keys))


def framed(schema_id):
    return b"\0" + schema_id.to_bytes(4) + PAYLOAD


def test_formats_versions_and_framings_can_share_a_batch(registry):
    newer = record("Position", height="int", lat="double", lon="double")
    proto = PROTO["Position"](lon=1, lat=2).SerializeToString()
    second_type = zigzag(1) + zigzag(1)
    named = [
        (registry.add(POSITION, schema_id=UUID(int=1)), PAYLOAD),
        (registry.add(PROTO.serialized, "PROTOBUF", schema_id=UUID(int=2)) + second_type, proto),
        (registry.add({}, "JSON", schema_id=UUID(int=3)), JSON),
        (registry.add(POSITION), PAYLOAD),
        (registry.add(newer), avro(newer, {"height": 9, "lon": 1, "lat": 2})),
        (registry.add(PROTO.serialized, "PROTOBUF") + second_type, proto),
        (registry.add({}, "JSON"), JSON),
    ]
    records = [(payload, [(SCHEMA_HEADER, framing)]) for framing, payload in named]
    records += [(framing + payload, []) for framing, payload in named[3:]]
    values, headers = zip(*records * 3, (JSON, [("trace", b"1")]), strict=True)
    outcomes = checker_for(registry).check(values, headers)
    assert {(outcome.failure, outcome.position) for outcome in outcomes} == {(None, (1, 2))}
    assert outcomes.values[:-1] == list(values[:-1])
    assert outcomes.headers == [*([*own, *ADDED] for own in headers[:-1]), headers[-1]]
    assert json.loads(outcomes.values[-1])["area_id"] == "west"
    assert len(registry.requests) == len(named)


def test_framed_and_plain_polygons_can_share_a_batch(registry):
    plot = event(geometry=polygon([(1, 2), (2, 2), (2, 2.5), (1, 2)]))
    prefix = registry.add({}, "JSON")
    values = [prefix + event(), plot, prefix + plot, prefix + b"{", prefix + plot]
    outcomes = Checker(RuleSettings(), town(), registry=registry.settings()).check(values)
    assert outcomes.area_ids == ["west", "west", "west", None, "west"]
    assert (outcomes.values[2::2], outcomes.headers[1:3]) == (values[2::2], [[], ADDED])
    assert json.loads(outcomes.values[1])["area_id"] == "west"


def test_confluents_serializers_can_put_the_guid_in_a_header(registry):
    mock = SchemaRegistryClient.new_client({"url": "mock://"})
    in_header = {"schema.id.serializer": header_schema_id_serializer}
    for serialize, position in (
        (AvroSerializer(mock, json.dumps(POSITION), conf=in_header), {"lon": 1, "lat": 2}),
        (ProtobufSerializer(PROTO["Position"], mock, in_header), PROTO["Position"](lon=1, lat=2)),
    ):
        topic, headers = type(serialize).__name__, []
        value = serialize(position, SerializationContext(topic, MessageField.VALUE, headers))
        registered = mock.get_latest_version(f"{topic}-value")
        registry.add(
            registered.schema.schema_str, registered.schema.schema_type, schema_id=UUID(registered.guid)
        )
        assert judge(registry, value, headers, **FLAT).position == (1, 2)


def test_an_events_own_headers_are_never_replaced(registry):
    own = [("area_id", b"mine"), ("validated_by", b"me")]
    outcomes = checker_for(registry).check([registry.add(POSITION) + PAYLOAD], [own])
    assert outcomes.headers == [[*own, ("validated_area_id", b"west")]]


def test_plain_json_needs_no_registry_and_gains_no_headers(registry):
    outcomes = checker_for(registry).check([JSON, None, b"\0"])
    assert (outcomes.failures[0], outcomes.headers, registry.requests) == (None, None, [])


def test_a_changed_event_keeps_its_framing(registry):
    decoder, prefix = checker_for(registry).decoder, registry.add({}, "JSON")
    assert decoder.encode({"note": "é\ud800"}, prefix + JSON) == prefix + '{"note":"é\\ud800"}'.encode()
    headers = [(SCHEMA_HEADER, registry.add(POSITION, schema_id=UUID(int=1)))]
    assert decoder.encode({"lon": 1, "lat": 2}, avro(POSITION, {"lon": 2, "lat": 1}), headers) == PAYLOAD


@pytest.mark.parametrize(
    ("value", "header", "wanted", "cause"),
    [
        (framed(9), None, "auto", "the registry has no schema with the id 9"),
        (framed(2**32 - 1), None, "auto", "the registry has no schema with the id 4294967295"),
        (PAYLOAD, b"\1" + bytes(16), "auto", f"the registry has no schema with the id {UUID(int=0)}"),
        (PAYLOAD, b"7", "auto", "the header __value_schema_id holds no schema id"),
        (JSON, None, "avro", "not Avro: the record has no schema id"),
        (framed(1), None, "protobuf", "not Protobuf: schema id 1 is for Avro"),
        (framed(1), None, "json", "not JSON: schema id 1 is for Avro"),
    ],
)
def test_a_record_without_a_usable_schema_id_is_rejected(registry, value, header, wanted, cause):
    registry.add(POSITION)
    headers = header and [(SCHEMA_HEADER, header)]
    assert judge(registry, value, headers, format=wanted, **FLAT).failure == ("STR_PARSE_001", cause)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ((500, {"error_code": 50001}), "answered 500"),
        ((429, {}), "answered 429"),
        ((401, {}), r"refused the login \(401\)"),
        ((403, {"error_code": 40403}), r"refused the login \(403\)"),
        ((404, "a proxy's page"), "does not look like a registry. Check url"),
        ((302, {}), "Redirects are not followed"),
        ((200, "a login page"), "not a schema"),
    ],
)
@pytest.mark.parametrize("schema_id", [1, UUID(int=1)], ids=["id", "GUID"])
def test_a_failing_registry_gives_no_outcome_until_it_is_back(registry, clock, failure, cause, schema_id):
    headers = [[(SCHEMA_HEADER, registry.add(POSITION, schema_id=schema_id))]]
    checker, registry.failure = checker_for(registry), failure
    for _ in range(20):
        with pytest.raises(Unavailable, match=f"{registry.url} .*{cause}"):
            checker.check([PAYLOAD], headers)
    assert len(registry.requests) <= 2
    registry.failure = None
    clock.now += client.RETRY_SECONDS
    assert checker.check([PAYLOAD], headers).failures == [None]


def test_a_known_schema_needs_no_registry(registry):
    value = registry.add(POSITION) + PAYLOAD
    checker_for(registry).check([value])
    registry.failure = 500, {}
    with pytest.raises(Unavailable):
        checker_for(registry).check([framed(2)])
    assert checker_for(registry).check([value]).failures == [None]


def test_a_closed_or_silent_port_is_named():
    with pytest.raises(Unavailable, match="cannot be reached: Connection refused"):
        Registry(RegistrySettings(url=f"http://127.0.0.1:{free_port()}")).probe()
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Unavailable, match="in time"):
        Registry(RegistrySettings(url=f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05)).probe()


def test_a_missing_reference_is_not_the_fault_of_the_event(registry):
    prefix = registry.add(record("Trip", at="Position"), references={"Position": POSITION})
    del registry.routes["/subjects/Position/versions/1"]
    with pytest.raises(Unavailable, match="version 1 of the subject Position"):
        checker_for(registry).check([prefix + PAYLOAD])


def test_unknown_ids_are_looked_up_at_a_limited_rate_and_all_get_an_outcome(registry, clock):
    checker, values = checker_for(registry), [framed(1000 + number) for number in range(250)] * 2
    for second in range(3):
        with pytest.raises(Unavailable, match="Many records name schemas that the registry does not have"):
            checker.check(values)
        assert len(registry.requests) <= client.UNKNOWN_BURST + second * (client.UNKNOWN_PER_SECOND + 1)
        clock.now += 1
    assert {failure.rule for failure in checker.check(values).failures} == {"STR_PARSE_001"}
    assert len(registry.requests) <= 252


def test_a_schema_that_is_registered_late_is_found(registry, clock):
    checker = checker_for(registry)
    assert all(checker.check([framed(1)] * 100).failures)
    assert len(registry.requests) == 1
    registry.add(POSITION)
    clock.now += client.RECHECK_SECONDS
    assert checker.check([framed(1)]).failures == [None]


def test_a_renewed_password_or_token_is_used_and_never_shown(registry, tmp_path):
    secret = tmp_path / "secret"
    basic = "Basic " + base64.b64encode(b"reader:new-s3cret").decode()
    for keys, registry.authorization in (
        ({"username": "reader", "password_file": secret}, basic),
        ({"token_file": secret}, "Bearer new-s3cret"),
    ):
        connected = Registry(registry.settings(**keys, headers={"target-sr-cluster": "lsrc-1"}))
        secret.write_text("old-s3cret\n")
        with pytest.raises(Unavailable, match="refused the login") as refusal:
            connected.probe()
        assert "s3cret" not in str(refusal.value)
        secret.write_text("new-s3cret\n")
        connected.probe()
        assert registry.requests[-1][1]["target-sr-cluster"] == "lsrc-1"
        secret.unlink()
        with pytest.raises(Unavailable, match=r"Cannot read .*secret"):
            connected.probe()


def test_an_oauth_token_is_reused_until_the_registry_refuses_it(registry, tmp_path):
    (tmp_path / "secret").write_text("s3cret")
    answers = [(200, {}), *((200, {"access_token": token, "expires_in": 3600}) for token in ("t1", "t2"))]
    with token_server(answers, requests := []) as url:
        keys = {"username": "reader", "password_file": tmp_path / "secret", "token_scope": "schemas"}
        connected, registry.authorization = Registry(registry.settings(token_url=url, **keys)), "Bearer t1"
        with pytest.raises(Unavailable, match="gave no access_token"):
            connected.probe()
        connected.probe()
        registry.authorization = "Bearer t2"
        with pytest.raises(Unavailable, match="refused the login"):
            connected.probe()
        connected.probe()
    assert [form for _, form in requests] == [b"grant_type=client_credentials&scope=schemas"] * 3


def test_mutual_tls_with_an_intermediate_ca(tmp_path):
    root = trustme.CA()
    issuing, tls = root.create_child_ca(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    issuing.issue_cert("127.0.0.1").configure_cert(tls)
    root.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    ca, certificate = tmp_path / "ca.pem", tmp_path / "client.pem"
    issuing.cert_pem.write_to_path(ca)
    root.issue_cert("reader").private_key_and_cert_chain_pem.write_to_path(certificate)
    with StubRegistry(tls) as registry:
        for keys, cause in (
            ({"cert_file": certificate}, "not trusted.*Check ca_file"),
            ({"ca_file": ca}, "cannot be reached"),
            ({"ca_file": tmp_path / "none.pem"}, "Cannot read PEM certificates"),
            ({"ca_file": ca, "cert_file": ca}, "Cannot use the certificate"),
        ):
            with pytest.raises(Unavailable, match=cause):
                Registry(registry.settings(**keys)).probe()
        assert not registry.requests
        checker = checker_for(registry, ca_file=ca, cert_file=certificate)
        assert checker.check([registry.add(POSITION) + PAYLOAD]).failures == [None]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"url": "https://me:s3cret@registry"}, "without a login"),
        ({"url": "file:///schemas"}, "https://host:port"),
        ({"ca_file": "ca.pem"}, "starts with https"),
        ({"username": "me"}, "username needs password_file"),
        ({"username": "me", "password_file": "a", "token_file": "b"}, "one login"),
        ({"username": "me", "password_file": "a", "token_url": "http://login/token"}, "must be https"),
        ({"headers": {"a": "b\r\nc: d"}}, "headers"),
    ],
)
def test_settings_that_would_be_ignored_or_unsafe_are_refused(keys, cause):
    with pytest.raises(ValidationError, match=cause) as refusal:
        RegistrySettings(**{"url": "http://registry"} | keys)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('format = "avro"', r"needs \[registry\], or a schema_file"),
        ('format = "protobuf"\nschema_file = "trip.avsc"', "does not match format"),
        ('message = "Trip"', "message needs a schema_file"),
    ],
)
def test_a_config_whose_format_cannot_be_read_is_refused(tmp_path, keys, cause):
    topics = 'input_topic = "a"\noutput_topic = "b"\ndlq_topic = "c"'
    (tmp_path / "exporter.toml").write_text(f"[validator]\n{topics}\n{keys}")
    with pytest.raises(BadInput, match=cause):
        Sources(tmp_path / "exporter.toml", bootstrap="127.0.0.1:1").load({})


@pytest.mark.parametrize(
    ("extra", "library", "file"),
    [("avro", "fastavro", "trip.avsc"), ("protobuf", "google.protobuf", "trip.desc")],
)
def test_a_missing_extra_gives_its_install_command(registry, tmp_path, monkeypatch, extra, library, file):
    monkeypatch.delitem(sys.modules, f"geowatch.validation.codecs.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    command = rf"pip install 'geowatch-streams\[{extra}\]'"
    with pytest.raises(Unavailable, match=command):
        checker_for(registry).check([registry.add("", extra.upper()) + PAYLOAD])
    (tmp_path / file).touch()
    with pytest.raises(BadInput, match=command):
        Decoder(RuleSettings(schema_file=tmp_path / file))


def test_a_wrong_id_does_not_hide_a_schema_that_is_registered_late(registry, clock):
    checker, batch = checker_for(registry), [framed(999), framed(1)]
    assert all(checker.check(batch).failures)
    registry.add(POSITION)
    for _ in range(2):
        clock.now += client.RECHECK_SECONDS
        wrong, late = checker.check(batch).failures
    assert wrong and not late
