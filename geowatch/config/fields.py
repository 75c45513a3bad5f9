"""The field paths that one stream can set for itself."""

from typing import Self

from pydantic import model_validator

from geowatch.config.rules import FieldPath, RuleSettings
from geowatch.config.section import Section


class FieldPaths(Section):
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
    def own_paths(self) -> dict[str, str]:
        """The paths that are set, by the name of their setting."""
        return {name: path for name in FieldPaths.model_fields if (path := getattr(self, name)) is not None}

    def rules(self, defaults: RuleSettings) -> RuleSettings:
        """Return `defaults` with these paths in place of its own."""
        no_pair = {"lon_field": None, "lat_field": None} if self.geometry_field else {}
        return defaults.model_copy(update=no_pair | self.own_paths)
