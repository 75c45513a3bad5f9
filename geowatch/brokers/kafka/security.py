"""TLS and SASL options for aiokafka, with the secrets read from their files."""

import logging
import ssl
from pathlib import Path
from typing import Any

from geowatch.brokers.errors import LoginFailed
from geowatch.brokers.kafka.identity import MAX_PEM_BYTES, PEM_CERTIFICATE
from geowatch.brokers.kafka.secrets import secret_in
from geowatch.brokers.kafka.settings import KafkaSettings
from geowatch.brokers.kafka.tokens import Tokens
from geowatch.errors import BadInput
from geowatch.textfile import read_text

# At debug level aiokafka prints whole requests, logins and records included. Its other notes come
# with every connection, and callers report what goes wrong.
logging.getLogger("aiokafka.conn").addFilter(lambda record: record.levelno > logging.WARNING)


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    """Keyword arguments for any aiokafka client. Raises LoginFailed if a file cannot be used."""
    options: dict[str, Any] = {
        "bootstrap_servers": settings.bootstrap,
        "client_id": settings.client_id,
        "security_protocol": settings.security_protocol,
    }
    if settings.uses_tls:
        options["ssl_context"] = _trusting(settings.ca_file)
    if settings.cert_file is not None:
        key = settings.key_file or settings.cert_file
        _present_certificate(options["ssl_context"], settings.cert_file, key, settings.key_password_file)
    if settings.uses_sasl:
        options["sasl_mechanism"] = settings.sasl_mechanism
    if settings.sasl_mechanism == "OAUTHBEARER":
        trust = _trusting(settings.ca_file, and_system=True) if settings.token_url else None
        options["sasl_oauth_token_provider"] = Tokens(settings, trust)
    elif settings.password_file is not None:
        options["sasl_plain_username"] = settings.username
        options["sasl_plain_password"] = secret_in(settings.password_file)
    return options


def _pem(path: Path) -> str:
    try:
        return read_text(path, MAX_PEM_BYTES)
    except BadInput as error:
        binary = isinstance(error.__context__, UnicodeDecodeError)
        problem = (
            f"{path} is not PEM text: export a JKS, PKCS #12 or DER file to PEM." if binary else str(error)
        )
    raise LoginFailed(problem)


def _trusting(ca_file: Path | None, *, and_system: bool = False) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_file is None or and_system:
        context.load_default_certs()
    if ca_file is not None:
        try:
            context.load_verify_locations(cadata="\n".join(PEM_CERTIFICATE.findall(_pem(ca_file))))
        except (ssl.SSLError, ValueError):
            raise LoginFailed(f"{ca_file} holds no PEM certificate: point ca_file at the CA's.") from None
    return context


def _present_certificate(context: ssl.SSLContext, cert: Path, key: Path, password: Path | None) -> None:
    if not PEM_CERTIFICATE.search(_pem(cert)):
        raise LoginFailed(f"{cert} holds no PEM certificate: point cert_file at this client's.")
    if "PRIVATE KEY-----" not in _pem(key):
        raise LoginFailed(f"{key} holds no PEM private key: point key_file at this client's.")

    def unlock() -> str:
        # Without this callback OpenSSL would ask on the terminal.
        if password is None:
            raise LoginFailed(f"The key in {key} is encrypted: set key_password_file.")
        return secret_in(password)

    try:
        context.load_cert_chain(cert, key, unlock)
    except (OSError, ValueError) as error:
        if getattr(error, "reason", None) == "KEY_VALUES_MISMATCH":
            raise LoginFailed(f"The key in {key} is not that of the certificate in {cert}.") from None
        cause = f"check the password in {password}, and" if password else "check"
        raise LoginFailed(
            f"Cannot use {cert} with the key in {key}: {cause} that both are plain PEM."
        ) from None
