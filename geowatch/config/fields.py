"""What one stream can say about its events: their format and their field paths."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from geowatch.config.rules import FieldPath, RuleSettings
from geowatch.config.section import ConfigPath, Section


class FieldPaths(Section):
    format: Literal["auto", "json", "avro", "protobuf"] | None = None
    """As in `[validator]`. The validator's own two topics have its format by default, and others `auto`."""
    schema_file: ConfigPath | None = None
    """The schema of values that have no framing, as in `[validator]`."""
    message: str | None = Field(default=None, min_length=1)
    """The full name of the events' type in `schema_file`, if that has several."""
    id_field: FieldPath | None = None
    """The path of the event's id. By default, that of `[validator]`."""
    ts_field: FieldPath | None = None
    """The path of the event's time. By default, that of `[validator]`, else it is detected."""
    crs_field: FieldPath | None = None
    """The path of the event's CRS. By default, that of `[validator]`."""
    geometry_field: FieldPath | None = None
    """The path of the event's geometry. With no path for the position, the sampler tries those of
    `[validator]`, and then detects it."""
    lon_field: FieldPath | None = None
    """The path of a longitude. With `lat_field`, it replaces `geometry_field`."""
    lat_field: FieldPath | None = None
    """The path of a latitude."""
    quoted_degrees: bool | None = None
    """Also accept a longitude and a latitude as text. By default, as in `[validator]`."""

    @model_validator(mode="after")
    def _one_position(self) -> Self:
        if (self.lon_field is None) != (self.lat_field is None):
            raise ValueError("give both lon_field and lat_field, or neither")
        if self.lon_field is not None and self.geometry_field is not None:
            raise ValueError("give either geometry_field, or lon_field and lat_field")
        if self.lon_field is not None and self.lon_field == self.lat_field:
            raise ValueError("lon_field and lat_field must differ")
        return self

    @property
    def own_settings(self) -> dict[str, Any]:
        """The settings of this class that are set."""
        return {name: value for name in FieldPaths.model_fields if (value := getattr(self, name)) is not None}

    @property
    def own_paths(self) -> dict[str, str]:
        return {name: path for name, path in self.own_settings.items() if name.endswith("_field")}

    def rules(self, defaults: RuleSettings) -> RuleSettings:
        """Return `defaults` with these settings in place of its own."""
        no_pair = {"lon_field": None, "lat_field": None} if self.geometry_field else {}
        return defaults.model_copy(update=no_pair | self.own_settings)
