"""Builds the TLS and SASL options for aiokafka and librdkafka, and reads the secrets from their files."""

import asyncio
import base64
import contextlib
import json
import logging
import re
import ssl
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextvars import ContextVar
from http.client import HTTPException
from pathlib import Path
from typing import Any

from aiokafka.abc import AbstractTokenProvider

from geowatch.brokers.errors import LoginFailed
from geowatch.brokers.kafka.auth.aws import iam_token
from geowatch.brokers.kafka.auth.principal import MAX_PEM_BYTES, PEM_CERTIFICATE
from geowatch.config.kafka import KafkaSettings
from geowatch.config.section import MAX_SECRET_BYTES, read_secret
from geowatch.errors import BadInput
from geowatch.textfile import read_text

TOKEN_REUSE_FRACTION = 0.5
"""New connections reuse a token for this fraction of its lifetime."""
LIBRDKAFKA_TOKEN_SECONDS = 20

_TRUSTED_FOR_SERVERS = bytes.fromhex("300c300a06082b06010505070301")
"""OpenSSL's trust settings with the one purpose serverAuth, in DER."""
_TOKEN = re.compile(r"[\w.~+/=-]+", re.ASCII)


class Secret(str):
    """A string that stays hidden in tracebacks that print local variables."""

    def __repr__(self) -> str:
        return "'***'"


def _read_secret(path: Path) -> Secret:
    try:
        return Secret(read_secret(path))
    except BadInput as error:
        problem = str(error)
    # Raise outside `except`, to drop the link to a decoding error, which holds the file's bytes.
    raise LoginFailed(problem)


_token_cache: dict[tuple[str | None, ...], tuple[float, Secret]] = {}


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Supplies the OAuth token. A token file is read at each login, so renewing it needs no restart."""

    def __init__(self, settings: KafkaSettings, tls: ssl.SSLContext | None) -> None:
        self._settings = settings
        self._tls = tls

    def extensions(self) -> dict[str, str]:
        return dict(self._settings.token_extensions)

    async def token(self) -> str:
        return await asyncio.to_thread(self.current_token)

    def for_librdkafka(self, _: object) -> tuple[str, float, str, dict[str, str]]:
        """Return the token with a short lifetime, so that librdkafka soon asks for a renewed one."""
        return self.current_token(), time.time() + LIBRDKAFKA_TOKEN_SECONDS, "", self.extensions()

    def current_token(self) -> str:
        settings = self._settings
        if settings.aws_region is not None:
            key_id, secret_file = settings.username, settings.password_file
            keys = (key_id, _read_secret(secret_file)) if key_id and secret_file else None
            return Secret(iam_token(settings.aws_region, keys))
        if settings.token_file is not None:
            token = _read_secret(settings.token_file)
            if not _TOKEN.fullmatch(token):
                raise LoginFailed(f"{settings.token_file} must hold the token alone, on one line.")
            return token
        client = (settings.token_url, settings.username, settings.token_scope, str(settings.password_file))
        if client not in _token_cache or _token_cache[client][0] <= time.monotonic():
            _token_cache[client] = self._fetch_token()
        return _token_cache[client][1]

    def _fetch_token(self) -> tuple[float, Secret]:
        started = time.monotonic()
        try:
            lifetime, token = self._request()
        except urllib.error.HTTPError as error:
            error.close()
            why = f"it answered {error.code}; check username, password_file and token_scope"
        except (OSError, HTTPException) as error:
            untrusted = isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
            why = (
                "its certificate is not trusted; add its CA to ca_file"
                if untrusted
                else "it cannot be reached"
            )
        except (ValueError, LookupError, TypeError, RecursionError):
            why = "its answer holds no access_token; check token_url"
        else:
            return started + TOKEN_REUSE_FRACTION * lifetime, token
        raise LoginFailed(f"No token from {self._settings.token_url}: {why}.")

    def _request(self) -> tuple[float, Secret]:
        settings = self._settings
        assert settings.token_url and settings.username and settings.password_file
        form = {"grant_type": "client_credentials"} | (
            {"scope": settings.token_scope} if settings.token_scope else {}
        )
        login = ":".join(
            map(urllib.parse.quote_plus, (settings.username, _read_secret(settings.password_file)))
        )
        headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
        request = urllib.request.Request(settings.token_url, urllib.parse.urlencode(form).encode(), headers)
        proxies = urllib.request.ProxyHandler({} if settings.token_url.startswith("http:") else None)
        opener = urllib.request.build_opener(
            proxies, _NoRedirects, urllib.request.HTTPSHandler(context=self._tls)
        )
        with opener.open(request, timeout=settings.timeout) as response:
            answer = json.loads(response.read(MAX_SECRET_BYTES))
        if not _TOKEN.fullmatch(answer["access_token"]):
            raise ValueError
        return float(answer.get("expires_in", 0)), Secret(answer["access_token"])


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, so that the client secret goes only to the configured address."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


_is_own_connection = ContextVar("is_own_connection", default=False)
logging.getLogger("aiokafka.conn").addFilter(
    lambda record: record.levelno > logging.WARNING or not _is_own_connection.get()
)


@contextlib.contextmanager
def own_connection() -> Iterator[None]:
    """Silence aiokafka for the connections that are opened or used here, and not for the application's own.

    At debug level it prints whole requests, with logins and records. Our callers report failures themselves.
    """
    token = _is_own_connection.set(True)
    try:
        yield
    finally:
        _is_own_connection.reset(token)


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    """Return keyword arguments for any aiokafka client. Raise LoginFailed if a file cannot be used."""
    options: dict[str, Any] = {
        "bootstrap_servers": settings.bootstrap,
        "client_id": settings.client_id,
        "security_protocol": settings.security_protocol,
    }
    if settings.uses_tls:
        options["ssl_context"] = _tls_context(settings.ca_file)
    if settings.cert_file is not None:
        key = settings.key_file or settings.cert_file
        _load_client_certificate(options["ssl_context"], settings.cert_file, key, settings.key_password_file)
    if settings.uses_sasl:
        options["sasl_mechanism"] = settings.wire_mechanism
    if settings.wire_mechanism == "OAUTHBEARER":
        tls = _tls_context(settings.ca_file, and_system=True) if settings.token_url else None
        options["sasl_oauth_token_provider"] = TokenProvider(settings, tls)
    elif settings.password_file is not None:
        options["sasl_plain_username"] = settings.username
        options["sasl_plain_password"] = _read_secret(settings.password_file)
    return options


@contextlib.contextmanager
def librdkafka_login(settings: KafkaSettings) -> Iterator[dict[str, Any]]:
    """Yield the same login as librdkafka's properties. Create the client inside the block. This may block."""
    options = client_options(settings)  # It checks every file, and names what is wrong with it.
    system = ssl.get_default_verify_paths()
    login = {
        "security.protocol": settings.security_protocol,
        "ssl.ca.location": (system.cafile or system.capath) if settings.uses_tls else None,
        "ssl.certificate.location": settings.cert_file and str(settings.cert_file),
        "ssl.key.location": settings.cert_file and str(settings.key_file or settings.cert_file),
        "ssl.key.password": settings.key_password_file and _read_secret(settings.key_password_file),
        "sasl.mechanism": settings.wire_mechanism,
        "sasl.username": options.get("sasl_plain_username"),
        "sasl.password": options.get("sasl_plain_password"),
    }
    if tokens := options.get("sasl_oauth_token_provider"):
        tokens.current_token()  # librdkafka would hide why there is no token.
        login["oauth_cb"] = tokens.for_librdkafka
    with contextlib.ExitStack() as stack:
        if settings.ca_file is not None:
            file = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".pem"))
            file.write("".join(map(_trust_anchor, PEM_CERTIFICATE.findall(_read_pem(settings.ca_file)))))
            file.flush()
            login["ssl.ca.location"] = file.name
        yield {key: value for key, value in login.items() if value is not None}


def _trust_anchor(certificate: str) -> str:
    """Mark a CA as trusted in itself. librdkafka has no option to accept a chain that ends below a root."""
    marked = ssl.PEM_cert_to_DER_cert(certificate) + _TRUSTED_FOR_SERVERS
    return ssl.DER_cert_to_PEM_cert(marked).replace(" CERTIFICATE-----", " TRUSTED CERTIFICATE-----")


def _read_pem(path: Path) -> str:
    try:
        return read_text(path, MAX_PEM_BYTES)
    except BadInput as error:
        binary = isinstance(error.__context__, UnicodeDecodeError)
        problem = (
            f"{path} is not PEM text: export a JKS, PKCS #12 or DER file to PEM." if binary else str(error)
        )
    raise LoginFailed(problem)


def _tls_context(ca_file: Path | None, *, and_system: bool = False) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= (
        ssl.VERIFY_X509_PARTIAL_CHAIN
    )  # As in Java, an intermediate CA may be trusted alone.
    if ca_file is None or and_system:
        context.load_default_certs()
    if ca_file is not None:
        try:
            context.load_verify_locations(cadata="\n".join(PEM_CERTIFICATE.findall(_read_pem(ca_file))))
        except (ssl.SSLError, ValueError):
            raise LoginFailed(f"{ca_file} holds no PEM certificate: point ca_file at the CA's.") from None
    return context


def _load_client_certificate(context: ssl.SSLContext, cert: Path, key: Path, password: Path | None) -> None:
    if not PEM_CERTIFICATE.search(_read_pem(cert)):
        raise LoginFailed(f"{cert} holds no PEM certificate: point cert_file at this client's.")
    if "PRIVATE KEY-----" not in _read_pem(key):
        raise LoginFailed(f"{key} holds no PEM private key: point key_file at this client's.")

    def unlock() -> str:
        # Without this callback OpenSSL would ask on the terminal.
        if password is None:
            raise LoginFailed(f"The key in {key} is encrypted: set key_password_file.")
        return _read_secret(password)

    try:
        context.load_cert_chain(cert, key, unlock)
    except (OSError, ValueError) as error:
        if getattr(error, "reason", None) == "KEY_VALUES_MISMATCH":
            raise LoginFailed(f"The key in {key} is not that of the certificate in {cert}.") from None
        cause = f"check the password in {password}, and" if password else "check"
        raise LoginFailed(
            f"Cannot use {cert} with the key in {key}: {cause} that both are plain PEM."
        ) from None
