"""One real Kafka with an authorizer, and a listener for each way of logging in."""

import base64
import itertools
import json
import shlex
import time

import trustme
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)
from cryptography.hazmat.primitives import serialization

from geowatch.brokers import BrokerSettings
from tests.support.kafka import KafkaCluster

PASSWORD = "correct-horse-0f3a9c"
LOGIN_SECONDS = 2
USERS = ("app", "watcher", "nobody", "least")
"""`app` may do anything; the others, only what a test grants them."""

_MODULES = "org.apache.kafka.common.security"
_LOGINS = {
    "plain": f'{_MODULES}.plain.PlainLoginModule required user_app="{PASSWORD}";',
    "scram-sha-256": f"{_MODULES}.scram.ScramLoginModule required;",
    "scram-sha-512": f"{_MODULES}.scram.ScramLoginModule required;",
    "oauthbearer": f"{_MODULES}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=k;",
}
_LISTENERS = {
    "TLS": "SSL",
    "MUTUAL": "SSL",
    "MISNAMED": "SSL",
    "CHAINED": "SSL",
    "LOGIN": "SASL_SSL",
    "BRIEF": "SASL_PLAINTEXT",
}


def unsigned_token(subject, seconds=3600):
    """A JWT of the kind that Kafka's test validator takes."""
    now = int(time.time())
    parts = ({"alg": "none"}, {"sub": subject, "iat": now - 7200, "exp": now + seconds})
    return "".join(
        base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts
    )


class SecuredKafka(KafkaCluster):
    """A cluster whose administrator uses the plain listener. On BRIEF, a login lasts `LOGIN_SECONDS`."""

    def __init__(self, directory):
        self.authority = trustme.CA()
        self.ca_file = directory / "ca.pem"
        self.authority.cert_pem.write_to_path(self.ca_file)
        self.password_file = directory / "password"
        self.password_file.write_text(f"{PASSWORD}\n")
        for file, host in (("broker.pem", "127.0.0.1"), ("misnamed.pem", "elsewhere.example")):
            issued = self.authority.issue_cert(host)
            (directory / file).write_bytes(pkcs8(issued) + issued.cert_chain_pems[0].bytes())
        issuer = self.authority.create_child_ca()
        self.intermediate_file = directory / "intermediate.pem"
        issuer.cert_pem.write_to_path(self.intermediate_file)
        issued = issuer.issue_cert("127.0.0.1")
        chain = b"".join(pem.bytes() for pem in issued.cert_chain_pems)
        (directory / "chained.pem").write_bytes(pkcs8(issued) + chain)
        properties = {
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:app",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": directory / "broker.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca_file,
            "listener.name.misnamed.ssl.keystore.type": "PEM",
            "listener.name.misnamed.ssl.keystore.location": directory / "misnamed.pem",
            "listener.name.chained.ssl.keystore.type": "PEM",
            "listener.name.chained.ssl.keystore.location": directory / "chained.pem",
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.login.sasl.enabled.mechanisms": ",".join(_LOGINS).upper(),
            **{f"listener.name.login.{name}.sasl.jaas.config": line for name, line in _LOGINS.items()},
            "listener.name.brief.sasl.enabled.mechanisms": "PLAIN",
            "listener.name.brief.plain.sasl.jaas.config": _LOGINS["plain"],
            "listener.name.brief.plain.connections.max.reauth.ms": LOGIN_SECONDS * 1000,
            "num.network.threads": 1,
        }
        super().__init__(directory, properties=properties, listeners=_LISTENERS, format_args=self._users())

    def _users(self):
        logins = [("SCRAM-SHA-256", "app"), *(("SCRAM-SHA-512", user) for user in USERS)]
        return [f"--add-scram={mechanism}=[name={user},password={PASSWORD}]" for mechanism, user in logins]

    def keys(self, listener="LOGIN", **more):
        """A `[kafka]` section for a listener; on LOGIN, SCRAM as `app`. None removes a key."""
        keys = {"bootstrap": self.address(listener), "security_protocol": _LISTENERS[listener], "timeout": 60}
        if listener != "BRIEF":
            keys["ca_file"] = self.ca_file
        if listener in ("LOGIN", "BRIEF"):
            mechanism = "PLAIN" if listener == "BRIEF" else "SCRAM-SHA-512"
            keys |= {"sasl_mechanism": mechanism, "username": "app", "password_file": self.password_file}
        return {key: value for key, value in (keys | more).items() if value is not None}

    def connect(self, listener="LOGIN", **more):
        return BrokerSettings(kafka=self.keys(listener, **more)).connect()

    def toml(self, listener="LOGIN", **more):
        pairs = self.keys(listener, **more).items()
        return "[kafka]\n" + "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in pairs)

    def grant(self, principal, operation, kind, name, pattern="literal"):
        """Add an ACL, named as in kafka-acls. The broker applies it a moment later."""
        binding = AclBinding(
            ResourceType[kind.upper().replace("-", "_")],
            name,
            ResourcePatternType[pattern.upper()],
            principal,
            "*",
            AclOperation[operation.replace("Configs", "_Configs").upper()],
            AclPermissionType.ALLOW,
        )
        admin = self.admin()
        admin.create_acls([binding], request_timeout=90)[binding].result()

    def run_grant(self, command):
        """Apply a printed kafka-acls line, without the cost of starting Java."""
        words = shlex.split(command)
        after = dict(itertools.pairwise(words))
        kind, pattern = words[-2].removeprefix("--"), after.get("--resource-pattern-type", "literal")
        self.grant(after["--allow-principal"], after["--operation"], kind, words[-1], pattern)


def pkcs8(issued, password=None):
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    lock = (
        serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
    )
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)
