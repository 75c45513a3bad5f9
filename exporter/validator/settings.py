"""The `[validator]` section."""

from pydantic import Field

from geowatch.settings import ConfigPath, Section


class ValidatorSettings(Section):
    input_topic: str
    output_topic: str
    dlq_topic: str
    group: str = "geowatch-validator"
    areas: ConfigPath | None = None
    area_id: str | None = None
    workers: int = Field(default=1, ge=0)
    rekey: bool = False
