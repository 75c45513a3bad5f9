"""The exporter's whole config file, with its `[http]`, `[log]`, `[map]` and `[history]` sections."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from geowatch.config.broker import BrokerSections
from geowatch.config.monitor import MonitorSettings, StreamSettings
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import RuleSettings
from geowatch.config.salting import PlannerSettings, SaltingSettings, SamplerSettings
from geowatch.config.section import ClusterName, ConfigPath, Scope, Section
from geowatch.config.validator import DeadLetterSettings, ValidatorSettings


class TokenSettings(Section):
    name: str = Field(pattern=r"^[\w.@-]{1,64}$")
    """The name that the log and the salted set's history show for this token's changes."""
    file: ConfigPath
    """The file that holds the token."""
    scopes: frozenset[Scope] = Field(default=frozenset({"read"}), min_length=1)
    """What the token allows. Every token also has `read`."""


class HttpSettings(Section):
    listen: str = "127.0.0.1:10190"
    """The address, as `HOST:PORT`. `:PORT` listens on every address."""
    token_file: ConfigPath | None = None
    """A file with a token that has every scope and is named `admin`. An empty file is an error."""
    tokens: tuple[TokenSettings, ...] = ()
    """Named tokens, each with its own scopes."""
    cert_file: ConfigPath | None = None
    """Serve TLS with this PEM certificate. The file may also hold the key."""
    key_file: ConfigPath | None = None
    """The certificate's PEM private key, which must not be encrypted."""
    max_body_bytes: int = Field(default=1 << 20, ge=1024)
    """The largest request body."""
    max_scans: int = Field(default=4, ge=1)
    """How many scans, plans and maps may run at the same time."""

    @field_validator("listen")
    @classmethod
    def _host_and_port(cls, listen: str) -> str:
        _, colon, port = listen.rpartition(":")
        if not (colon and port.isascii() and port.isdigit() and int(port) < 65536):
            raise ValueError("write HOST:PORT, such as 127.0.0.1:10190")
        return listen

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")
        return self

    @property
    def host(self) -> str:
        """Empty for every address."""
        return self.listen.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.listen.rpartition(":")[2])


_WEB_ADDRESS = r"^(https?://[^\s\"'<>\\`]+)?$"


class MapSettings(Section):
    tiles: str = Field(default="https://tile.openstreetmap.org/{z}/{x}/{y}.png", pattern=_WEB_ADDRESS)
    """The URL of the background tiles, with `{z}`, `{x}` and `{y}`. Empty means no background."""
    attribution: str = "© OpenStreetMap contributors"
    """The credit for the tiles, as plain text."""
    leaflet: str = Field(default="", pattern=_WEB_ADDRESS)
    """The URL of the folder that serves `leaflet.js` and `leaflet.css`. Empty means folium's CDN."""
    cells: int = Field(default=2000, ge=1, le=10_000)
    """The most cells to draw, hottest first."""


class LogSettings(Section):
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level that is logged."""
    format: Literal["logfmt", "json"] = "logfmt"
    """The format of each line."""


class HistorySettings(Section):
    path: ConfigPath | None = None
    """The SQLite file. By default it is `history.sqlite` in `$STATE_DIRECTORY`. Without either, up to 20 MB
    of history is kept in memory."""
    days: float = Field(default=7, gt=0, le=3650)
    """How long incidents and series are kept."""
    max_megabytes: int = Field(default=450, ge=1)
    """The size above which the oldest history is deleted early."""


class Config(BrokerSections):
    name: ClusterName | None = None
    """The cluster's name. The dashboard, its confirmations and reports show it."""
    registry: RegistrySettings | None = None
    """The schema registry, for events in Avro, Protobuf or JSON Schema."""
    http: HttpSettings = HttpSettings()
    """The server for the API and the metrics."""
    log: LogSettings = LogSettings()
    """The log, on standard error."""
    monitor: MonitorSettings = MonitorSettings()
    """How offsets are polled and judged."""
    streams: tuple[StreamSettings, ...] = ()
    """The topics and groups to watch. A pattern is a Python regular expression that must match the whole
    name."""
    sampler: SamplerSettings = SamplerSettings()
    """How records are sampled to find the hot cells."""
    planner: PlannerSettings = PlannerSettings()
    """What a plan aims for."""
    salting: SaltingSettings = SaltingSettings()
    """Where the salted sets are stored."""
    validator: ValidatorSettings | None = None
    """The validator and its rules. A field path is one name, or names joined by dots."""
    dead_letters: DeadLetterSettings = DeadLetterSettings()
    """Browsing and replaying dead letters."""
    map: MapSettings = MapSettings()
    """The exported map."""
    history: HistorySettings = HistorySettings()
    """Incidents, and the series for their reports."""

    @model_validator(mode="after")
    def _format_has_schemas(self) -> Self:
        if self.validator is not None and self.validator.needs_registry and self.registry is None:
            raise ValueError(
                f'validator: format = "{self.validator.format}" needs [registry], or a schema_file'
            )
        return self

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if not self.streams and self.validator is None and self.dead_letters == DeadLetterSettings():
            raise ValueError("nothing to watch: add [[streams]] or [validator], or pass --topic")
        return self

    def default_rules(self, topic: str) -> RuleSettings:
        """How a topic's events are read where its stream does not say. Only the paths apply to any topic."""
        if (validator := self.validator) is None:
            return RuleSettings()
        if topic in (validator.input_topic, validator.output_topic):
            return validator
        return validator.model_copy(update={"format": "auto", "schema_file": None, "message": None})
