"""The validation rules' ids, and the settings that say what they check."""

import re
from typing import Annotated, Final, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from geowatch.config.section import Section

Mode = Literal["reject", "warn", "off"]

LIMIT: Final = "STR_LIMIT_001"

PARSE: Final = "STR_PARSE_001"

SCHEMA: Final = "STR_SCHEMA_001"

CRS: Final = "STR_CRS_001"

RANGE: Final = "STR_RANGE_001"

UNREADABLE: Final = "STR_GEOM_001"

EMPTY: Final = "STR_GEOM_002"

INVALID: Final = "STR_GEOM_003"

OUTSIDE: Final = "STR_AOI_001"

RULES: Final[dict[str, str]] = {
    LIMIT: "past a limit",
    PARSE: "not JSON",
    SCHEMA: "a field is missing or of the wrong kind",
    CRS: "not WGS 84",
    RANGE: "a coordinate is out of range",
    UNREADABLE: "unreadable geometry",
    EMPTY: "empty geometry",
    INVALID: "invalid geometry",
    OUTSIDE: "outside every operating area",
}
"""Every rule, in the order in which they run, with a few words for a summary."""


def _dotted(path: str) -> str:
    if not all(path.split(".")):
        raise ValueError("a field path is one name, or names joined by dots, such as properties.id")
    return path


FieldPath = Annotated[str, Field(max_length=200), AfterValidator(_dotted)]


class RuleSettings(Section):
    id_field: FieldPath = "event_id"
    """The path of the event's id: a non-empty string or an integer."""
    ts_field: FieldPath = "ts"
    """The path of the event's time."""
    crs_field: FieldPath = "crs"
    """The path of the event's CRS. It is checked whenever it is present, even if it is not required."""
    geometry_field: FieldPath = "geometry"
    """The path of the event's geometry."""
    lon_field: FieldPath | None = None
    """The path of a longitude, as a number. With `lat_field`, it replaces `geometry_field`."""
    lat_field: FieldPath | None = None
    """The path of a latitude, as a number."""
    required: tuple[FieldPath, ...] | None = None
    """Paths that must be present and not null. By default, the id, the time, the CRS and the geometry. The id
    and the time are checked only if they are listed."""

    max_bytes: int = Field(default=1 << 20, ge=64, le=64 << 20)
    """The largest event."""
    max_depth: int = Field(default=100, ge=4, le=200)
    """The deepest nesting of JSON, WKT or WKB."""
    max_vertices: int = Field(default=50_000, ge=1, le=5_000_000)
    """The most vertices in one geometry. An empty part counts as one."""

    rules: dict[str, Mode] = Field(default_factory=dict)
    """The mode of each rule, by rule id. `warn` counts a failure and continues. A rule that is not listed
    rejects."""

    @field_validator("rules")
    @classmethod
    def _known_rules(cls, rules: dict[str, Mode]) -> dict[str, Mode]:
        for rule, mode in rules.items():
            if rule not in RULES:
                shown = rule if re.fullmatch(r"\w{1,40}", rule) else "that"
                raise ValueError(f"{shown} is no rule; the rules are {', '.join(RULES)}")
            if rule in (LIMIT, PARSE) and mode != "reject":
                raise ValueError(f"{rule} can only reject, since such an event cannot be read")
        return rules

    @model_validator(mode="after")
    def _whole_pair(self) -> Self:
        if (self.lon_field is None) != (self.lat_field is None):
            raise ValueError("give both lon_field and lat_field, or neither")
        if self.lon_field is not None and self.lon_field == self.lat_field:
            raise ValueError("lon_field and lat_field must differ")
        return self

    @property
    def place_fields(self) -> tuple[str, ...]:
        """The geometry's path, or those of the longitude and the latitude."""
        if self.lon_field is not None and self.lat_field is not None:
            return self.lon_field, self.lat_field
        return (self.geometry_field,)

    @property
    def required_fields(self) -> tuple[str, ...]:
        if self.required is not None:
            return self.required
        return self.id_field, self.ts_field, self.crs_field, *self.place_fields

    def mode(self, rule: str) -> Mode:
        return self.rules.get(rule, "reject")
