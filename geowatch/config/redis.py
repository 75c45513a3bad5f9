"""The `[redis]` section."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, field_validator, model_validator

from geowatch.config.section import ConfigPath, Section

MAX_SHARDS = 4096
RESERVED_PREFIX = "gw1:"

_URL_FORM = (
    "write redis://HOST:PORT/DB, rediss://HOST:PORT/DB for TLS, or unix:///PATH?db=DB; "
    "a password goes in password_file, or percent-encoded in the URL"
)


@dataclass(frozen=True, slots=True)
class RedisUrl:
    """A URL taken apart."""

    scheme: str
    host: str
    """For `unix`, the socket's path."""
    port: int
    database: int
    username: str | None
    password: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """Strict, because a lenient reading could take part of a password for the host and show it."""
        try:
            parts = urlsplit(url.strip())
            port = parts.port
        except ValueError:
            raise ValueError(_URL_FORM) from None
        if parts.scheme == "unix":
            host, spare = unquote(parts.path), parts.hostname
            database = re.fullmatch(r"(?:db=([0-9]{1,9}))?", parts.query)
        else:
            host, spare = parts.hostname or "", parts.query
            database = re.fullmatch(r"/?([0-9]{1,9})?", parts.path)
        known = parts.scheme in ("redis", "rediss", "unix")
        if not known or not host or spare or parts.fragment or database is None or port == 0:
            raise ValueError(_URL_FORM)
        username, password = (unquote(part) if part else None for part in (parts.username, parts.password))
        return cls(parts.scheme, host, port or 6379, int(database[1] or 0), username, password)

    @property
    def address(self) -> str:
        if self.scheme == "unix":
            return f"unix://{self.host}?db={self.database}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}/{self.database}"


class RedisTopicSettings(Section):
    shards: int | None = Field(None, ge=1, le=MAX_SHARDS)
    """The number of streams. Set it if producers create each stream with its first entry. The topic then
    exists before its streams do."""
    max_entries: int | None = Field(None, ge=1, lt=1 << 63)
    """Overrides `redis.max_entries` for this topic."""


class RedisSettings(Section):
    url: str = Field(repr=False)
    """`redis://HOST:PORT/DB`, `rediss://HOST:PORT/DB` for TLS, or `unix:///PATH?db=DB`."""
    username: str | None = None
    """The user. By default it comes from the URL."""
    password_file: ConfigPath | None = None
    """A file with the password, if the URL has none. It is read for each new connection, so a new password
    needs no restart."""
    ca_file: ConfigPath | None = None
    """A CA to trust in addition to the system's. The server's name is always checked."""
    cert_file: ConfigPath | None = None
    """This client's PEM certificate."""
    key_file: ConfigPath | None = None
    """The certificate's PEM private key, which must not be encrypted."""

    data_field: str = Field("data", min_length=1)
    """The field of an entry that holds the payload."""
    key_field: str = Field("key", min_length=1)
    """The field of an entry that holds the key."""
    max_record_bytes: int = Field(8 << 20, ge=1024, le=256 << 20)
    """The largest record that geowatch writes."""
    max_entries: int | None = Field(None, ge=1, lt=1 << 63)
    """Trim each shard that geowatch writes to about this length, even if entries are unread. This includes
    the dead-letter topic, and the validator's input when a replay writes to it. A compacted topic is never
    trimmed. By default there is no limit."""
    topics: dict[str, RedisTopicSettings] = Field(default_factory=dict)
    """Settings for one topic. Put a name that has dots in quotes."""

    timeout: float = Field(10, gt=0, le=600)
    """Seconds that one request may take."""
    lease: float = Field(10, ge=0.2, le=3600)
    """Seconds until a silent worker's shards go to the other workers."""
    member_timeout: float = Field(30, gt=0)
    """Seconds of silence after which another application's consumer counts as gone."""
    discovery_interval: float = Field(15, ge=0)
    """Seconds between full passes of `SCAN`."""
    compaction_delay: float = Field(60, ge=0, le=86400)
    """Seconds that a replaced entry stays in a compacted topic."""

    @field_validator("url")
    @classmethod
    def _readable(cls, url: str) -> str:
        RedisUrl.parse(url)
        return url

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        server = self.server
        if server.scheme != "rediss" and (self.ca_file or self.cert_file or self.key_file):
            raise ValueError("certificates are set, but the url has no TLS: start it with rediss://")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if self.password_file and server.password:
            raise ValueError("give the password once: in password_file or in the url")
        if self.data_field == self.key_field:
            raise ValueError("data_field and key_field must differ")
        if any(name.startswith(RESERVED_PREFIX) for name in (self.data_field, self.key_field)):
            raise ValueError(f"field names that start with {RESERVED_PREFIX} are reserved: choose another")
        return self

    @property
    def server(self) -> RedisUrl:
        return RedisUrl.parse(self.url)

    def of_topic(self, name: str) -> RedisTopicSettings:
        own = self.topics.get(name, RedisTopicSettings())
        return RedisTopicSettings(shards=own.shards, max_entries=own.max_entries or self.max_entries)
