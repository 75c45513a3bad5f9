"""The reference path: applies the rules to one event at a time. Tests compare the fast path with it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from shapely.errors import ShapelyError

from geowatch.config import rules as rule_ids
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import RuleSettings
from geowatch.text import printable
from geowatch.validation import rules
from geowatch.validation.areas.index import Areas
from geowatch.validation.codecs.decoder import Decoder, Headers
from geowatch.validation.codecs.json import PLAIN_JSON
from geowatch.validation.fields import RequiredFields, entity_of, find, is_wgs84, other_crs
from geowatch.validation.geometry import shapes
from geowatch.validation.geometry.antimeridian import spans_over_180_degrees, unwrapped
from geowatch.validation.geometry.encodings import place_of
from geowatch.validation.geometry.reading import ParsedGeometry, Place, Position
from geowatch.validation.outcomes import Outcome, added_fields, with_added_fields
from geowatch.validation.rules import Failure, InvalidEvent, quoted

GEOMETRY_ERRORS = (ShapelyError, ArithmeticError, LookupError, ValueError)
"""GEOS can fail on a shape at the limit of its precision. That must reject the event, not stop the stream."""
UNCHECKED = "the geometry could not be checked"


@dataclass(slots=True)
class EventCheck:
    """The state of one event while the rules run."""

    value: bytes | None
    headers: Headers | None = None
    is_plain_json: bool = True
    event: Any = None
    place: Place | None = None
    finite: bool = True
    position: Position | None = None
    area: int = -1
    failure: Failure | None = None
    warnings: tuple[Failure, ...] = ()


class ReferenceChecker:
    def __init__(
        self,
        settings: RuleSettings,
        areas: Areas | None = None,
        *,
        entities: bool = False,
        entity_field: str | None = None,
        registry: RegistrySettings | None = None,
    ) -> None:
        self.decoder = Decoder(settings, registry)
        self._settings = settings
        self._areas = areas
        self._schema = RequiredFields(settings)
        self._entities = entities or entity_field is not None
        self._entity_field = entity_field

    def check(self, value: bytes | None, headers: Headers | None = None) -> Outcome:
        state = self.read(value, headers)
        self.place(state)
        return self.outcome(state)

    def read(self, value: bytes | None, headers: Headers | None = None) -> EventCheck:
        """Apply the rules that need only the event's fields."""
        state = EventCheck(value, headers)
        try:
            self._read(state)
        except InvalidEvent as error:
            state.failure, state.place = error.failure, None
        return state

    def place(self, state: EventCheck) -> None:
        """Apply the rules about the geometry, if one was read."""
        try:
            if isinstance(state.place, tuple):
                self._place_point(state, *state.place)
            elif state.place is not None:
                self._place_shape(state, state.place)
        except InvalidEvent as error:
            state.failure = error.failure
        except GEOMETRY_ERRORS as error:
            reason = f"{UNCHECKED}: {printable(str(error), 120)}"
            state.failure = Failure(rule_ids.INVALID, reason)

    def outcome(self, state: EventCheck) -> Outcome:
        if state.failure is not None or state.value is None:
            return Outcome(state.failure, state.warnings, position=state.position)
        area_id = self._areas.ids[state.area] if self._areas and state.area >= 0 else None
        value = state.value
        if state.is_plain_json:
            added = added_fields(area_id, has_layer=self._areas is not None, present=state.event)
            value = with_added_fields(value, added)
        entity = entity_of(state.event, self._settings, self._entity_field) if self._entities else None
        return Outcome(None, state.warnings, area_id, value, state.position, entity)

    def _fail(self, state: EventCheck, rule: str, reason: str) -> None:
        """Raise `InvalidEvent` if the rule rejects. In `warn` mode, add a warning and return."""
        mode = self._settings.mode(rule)
        if mode == "reject":
            raise InvalidEvent(rule, reason)
        if mode == "warn" and all(warning.rule != rule for warning in state.warnings):
            state.warnings += (Failure(rule, reason),)

    def _read(self, state: EventCheck) -> None:
        codec, event = self.decoder.read(state.value, state.headers)
        state.event, state.is_plain_json = event, codec is PLAIN_JSON
        if not isinstance(event, dict):
            expected = "a JSON object" if state.is_plain_json else "a record"
            raise InvalidEvent(rule_ids.SCHEMA, f"the event is {quoted(event)}, not {expected}")
        if reason := self._schema.first_error(event):
            self._fail(state, rule_ids.SCHEMA, reason)
        crs = find(event, self._settings.crs_field)
        if crs is not None and not is_wgs84(crs):
            self._fail(state, rule_ids.CRS, other_crs("the CRS", crs))
        parsed = ParsedGeometry(self._settings)
        unreadable = None
        try:
            state.place = place_of(event, parsed)
        except InvalidEvent as error:
            if error.failure.rule == rule_ids.LIMIT:
                raise
            unreadable = error.failure
        if parsed.crs_errors:
            self._fail(state, rule_ids.CRS, parsed.crs_errors[0])
        state.finite = parsed.finite
        if not state.finite:
            self._fail(state, rule_ids.RANGE, rules.out_of_range(math.nan, math.nan))
        if unreadable:
            self._fail(state, *unreadable)

    def _place_point(self, state: EventCheck, lon: float, lat: float) -> None:
        if not rules.in_range(lon, lat):
            self._fail_out_of_range(state, lon, lat)
            return
        state.position = lon, lat
        if state.position == (0, 0):
            self._fail(state, rule_ids.NULL_ISLAND, rules.AT_NULL_ISLAND)
        self._find_area(state, lon, lat)

    def _place_shape(self, state: EventCheck, original: shapely.Geometry) -> None:
        vertices = shapely.get_coordinates(original)
        out_of_range = vertices[~(np.abs(vertices) <= (180, 90)).all(axis=1)]
        if len(out_of_range):
            self._fail_out_of_range(state, *out_of_range[0].tolist())
            return
        if not len(vertices):
            self._fail(state, rule_ids.EMPTY, "the geometry is empty")
            return
        if isinstance(original, shapely.Point):
            self._place_point(state, *vertices[0].tolist())
            return
        if spans_over_180_degrees(original):
            shapes.check_crossings(original)
        shape = unwrapped(original)
        shapes.check_edge_pairs(shape)
        valid = bool(shapely.is_valid(shape))
        if not valid:
            self._fail(state, rule_ids.INVALID, f"the geometry is invalid: {shapely.is_valid_reason(shape)}")
        state.position = shapes.point_on(shape, valid=valid)
        self._find_area(state, *state.position)
        if self._areas is None or state.area < 0 or self._settings.mode(rule_ids.OUTSIDE) == "off":
            return
        # An invalid polygon has no defined interior, so only its vertices are tested.
        if not (
            shapes.covered(shape, self._areas) if valid else shapes.vertices_covered(original, self._areas)
        ):
            self._fail(state, rule_ids.OUTSIDE, rules.partly_outside(*state.position))

    def _fail_out_of_range(self, state: EventCheck, lon: float, lat: float) -> None:
        self._fail(state, rule_ids.RANGE, rules.out_of_range(lon, lat))
        if self._areas is not None:
            self._fail(state, rule_ids.OUTSIDE, rules.outside(lon, lat, inside_if_swapped=False))

    def _find_area(self, state: EventCheck, lon: float, lat: float) -> None:
        if self._areas is None:
            return
        state.area, swapped = self._areas.locate([lon, lat], [lat, lon]).tolist()
        if state.area < 0:
            self._fail(state, rule_ids.OUTSIDE, rules.outside(lon, lat, inside_if_swapped=swapped >= 0))
