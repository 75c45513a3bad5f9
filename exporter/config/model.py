"""The whole config file. Each section is defined beside the code that reads it."""

from typing import Literal, Self

from pydantic import model_validator

from exporter.deadletters.settings import DeadLetterSettings
from exporter.http.settings import HttpSettings
from exporter.monitor.settings import MonitorSettings, StreamSettings
from exporter.salting.settings import SaltingSettings
from exporter.traffic.settings import PlannerSettings, SamplerSettings
from exporter.validator.settings import ValidatorSettings
from geowatch.brokers import BrokerSettings
from geowatch.maps.settings import MapSettings
from geowatch.settings import Section


class LogSettings(Section):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["logfmt", "json"] = "logfmt"


class Config(BrokerSettings):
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
