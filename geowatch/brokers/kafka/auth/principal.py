"""Finds this client's Kafka principal, so that a printed ACL command can be run without changes."""

import base64
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from geowatch.config.kafka import KafkaSettings
from geowatch.config.section import read_secret
from geowatch.errors import BadInput
from geowatch.textfile import read_text

MAX_PEM_BYTES = 4 << 20
PEM_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----", re.ASCII)
UNKNOWN = "User:NAME"

_JAVA_KEYWORDS = {"CN", "C", "L", "ST", "STREET", "O", "OU", "UID", "DC"}
_JAVA_ESCAPES = re.compile(r'[,=+<>#;"\\]|^ +| +$')
_EMAIL_OID, _EMAIL_OID_DER = "1.2.840.113549.1.9.1", bytes.fromhex("06092a864886f70d010901")


class Certificate(NamedTuple):
    subject: str | None
    """The subject as Java spells it (RFC 2253). None if it has an attribute that is not supported."""
    expires: datetime


def principal(settings: KafkaSettings) -> str:
    """Return the principal in the settings, or else the one that Kafka's default mapping gives."""
    if settings.principal is not None:
        return settings.principal
    if settings.token_file is not None:
        name = _token_subject(settings.token_file)
    elif settings.uses_sasl:
        name = None if settings.token_url else settings.username
    elif settings.cert_file is not None:
        certificate = read_certificate(settings.cert_file)
        name = certificate.subject if certificate else None
    else:
        name = "ANONYMOUS"
    return f"User:{name}" if name else UNKNOWN


def _token_subject(path: Path) -> str | None:
    try:
        subject = json.loads(base64.urlsafe_b64decode(read_secret(path).split(".")[1] + "=="))["sub"]
    except (BadInput, ValueError, LookupError, TypeError, RecursionError):
        return None
    return subject if isinstance(subject, str) else None


def read_certificate(path: Path) -> Certificate | None:
    """Read the first certificate of a PEM file. Return None if there is no valid one."""
    from cryptography import x509  # It is slow to load, and only client certificates need it.

    try:
        pem = PEM_CERTIFICATE.findall(read_text(path, MAX_PEM_BYTES))[0]
        certificate = x509.load_pem_x509_certificate(pem.encode())
        parts = certificate.subject.rdns
    except (BadInput, ValueError, IndexError, TypeError, x509.InvalidVersion):
        return None

    def spell(attribute: "x509.NameAttribute[Any]") -> str:
        # rfc4514_string() differs from Java, which also escapes = and #, and writes an email as DER in hex.
        if attribute.oid.dotted_string == _EMAIL_OID:
            return f"{_EMAIL_OID}=#{x509.Name([attribute]).public_bytes().partition(_EMAIL_OID_DER)[2].hex()}"
        if attribute.rfc4514_attribute_name not in _JAVA_KEYWORDS:
            raise LookupError
        value = _JAVA_ESCAPES.sub(lambda match: "\\" + "\\".join(match[0]), attribute.value)
        return f"{attribute.rfc4514_attribute_name}={value}"

    try:
        subject = ",".join("+".join(map(spell, part)) for part in reversed(parts))
    except LookupError:
        subject = None
    return Certificate(subject, certificate.not_valid_after_utc)
