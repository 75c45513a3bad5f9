"""The exporter's whole config file, with its `[http]`, `[log]` and `[map]` sections."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from geowatch.config.broker import BrokerSections
from geowatch.config.monitor import MonitorSettings, StreamSettings
from geowatch.config.salting import PlannerSettings, SaltingSettings, SamplerSettings
from geowatch.config.section import ConfigPath, Scope, Section
from geowatch.config.validator import DeadLetterSettings, ValidatorSettings


class TokenSettings(Section):
    name: str = Field(pattern=r"^[\w.@-]{1,64}$")
    file: ConfigPath
    scopes: frozenset[Scope] = Field(default=frozenset({"read"}), min_length=1)


class HttpSettings(Section):
    listen: str = "127.0.0.1:10190"
    token_file: ConfigPath | None = None
    tokens: tuple[TokenSettings, ...] = ()
    cert_file: ConfigPath | None = None
    key_file: ConfigPath | None = None
    max_body_bytes: int = Field(default=1 << 20, ge=1024)
    max_scans: int = Field(default=4, ge=1)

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
    """Empty for no background."""
    attribution: str = "© OpenStreetMap contributors"
    leaflet: str = Field(default="", pattern=_WEB_ADDRESS)
    """The folder that serves leaflet.js and leaflet.css; empty for folium's own choice."""
    cells: int = Field(default=2000, ge=1, le=10_000)


class LogSettings(Section):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["logfmt", "json"] = "logfmt"


class Config(BrokerSections):
    http: HttpSettings = HttpSettings()
    log: LogSettings = LogSettings()
    monitor: MonitorSettings = MonitorSettings()
    streams: tuple[StreamSettings, ...] = ()
    sampler: SamplerSettings = SamplerSettings()
    planner: PlannerSettings = PlannerSettings()
    salting: SaltingSettings = SaltingSettings()
    validator: ValidatorSettings | None = None
    dead_letters: DeadLetterSettings = DeadLetterSettings()
    map: MapSettings = MapSettings()

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if not self.streams and self.validator is None and self.dead_letters == DeadLetterSettings():
            raise ValueError("nothing to watch: add [[streams]] or [validator], or pass --topic")
        return self
