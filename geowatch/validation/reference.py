"""The rules, one event at a time. This is their definition; the checker's short cuts are held to it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from shapely.errors import ShapelyError

from geowatch.config import rules as rule_ids
from geowatch.config.rules import RuleSettings
from geowatch.text import printable
from geowatch.validation import rules
from geowatch.validation.areas.index import Areas
from geowatch.validation.codecs.json import parse
from geowatch.validation.fields import Schema, entity_of, find, is_wgs84, other_crs
from geowatch.validation.geometry import shapes
from geowatch.validation.geometry.antimeridian import spans_half_the_world, unwrapped
from geowatch.validation.geometry.encodings import place_of
from geowatch.validation.geometry.reading import ParsedGeometry, Place, Position
from geowatch.validation.outcomes import Outcome, ending, stamped
from geowatch.validation.rules import Failure, InvalidEvent, quoted

GEOMETRY_ERRORS = (ShapelyError, ArithmeticError, LookupError, ValueError)
"""GEOS can give up on a shape at the edge of its precision. That must stop the event, not the stream."""
UNCHECKED = "the geometry could not be checked"


@dataclass(slots=True)
class EventCheck:
    """An event on its way through the rules."""

    value: bytes | None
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
    ) -> None:
        self._settings = settings
        self._areas = areas
        self._schema = Schema(settings)
        self._entities = entities or entity_field is not None
        self._entity_field = entity_field

    def check(self, value: bytes | None) -> Outcome:
        case = self.read(value)
        self.place(case)
        return self.outcome(case)

    def read(self, value: bytes | None) -> EventCheck:
        """The rules that need no more than the event's text."""
        case = EventCheck(value)
        try:
            self._read(case)
        except InvalidEvent as unfit:
            case.failure, case.place = unfit.failure, None
        return case

    def place(self, case: EventCheck) -> None:
        """The rules about the geometry that was read, if any."""
        try:
            if isinstance(case.place, tuple):
                self._place_point(case, *case.place)
            elif case.place is not None:
                self._place_shape(case, case.place)
        except InvalidEvent as unfit:
            case.failure = unfit.failure
        except GEOMETRY_ERRORS as error:
            reason = f"{UNCHECKED}: {printable(str(error), 120)}"
            case.failure = Failure(rule_ids.INVALID, reason)

    def outcome(self, case: EventCheck) -> Outcome:
        if case.failure is not None or case.value is None:
            return Outcome(case.failure, case.warnings, position=case.position)
        area_id = self._areas.ids[case.area] if self._areas and case.area >= 0 else None
        value = stamped(case.value, ending(area_id, has_layer=self._areas is not None, present=case.event))
        entity = entity_of(case.event, self._settings, self._entity_field) if self._entities else None
        return Outcome(None, case.warnings, area_id, value, case.position, entity)

    def _fail(self, case: EventCheck, rule: str, reason: str) -> None:
        """Returns only where the rule's mode lets the event go on."""
        mode = self._settings.mode(rule)
        if mode == "reject":
            raise InvalidEvent(rule, reason)
        if mode == "warn" and all(warning.rule != rule for warning in case.warnings):
            case.warnings += (Failure(rule, reason),)

    def _read(self, case: EventCheck) -> None:
        event = case.event = parse(case.value, self._settings)
        if not isinstance(event, dict):
            raise InvalidEvent(rule_ids.SCHEMA, f"the event is {quoted(event)}, not a JSON object")
        if fault := self._schema.fault(event):
            self._fail(case, rule_ids.SCHEMA, fault)
        crs = find(event, self._settings.crs_field)
        if crs is not None and not is_wgs84(crs):
            self._fail(case, rule_ids.CRS, other_crs("the CRS", crs))
        reading = ParsedGeometry(self._settings)
        unread = None
        try:
            case.place = place_of(event, reading)
        except InvalidEvent as unfit:
            if unfit.failure.rule == rule_ids.LIMIT:
                raise
            unread = unfit.failure
        if reading.crs_faults:
            self._fail(case, rule_ids.CRS, reading.crs_faults[0])
        case.finite = reading.finite
        if not case.finite:
            self._fail(case, rule_ids.RANGE, rules.out_of_range(math.nan, math.nan))
        if unread:
            self._fail(case, *unread)

    def _place_point(self, case: EventCheck, lon: float, lat: float) -> None:
        if not rules.in_range(lon, lat):
            self._off_the_map(case, lon, lat)
            return
        case.position = lon, lat
        self._find_area(case, lon, lat)

    def _place_shape(self, case: EventCheck, drawn: shapely.Geometry) -> None:
        vertices = shapely.get_coordinates(drawn)
        astray = vertices[~(np.abs(vertices) <= (180, 90)).all(axis=1)]
        if len(astray):
            self._off_the_map(case, *astray[0].tolist())
            return
        if not len(vertices):
            self._fail(case, rule_ids.EMPTY, "the geometry is empty")
            return
        if spans_half_the_world(drawn):
            shapes.refuse_if_wound(drawn)
        shape = unwrapped(drawn)
        shapes.refuse_if_tangled(shape)
        valid = bool(shapely.is_valid(shape))
        if not valid:
            self._fail(case, rule_ids.INVALID, f"the geometry is invalid: {shapely.is_valid_reason(shape)}")
        case.position = shapes.point_on(shape, valid=valid)
        self._find_area(case, *case.position)
        if self._areas is None or case.area < 0 or self._settings.mode(rule_ids.OUTSIDE) == "off":
            return
        # An invalid polygon has no inside to speak of.
        if not (shapes.covered(shape, self._areas) if valid else shapes.vertices_covered(drawn, self._areas)):
            self._fail(case, rule_ids.OUTSIDE, rules.partly_outside(*case.position))

    def _off_the_map(self, case: EventCheck, lon: float, lat: float) -> None:
        self._fail(case, rule_ids.RANGE, rules.out_of_range(lon, lat))
        if self._areas is not None:
            self._fail(case, rule_ids.OUTSIDE, rules.outside(lon, lat, inside_if_swapped=False))

    def _find_area(self, case: EventCheck, lon: float, lat: float) -> None:
        if self._areas is None:
            return
        case.area, swapped = self._areas.locate([lon, lat], [lat, lon]).tolist()
        if case.area < 0:
            self._fail(case, rule_ids.OUTSIDE, rules.outside(lon, lat, inside_if_swapped=swapped >= 0))
