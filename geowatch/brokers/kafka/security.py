"""TLS and SASL options for aiokafka, with the secrets read from their files."""

import logging
import re
import ssl
from pathlib import Path
from typing import Any

from aiokafka.abc import AbstractTokenProvider

from geowatch.brokers.errors import LoginFailed
from geowatch.brokers.kafka.settings import KafkaSettings
from geowatch.errors import BadInput
from geowatch.settings import read_secret
from geowatch.textfile import read_text

MAX_PEM_BYTES = 4 << 20

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----", re.ASCII)

# At debug level aiokafka prints whole requests, logins and records included.
logging.getLogger("aiokafka.conn").addFilter(lambda record: record.levelno > logging.DEBUG)


class _Password(str):
    """Stays hidden from tracebacks that print local variables."""

    def __repr__(self) -> str:
        return "'***'"


class _TokenFile(AbstractTokenProvider):  # type: ignore[misc]
    """Reads the file at each login, so that whatever renews the token needs to tell nobody."""

    def __init__(self, path: Path) -> None:
        self._path = path

    async def token(self) -> str:
        return _secret(self._path)


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    """Keyword arguments for any aiokafka client. Raises LoginFailed if a file cannot be used."""
    options: dict[str, Any] = {
        "bootstrap_servers": settings.bootstrap,
        "client_id": settings.client_id,
        "security_protocol": settings.security_protocol,
    }
    if settings.uses_tls:
        options["ssl_context"] = _tls_context(settings)
    if settings.uses_sasl:
        options["sasl_mechanism"] = settings.sasl_mechanism
    if settings.password_file is not None:
        options["sasl_plain_username"] = settings.username
        options["sasl_plain_password"] = _secret(settings.password_file)
    if settings.token_file is not None:
        _secret(settings.token_file)
        options["sasl_oauth_token_provider"] = _TokenFile(settings.token_file)
    return options


def _secret(path: Path) -> str:
    try:
        return _Password(read_secret(path))
    except BadInput as error:
        raise LoginFailed(str(error)) from None


def _pem(path: Path) -> str:
    try:
        return read_text(path, MAX_PEM_BYTES)
    except BadInput as error:
        if not isinstance(error.__context__, UnicodeDecodeError):
            raise LoginFailed(str(error)) from None
    raise LoginFailed(f"{path} is not PEM text: export a JKS, PKCS #12 or DER file to PEM first.")


def _tls_context(settings: KafkaSettings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if settings.ca_file is None:
        context.load_default_certs()
    else:
        try:
            context.load_verify_locations(cadata="\n".join(_CERTIFICATE.findall(_pem(settings.ca_file))))
        except (ssl.SSLError, ValueError):
            raise LoginFailed(
                f"{settings.ca_file} holds no PEM certificate: point ca_file at the CA's."
            ) from None
    if settings.cert_file is not None:
        _present_certificate(context, settings.cert_file, settings.key_file, settings.key_password_file)
    return context


def _present_certificate(
    context: ssl.SSLContext, cert: Path, key: Path | None, password: Path | None
) -> None:
    for path in (cert, key or cert):
        _pem(path)

    def unlock() -> str:
        # Without this callback OpenSSL would ask on the terminal.
        if password is None:
            raise LoginFailed(f"The key in {key or cert} is encrypted: set key_password_file.")
        return _secret(password)

    try:
        context.load_cert_chain(cert, key, unlock)
    except (OSError, ValueError):
        raise LoginFailed(
            f"Cannot use the certificate {cert} with the key in {key or cert}: "
            "check that both are PEM, that they belong together, and any key_password_file."
        ) from None
