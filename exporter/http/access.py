"""Authenticates callers by token, and checks their scopes."""

import hashlib
import hmac
import ipaddress
from typing import get_args
from urllib.parse import urlsplit

from exporter.http.route import Caller, Route
from geowatch.config.daemon import HttpSettings
from geowatch.config.section import Scope, read_secret
from geowatch.errors import BadInput, Forbidden

ANONYMOUS = Caller("anonymous", frozenset({"read"}))
ADMIN = Caller("admin", frozenset(get_args(Scope)))


class Unauthenticated(Forbidden):
    """The token is missing or wrong."""


def _digest(token: str) -> bytes:
    """Hash a token. All digests have the same length, so a comparison does not reveal the token's length."""
    return hashlib.sha256(token.encode("utf-8", "backslashreplace")).digest()


class Access:
    """Identifies callers. It reads the token files once, so a reload creates a new instance."""

    def __init__(self, settings: HttpSettings) -> None:
        # Every token also gets the read scope, because the other scopes are useless without it.
        token_files = [(t.file, Caller(t.name, t.scopes | ANONYMOUS.scopes)) for t in settings.tokens]
        if settings.token_file:
            token_files.append((settings.token_file, ADMIN))
        self._callers: dict[bytes, Caller] = {}
        for file, caller in token_files:
            token = read_secret(file)
            if not (token.isascii() and token.isprintable()):
                raise BadInput(f"{file} must hold one token: a single line of printable ASCII.")
            existing = self._callers.setdefault(_digest(token), caller)
            if existing is not caller:
                raise BadInput(f"{existing.name} and {caller.name} have the same token: give each its own.")

    def identify(self, authorization: str | None, peer: str | None, host: str | None) -> Caller:
        if not self._callers:
            # The Host check prevents DNS rebinding: a web page could point its own name at loopback.
            if _is_loopback(peer) and _is_loopback(_hostname(host)):
                return ANONYMOUS
            raise Forbidden(
                "With no token configured, the API answers only on localhost: set http.token_file."
            )
        scheme, _, token = (authorization or "").partition(" ")
        offered = _digest(token.strip())
        matches = [caller for known, caller in self._callers.items() if hmac.compare_digest(known, offered)]
        if scheme.lower() != "bearer" or not matches:
            raise Unauthenticated("The token is missing or wrong: pass --token-file or set GEOWATCH_TOKEN.")
        return matches[0]


def authorise(caller: Caller, route: Route) -> None:
    if caller is ANONYMOUS and (route.scope != "read" or route.path.startswith("/dlq")):
        raise Forbidden("Changes and dead letters need a token, and none is configured: set http.token_file.")
    caller.require(route.scope)


def _hostname(host: str | None) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname if host else None
    except ValueError:
        return None


def _is_loopback(name: str | None) -> bool:
    try:
        address = ipaddress.ip_address(name or "")
    except ValueError:
        return name == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
