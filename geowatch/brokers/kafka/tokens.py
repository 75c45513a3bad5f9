"""Where OAUTHBEARER tokens come from: a file, or an OAuth 2 server's client-credentials grant."""

import asyncio
import base64
import json
import re
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from http.client import HTTPException
from typing import Any

from aiokafka.abc import AbstractTokenProvider

from geowatch.brokers.errors import LoginFailed
from geowatch.brokers.kafka.secrets import Secret, secret_in
from geowatch.brokers.kafka.settings import KafkaSettings
from geowatch.settings import MAX_SECRET_BYTES

REUSED_FOR = 0.5
"""The part of its lifetime during which a granted token serves new connections."""

_TOKEN = re.compile(r"[\w.~+/=-]+", re.ASCII)
_granted: dict[tuple[str | None, ...], tuple[float, Secret]] = {}


class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """Asked at each login, so that whatever renews a token file needs to tell nobody."""

    def __init__(self, settings: KafkaSettings, trust: ssl.SSLContext | None) -> None:
        self._settings = settings
        self._trust = trust

    def extensions(self) -> dict[str, str]:
        return dict(self._settings.token_extensions)

    async def token(self) -> str:
        settings = self._settings
        if settings.token_file is not None:
            token = secret_in(settings.token_file)
            if not _TOKEN.fullmatch(token):
                raise LoginFailed(f"{settings.token_file} must hold the token alone, on one line.")
            return token
        client = (settings.token_url, settings.username, settings.token_scope, str(settings.password_file))
        if client not in _granted or _granted[client][0] <= time.monotonic():
            _granted[client] = await asyncio.to_thread(self._grant)
        return _granted[client][1]

    def _grant(self) -> tuple[float, Secret]:
        asked = time.monotonic()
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
            return asked + REUSED_FOR * lifetime, token
        raise LoginFailed(f"No token from {self._settings.token_url}: {why}.")

    def _request(self) -> tuple[float, Secret]:
        settings = self._settings
        assert settings.token_url and settings.username and settings.password_file
        form = {"grant_type": "client_credentials"} | (
            {"scope": settings.token_scope} if settings.token_scope else {}
        )
        login = ":".join(map(urllib.parse.quote_plus, (settings.username, secret_in(settings.password_file))))
        headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
        request = urllib.request.Request(settings.token_url, urllib.parse.urlencode(form).encode(), headers)
        proxies = urllib.request.ProxyHandler({} if settings.token_url.startswith("http:") else None)
        opener = urllib.request.build_opener(
            proxies, _NoRedirects, urllib.request.HTTPSHandler(context=self._trust)
        )
        with opener.open(request, timeout=settings.timeout) as response:
            answer = json.loads(response.read(MAX_SECRET_BYTES))
        if not _TOKEN.fullmatch(answer["access_token"]):
            raise ValueError
        return float(answer.get("expires_in", 0)), Secret(answer["access_token"])


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The client secret goes to the configured address and no other."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None
