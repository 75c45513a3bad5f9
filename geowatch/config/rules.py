"""The validation rules' ids, and the settings that say what they check."""

import re
from pathlib import Path
from typing import Annotated, Final, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from geowatch.config.section import ConfigPath, Section

Mode = Literal["reject", "warn", "off"]

LIMIT: Final = "STR_LIMIT_001"

PARSE: Final = "STR_PARSE_001"

SCHEMA: Final = "STR_SCHEMA_001"

CRS: Final = "STR_CRS_001"

RANGE: Final = "STR_RANGE_001"

NULL_ISLAND: Final = "STR_RANGE_002"

UNREADABLE: Final = "STR_GEOM_001"

EMPTY: Final = "STR_GEOM_002"

INVALID: Final = "STR_GEOM_003"

OUTSIDE: Final = "STR_AOI_001"

RULES: Final[dict[str, str]] = {
    LIMIT: "past a limit",
    PARSE: "cannot be decoded",
    SCHEMA: "a field is missing or of the wrong kind",
    CRS: "not WGS 84",
    RANGE: "a coordinate is out of range",
    NULL_ISLAND: "the position is (0, 0)",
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


def schema_format(schema_file: Path) -> Literal["avro", "protobuf"]:
    return "avro" if schema_file.suffix.lower() == ".avsc" else "protobuf"


class RuleSettings(Section):
    format: Literal["auto", "json", "avro", "protobuf"] = "auto"
    """The only format to accept. With `auto`, a record that names a schema is read with `[registry]`, and any
    other as JSON."""
    schema_file: ConfigPath | None = None
    """The schema of values that have no framing: an `.avsc` file, a `.proto` file or a descriptor set."""
    message: str | None = Field(default=None, min_length=1)
    """The full name of the events' type in `schema_file`, if that has several."""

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
    quoted_degrees: bool = False
    """Also accept a longitude and a latitude as text, such as `"48.85"`."""
    required: tuple[FieldPath, ...] | None = None
    """Paths that must be present and not null. By default, the id, the time, the CRS and the geometry. The id
    and the time are checked only if they are listed."""

    max_bytes: int = Field(default=1 << 20, ge=64, le=64 << 20)
    """The largest event."""
    max_depth: int = Field(default=100, ge=4, le=200)
    """The deepest nesting of an event, and of WKT or WKB."""
    max_vertices: int = Field(default=50_000, ge=1, le=5_000_000)
    """The most vertices in one geometry. An empty part counts as one."""

    rules: dict[str, Mode] = Field(default_factory=dict)
    """The mode of each rule, by rule id. `warn` counts a failure and continues. A rule that is not listed
    rejects, except `STR_RANGE_002`, which warns."""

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

    @model_validator(mode="after")
    def _schema_matches_format(self) -> Self:
        if self.schema_file is None:
            if self.message is not None:
                raise ValueError("message needs a schema_file")
        elif self.format not in ("auto", schema_format(self.schema_file)):
            raise ValueError(
                "schema_file does not match format: an .avsc file is Avro, and any other Protobuf"
            )
        return self

    @property
    def needs_registry(self) -> bool:
        return self.schema_file is None and self.format in ("avro", "protobuf")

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
        return self.rules.get(rule, "warn" if rule == NULL_ISLAND else "reject")
