"""Who the broker takes this client for, so that a printed ACL command can be run as it stands."""

import base64
import json
import re
import ssl
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from geowatch.config.kafka import KafkaSettings
from geowatch.config.section import read_secret
from geowatch.errors import BadInput
from geowatch.textfile import read_text

MAX_PEM_BYTES = 4 << 20
PEM_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----", re.ASCII)
UNKNOWN = "User:NAME"

_VERSION_TAG, _UTC_TIME_TAG, _BMP_STRING_TAG = 0xA0, 0x17, 0x1E
_ATTRIBUTES = {
    "550403": "CN",
    "550406": "C",
    "550407": "L",
    "550408": "ST",
    "550409": "STREET",
    "55040a": "O",
    "55040b": "OU",
    "0992268993f22c640101": "UID",
    "0992268993f22c640119": "DC",
}
_EMAIL = "2a864886f70d010901"


class Certificate(NamedTuple):
    subject: str | None
    """As Java spells it (RFC 2253); None if it has parts that are not known here."""
    expires: datetime


def principal(settings: KafkaSettings) -> str:
    """Under Kafka's default mapping, unless the settings name it."""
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
    """The first in a PEM file. Python's ssl module only describes a peer's certificate, not one's own."""
    try:
        der = ssl.PEM_cert_to_DER_cert(PEM_CERTIFICATE.findall(read_text(path, MAX_PEM_BYTES))[0])
        signed = _elements(_elements(der)[0][1])[0][1]
        _, _, _, validity, subject, *_ = (body for tag, body in _elements(signed) if tag != _VERSION_TAG)
        tag, until = _elements(validity)[1]
        expires = datetime.strptime(
            until.decode(), "%y%m%d%H%M%SZ" if tag == _UTC_TIME_TAG else "%Y%m%d%H%M%SZ"
        )
        return Certificate(_distinguished_name(subject), expires.replace(tzinfo=UTC))
    except (BadInput, ValueError, IndexError):
        return None


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    """The tag and the content of each DER element in a row."""
    elements, at = [], 0
    while at < len(der):
        tag, size, at = der[at], der[at + 1], at + 2
        if size & 0x80:
            size, at = int.from_bytes(der[at : at + (size & 0x7F)]), at + (size & 0x7F)
        elements.append((tag, der[at : at + size]))
        at += size
    return elements


def _distinguished_name(name: bytes) -> str | None:
    parts = []
    for _, group in reversed(_elements(name)):
        attributes = []
        for _, attribute in _elements(group):
            (_, oid), (tag, value) = _elements(attribute)
            if oid.hex() == _EMAIL:
                attributes.append(f"1.2.840.113549.1.9.1=#{attribute[2 + len(oid) :].hex()}")
            elif oid.hex() in _ATTRIBUTES:
                text = value.decode("utf-16-be" if tag == _BMP_STRING_TAG else "utf-8", "replace")
                attributes.append(
                    _ATTRIBUTES[oid.hex()] + "=" + re.sub(r'[,=+<>#;"\\]|^ | $', r"\\\g<0>", text)
                )
            else:
                return None
        parts.append("+".join(attributes))
    return ",".join(parts)
