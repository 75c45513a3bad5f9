"""Fetches schemas from a Confluent-compatible registry, and remembers the answers."""

import base64
import contextlib
import json
import re
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPException
from typing import Any, ClassVar
from urllib.parse import quote, quote_plus, urlencode
from uuid import UUID

import msgspec

from geowatch.config.registry import RegistrySettings
from geowatch.config.section import read_secret
from geowatch.errors import BadInput, Unavailable
from geowatch.text import printable
from geowatch.validation.codecs.codec import FORMAT_NAMES, Schema, load_format
from geowatch.validation.codecs.json import JsonSchema

SchemaId = int | UUID

MAX_ANSWER_BYTES = 8 << 20
MAX_REFERENCES = 200
RETRY_SECONDS = 1.0
"""After a failure, the same error is given for this long without a request."""
UNKNOWN_BURST, UNKNOWN_PER_SECOND = 100, 50
"""How many ids that turn out to be unknown may be looked up at once, and then in each second."""
RECHECK_SECONDS = 2.0
"""An unknown id is asked for again after this long, but only one such id in each of these periods."""
MAX_UNKNOWN_IDS = 100_000

_NO_SUCH_SCHEMA = 40403
_MAX_ID = 2**31 - 1
_TOKEN = re.compile(r"[\w.~+/=-]+", re.ASCII)


class _Reference(msgspec.Struct):
    name: str
    subject: str
    version: int


class _Answer(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[_Reference] | None = None


class _NotFound(Unavailable):
    """The answer was 404. Only its error code tells an unknown schema from a wrong address."""

    def __init__(self, message: str, body: bytes) -> None:
        super().__init__(message)
        self.error_code = None
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            self.error_code = json.loads(body)["error_code"]


@dataclass(frozen=True)
class RegisteredSchema:
    id: SchemaId
    format: str
    text: str
    references: dict[str, str]
    """The texts of the schemas that it uses, by name. Each comes after those that it uses itself."""

    @cached_property
    def compiled(self) -> Schema:
        """Raise `Unavailable` if the schema cannot be used, because that is not the fault of an event."""
        if self.format == "json":
            return JsonSchema()
        try:
            if self.format not in FORMAT_NAMES:
                raise BadInput(f"Its type is {printable(self.format, 40)}.")
            schema: Schema = load_format(self.format).from_registry(self.text, self.references)
        except BadInput as error:
            raise Unavailable(f"Cannot use schema {self.id} of the registry. {error}") from None
        return schema


class Registry:
    """Looks up schemas by id. Threads may share it. A schema never changes, so it is fetched only once."""

    _instances: ClassVar[dict[str, "Registry"]] = {}

    def __init__(self, settings: RegistrySettings) -> None:
        self._client = _Client(settings)
        self._schemas: dict[SchemaId, RegisteredSchema] = {}
        self._unknown: OrderedDict[SchemaId, float] = OrderedDict()
        """When the registry last said that it has no schema with each id."""
        self._to_recheck: OrderedDict[SchemaId, None] = OrderedDict()
        self._allowance, self._allowance_at = float(UNKNOWN_BURST), time.monotonic()
        self._recheck_at = self._retry_at = 0.0
        self._problem = ""
        self._lock = threading.Lock()

    @classmethod
    def of(cls, settings: RegistrySettings) -> "Registry":
        """Return this process's one client for these settings, so that all users share cache and limits."""
        key = settings.model_dump_json()
        return cls._instances.get(key) or cls._instances.setdefault(key, cls(settings))

    def probe(self) -> None:
        """Raise `Unavailable` unless the address is that of a registry, and the login is accepted."""
        self._get_by_id(0)

    def schema(self, schema_id: SchemaId) -> RegisteredSchema | None:
        """Return None only if the registry says that it has no such schema. Otherwise raise `Unavailable`."""
        if found := self._schemas.get(schema_id):
            return found
        if isinstance(schema_id, int) and schema_id > _MAX_ID:
            return None
        with self._lock:
            if schema_id in self._unknown:
                self._recheck(schema_id)
            elif schema_id not in self._schemas:
                self._check_allowance()
                self._look_up(schema_id)
            return self._schemas.get(schema_id)

    def _recheck(self, schema_id: SchemaId) -> None:
        """Ask again for one unknown id. They take turns, so that a wrong id cannot hide a new schema."""
        now = time.monotonic()
        if now >= self._unknown[schema_id] + RECHECK_SECONDS:
            self._to_recheck.setdefault(schema_id)
        if self._to_recheck and now >= self._recheck_at:
            self._recheck_at = now + RECHECK_SECONDS
            self._look_up(self._to_recheck.popitem(last=False)[0])

    def _check_allowance(self) -> None:
        now = time.monotonic()
        earned = (now - self._allowance_at) * UNKNOWN_PER_SECOND
        self._allowance, self._allowance_at = min(UNKNOWN_BURST, self._allowance + earned), now
        if self._allowance < 1:
            raise Unavailable(
                f"Many records name schemas that the registry does not have. To protect it, only "
                f"{UNKNOWN_PER_SECOND} such ids are looked up each second. Find the producer that sends them."
            )

    def _look_up(self, schema_id: SchemaId) -> None:
        if time.monotonic() < self._retry_at:
            raise Unavailable(self._problem)
        was_unknown = self._unknown.pop(schema_id, None) is not None
        try:
            if answer := self._get_by_id(schema_id):
                references: dict[str, str] = {}
                self._add_references(answer, references, set())
                kind = (answer.schema_type or "avro").lower()
                self._schemas[schema_id] = RegisteredSchema(schema_id, kind, answer.schema, references)
                return
        except Unavailable as error:
            self._problem, self._retry_at = str(error), time.monotonic() + RETRY_SECONDS
            raise
        self._allowance -= not was_unknown
        self._unknown[schema_id] = time.monotonic()
        if len(self._unknown) > MAX_UNKNOWN_IDS:
            self._to_recheck.pop(self._unknown.popitem(last=False)[0], None)

    def _get_by_id(self, schema_id: SchemaId) -> _Answer | None:
        by_guid = isinstance(schema_id, UUID)
        try:
            return self._client.get(f"/schemas/{'guids' if by_guid else 'ids'}/{schema_id}")
        except _NotFound as error:
            if error.error_code != _NO_SUCH_SCHEMA:
                if not by_guid:
                    raise
                # A registry that works, but has no route for GUIDs, cannot have this schema.
                self.probe()
        return None

    def _add_references(self, answer: _Answer, texts: dict[str, str], seen: set[str]) -> None:
        for reference in answer.references or ():
            if reference.name in seen:
                continue
            seen.add(reference.name)
            if len(seen) > MAX_REFERENCES:
                raise Unavailable(f"A schema of the registry has more than {MAX_REFERENCES} references.")
            path = f"/subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
            try:
                referenced = self._client.get(path, deleted="true")
            except _NotFound:
                raise Unavailable(
                    f"A schema refers to version {reference.version} of the subject "
                    f"{printable(reference.subject, 100)}, which the registry does not have. Restore it."
                ) from None
            self._add_references(referenced, texts, seen)
            texts[reference.name] = referenced.schema


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, so that a login goes only to the configured address."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class _Client:
    """Makes the requests. It reads the files of secrets each time, so renewing one needs no restart."""

    def __init__(self, settings: RegistrySettings) -> None:
        self._settings = settings
        self._token, self._token_expires_at = "", 0.0

    def get(self, path: str, **query: str) -> _Answer:
        url = self._settings.url
        what = f"The schema registry at {url}"
        # With this format, a registry that can do so compiles a Protobuf schema itself. Others ignore it.
        address = f"{url}{path}?{urlencode({'format': 'serialized', **query})}"
        try:
            headers = {**self._settings.headers, "Accept": "application/json, */*", **self._login()}
            body = self._send(what, urllib.request.Request(address, headers=headers))
            return msgspec.json.decode(body, type=_Answer)
        except BadInput as error:
            raise Unavailable(f"{what} cannot be used. {error}") from None
        except (ValueError, RecursionError):
            raise Unavailable(f"{what} answered with something that is not a schema. Check url.") from None

    def _login(self) -> dict[str, str]:
        settings = self._settings
        if settings.token_file is not None:
            token = read_secret(settings.token_file)
            if not _TOKEN.fullmatch(token):
                raise BadInput(f"{settings.token_file} must hold the token alone, on one line.")
            return {"Authorization": f"Bearer {token}"}
        if settings.username is None or settings.password_file is None:
            return {}
        login = settings.username, read_secret(settings.password_file)
        if settings.token_url is None:
            return _basic_login(*login)
        if time.monotonic() >= self._token_expires_at:
            self._fetch_token(settings.token_url, _basic_login(*map(quote_plus, login)))
        return {"Authorization": f"Bearer {self._token}"}

    def _fetch_token(self, url: str, login: dict[str, str]) -> None:
        scope = {"scope": self._settings.token_scope} if self._settings.token_scope else {}
        form = urlencode({"grant_type": "client_credentials", **scope}).encode()
        what, started = f"The registry's token server at {url}", time.monotonic()
        try:
            answer = json.loads(self._send(what, urllib.request.Request(url, form, login), system_cas=True))
            if not _TOKEN.fullmatch(answer["access_token"]):
                raise ValueError
            self._token_expires_at = started + float(answer.get("expires_in", 0)) / 2
        except (ValueError, LookupError, TypeError, RecursionError, _NotFound):
            raise Unavailable(f"{what} gave no access_token. Check token_url.") from None
        self._token = answer["access_token"]

    def _send(self, what: str, request: urllib.request.Request, *, system_cas: bool = False) -> bytes:
        handlers: list[urllib.request.BaseHandler] = [_NoRedirects()]
        if request.type == "https":
            handlers.append(urllib.request.HTTPSHandler(context=self._tls_context(system_cas)))
        else:
            # A proxy could read a login that is not encrypted.
            handlers.append(urllib.request.ProxyHandler({}))
        try:
            try:
                response = urllib.request.build_opener(*handlers).open(
                    request, timeout=self._settings.timeout
                )
            except urllib.error.HTTPError as error:
                response = error
            with response:
                status, body = response.status, bytes(response.read(MAX_ANSWER_BYTES))
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise Unavailable(f"{what} {_connection_problem(cause)}.") from None
        if status == HTTPStatus.OK:
            return body
        if status == HTTPStatus.NOT_FOUND:
            raise _NotFound(f"{what} answered 404, and does not look like a registry. Check url.", body)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            self._token_expires_at = 0
            raise Unavailable(
                f"{what} refused the login ({status}). Check the login in [registry], and its rights."
            )
        hint = " Redirects are not followed: give the final address." if 300 <= status < 400 else ""
        raise Unavailable(f"{what} answered {status}.{hint}")

    def _tls_context(self, system_cas: bool) -> ssl.SSLContext:
        settings = self._settings
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # Trust an intermediate CA without its root, as Java does.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if system_cas or settings.ca_file is None:
            context.load_default_certs()
        try:
            if settings.ca_file is not None:
                context.load_verify_locations(settings.ca_file)
        except OSError:
            raise BadInput(f"Cannot read PEM certificates from {settings.ca_file} (ca_file).") from None
        try:
            if settings.cert_file is not None:
                # Without a password OpenSSL would ask on the terminal.
                password = read_secret(settings.key_password_file) if settings.key_password_file else ""
                context.load_cert_chain(settings.cert_file, settings.key_file, password)
        except (OSError, ValueError):
            raise BadInput(
                f"Cannot use the certificate in {settings.cert_file}. "
                "Check that cert_file and key_file are PEM and belong together, and key_password_file."
            ) from None
        return context


def _basic_login(username: str, password: str) -> dict[str, str]:
    return {"Authorization": "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()}


def _connection_problem(cause: object) -> str:
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"has a certificate that is not trusted ({cause.verify_message.rstrip('.')}). Check ca_file"
    if isinstance(cause, TimeoutError):
        return "did not answer in time"
    return f"cannot be reached: {printable(str(getattr(cause, 'strerror', None) or cause), 120)}"
