"""Where a follower gets the salted set: the broker, or an exporter."""

import asyncio
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterable
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from geowatch.brokers import BrokerSettings
from geowatch.errors import BadInput, GeowatchError, Unavailable
from geowatch.routing.log import SaltedLog
from geowatch.routing.salted import SaltedSet
from geowatch.text import printable

_LONGEST_WAIT = 5.0
_RETRY_PAUSE = 0.5
_MAX_REPLY_BYTES = 16 << 20


class Reading(NamedTuple):
    salted: SaltedSet | None
    """None when the source could not be read."""
    problem: str | None = None


Readings = AsyncGenerator[Reading, None]


async def from_broker(settings: BrokerSettings, topic: str, salted_topic: str) -> Readings:
    async with settings.connect() as broker:
        log = SaltedLog(broker, salted_topic, only=topic)
        while True:
            try:
                await log.catch_up()
                yield Reading(log.current(topic), log.problem(topic))
                await log.wait(_LONGEST_WAIT)
            except GeowatchError as error:
                yield Reading(None, str(error))
                await asyncio.sleep(_RETRY_PAUSE)


def salted_url(exporter: str, topic: str) -> str:
    try:
        parts = urlsplit(exporter)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc:
        raise BadInput("Give the exporter's address as http://HOST:PORT or https://HOST:PORT, with no login.")
    return f"{exporter.rstrip('/')}/api/v1/topics/{quote(topic, safe='')}/salted"


async def from_exporter(
    url: str, topic: str, token: str | None, tls: ssl.SSLContext | None, interval: float
) -> Readings:
    import aiohttp

    headers = {"Authorization": f"Bearer {token}"} if token else {}
    held = SaltedSet(topic=topic)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session:
        while True:
            try:
                async with session.get(url, headers=headers, ssl=tls or True, allow_redirects=False) as reply:
                    if reply.status != 304:
                        offered = _parse_reply(reply.status, await _body(reply.content.iter_any()), topic)
                        held = offered if supersedes(offered, held) else held
                        headers["If-None-Match"] = reply.headers.get("ETag", '""')
                yield Reading(held)
            except (aiohttp.ClientError, OSError) as error:
                yield Reading(None, f"{url} gave no answer ({type(error).__name__}).")
            except Unavailable as error:
                yield Reading(None, f"{url} {error}")
            await asyncio.sleep(interval)


def supersedes(offered: SaltedSet, held: SaltedSet) -> bool:
    """One exporter of several may be a moment behind, but a recreated topic starts again at version 1."""
    written_later = offered.when is not None and held.when is not None and offered.when > held.when
    return offered.version > held.version or written_later


async def _body(content: AsyncIterable[bytes]) -> bytes:
    body = bytearray()
    async for chunk in content:
        body += chunk
        if len(body) > _MAX_REPLY_BYTES:
            raise Unavailable(f"sent more than {_MAX_REPLY_BYTES:,} bytes.")
    return bytes(body)


def _parse_reply(status: int, body: bytes, topic: str) -> SaltedSet:
    try:
        fields = json.loads(body)
        if status != 200:
            raise Unavailable(f"answered {status}: {printable(str(fields['error']), 300)}")
        required = {"version": fields["version"], "entries": fields["entries"]}
        return SaltedSet.model_validate({**fields, **required, "topic": topic})
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Unavailable(f"answered {status}, but with no salted set that this release can read.") from None
