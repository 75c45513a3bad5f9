"""Validates a batch of events with array operations."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import shapely
from numpy.typing import NDArray

from geowatch.config import rules as rule_ids
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import RuleSettings
from geowatch.validation import rules
from geowatch.validation.areas.index import Areas, Floats, Ints
from geowatch.validation.codecs.decoder import Group, Headers
from geowatch.validation.codecs.json import PLAIN_JSON, JsonCodec
from geowatch.validation.fast import CHUNK_EVENTS, PointReader, Points
from geowatch.validation.fast_binary import BinaryPointReader
from geowatch.validation.fast_shapes import ShapeReader
from geowatch.validation.geometry import shapes
from geowatch.validation.outcomes import ADDED_FIELDS, Outcomes, added_fields, added_headers
from geowatch.validation.reference import GEOMETRY_ERRORS, EventCheck, ReferenceChecker
from geowatch.validation.rules import Failure

_STEP_EVENTS, _STEP_BYTES = 256, 128 << 10
"""The limits of one step. A complex shape takes milliseconds, and decoded JSON is up to 30 times larger."""


class Checker:
    """Validates batches, with the same outcomes as `ReferenceChecker`. It keeps no state between them.

    With `entities` or `entity_field`, the outcomes include each valid event's entity id, else its event id.
    With `registry`, it also reads records that name a schema. Make a new checker for a new layer of areas.
    """

    def __init__(
        self,
        settings: RuleSettings,
        areas: Areas | None = None,
        *,
        entities: bool = False,
        entity_field: str | None = None,
        registry: RegistrySettings | None = None,
    ) -> None:
        self.settings = settings
        self.areas = areas
        entities = entities or entity_field is not None
        self._reference = ReferenceChecker(
            settings, areas, entities=entities, entity_field=entity_field, registry=registry
        )
        self.decoder = self._reference.decoder
        self._binary_reader = BinaryPointReader(settings, entities=entities, entity_field=entity_field)
        self._json_reader: PointReader | None = None
        self._shape_reader: ShapeReader | None = None
        with contextlib.suppress(ValueError):
            self._json_reader = PointReader(settings, entities=entities, entity_field=entity_field)
            if not settings.lon_field:
                self._shape_reader = ShapeReader(settings, entities=entities, entity_field=entity_field)
        # The last item is for index -1, which means no area.
        area_ids = [*(areas.ids if areas else ()), None]
        self._area_ids = np.array(area_ids, object)
        self._suffixes = np.array(
            [added_fields(found, has_layer=areas is not None) for found in area_ids], object
        )
        self._added_headers = cache(partial(added_headers, has_layer=areas is not None))

    def check(
        self, values: Sequence[bytes | None], headers: Sequence[Headers | None] | None = None
    ) -> Outcomes:
        """Return an outcome for every value. `headers` has those of each record, which may name its schema.

        No value makes this raise, but it raises `Unavailable` if it needs the registry and gets no answer.
        """
        *_, outcomes = self.in_steps(values, headers)
        return outcomes

    def in_steps(
        self, values: Sequence[bytes | None], headers: Sequence[Headers | None] | None = None
    ) -> Iterator[Outcomes]:
        """Do `check` in short steps, so that the caller can send heartbeats. Only the last is complete."""
        count = len(values)
        headers = headers or [None] * count
        outcomes = Outcomes.blank(count)
        is_plain_json = np.ones(count, bool)
        filled = (
            cast("list[bytes]", values)
            if type(values) is list and all(values)
            else [value or b"" for value in values]
        )
        for number, rows in enumerate(self.decoder.split(filled, headers)):
            if number:
                yield outcomes
            for group in self.decoder.by_codec(rows, filled, headers):
                self._check_points(group, outcomes)
                yield from self._check_shapes(group, outcomes)
                is_plain_json[_as_index(group.rows)] = group.codec is PLAIN_JSON

        for step in _steps(np.flatnonzero(np.isnan(outcomes.lons)).tolist(), filled):
            states = {index: self._reference.read(values[index], headers[index]) for index in step}
            is_plain_json[step] = [state.is_plain_json for state in states.values()]
            yield from self._finish(states, outcomes)
            yield outcomes
        if not is_plain_json.all():
            outcomes = replace(outcomes, headers=self._output_headers(outcomes, headers, is_plain_json))
        yield outcomes

    def _check_points(self, group: Group, outcomes: Outcomes) -> None:
        """Set the outcomes of the ordinary point events. The longitude of any other event stays NaN."""
        codec, _, values, start = group
        if not isinstance(codec, JsonCodec):
            points = self._binary_reader.read(codec, values, start)
        elif self._json_reader is not None:
            points = self._json_reader.read([value[start:] for value in values] if start else values)
        else:
            return
        self._accept(group, points, outcomes)

    def _check_shapes(self, group: Group, outcomes: Outcomes) -> Iterator[Outcomes]:
        """Set the outcomes of the ordinary lines and polygons, in steps."""
        codec, rows, values, start = group
        if self._shape_reader is None or not isinstance(codec, JsonCodec):
            return
        for step in _steps(np.flatnonzero(np.isnan(outcomes.lons[_as_index(rows)])).tolist(), values):
            geometries, entities = self._shape_reader.read([values[index][start:] for index in step])
            if shapely.is_geometry(geometries).any():
                own = Group(codec, [rows[index] for index in step], [values[index] for index in step], start)
                lons, lats = self._place_shapes(geometries).T
                self._accept(own, Points(lons, lats, entities), outcomes)
            yield outcomes

    def _accept(self, group: Group, points: Points, outcomes: Outcomes) -> None:
        """Find the area of each event that a fast path has read, and set its outcome."""
        (codec, rows, values, _), (lons, lats, entities) = group, points
        lons[~((np.abs(lons) <= 180) & (np.abs(lats) <= 90))] = np.nan
        if codec is not PLAIN_JSON and max(map(len, values)) > self.settings.max_bytes:
            lons[[len(value) > self.settings.max_bytes for value in values]] = np.nan
        found = self._locate(lons, lats)
        if codec is PLAIN_JSON:
            for first in range(0, len(rows), CHUNK_EVENTS):
                some = slice(first, first + CHUNK_EVENTS)
                ends = zip(values[some], self._suffixes[found[some]].tolist(), strict=True)
                _assign(outcomes.values, rows[some], [value.rstrip()[:-1] + end for value, end in ends])
        else:
            _assign(outcomes.values, rows, values)
        index = _as_index(rows)
        outcomes.lons[index], outcomes.lats[index] = lons, lats
        _assign(outcomes.area_ids, rows, self._area_ids[found].tolist())
        _assign(outcomes.entities, rows, entities)
        indexes = np.arange(len(outcomes))[index]
        for at_zero in indexes[(lons == 0) & (lats == 0)].tolist():
            self._fail(at_zero, Failure(rule_ids.NULL_ISLAND, rules.AT_NULL_ISLAND), outcomes)
        self._mark_outside(indexes[~np.isnan(lons) & (found < 0)], outcomes)

    def _output_headers(
        self, outcomes: Outcomes, headers: Sequence[Headers | None], is_plain_json: NDArray[np.bool_]
    ) -> list[Headers]:
        written = list(map(self._added_headers, outcomes.area_ids))
        if any(headers):
            for index, own in enumerate(headers):
                if own:
                    names = {name for name, _ in own}
                    if not names.isdisjoint(ADDED_FIELDS):
                        area_id, has_layer = outcomes.area_ids[index], self.areas is not None
                        written[index] = added_headers(area_id, has_layer=has_layer, present=names)
                    written[index] = [*own, *written[index]]
        for index in np.flatnonzero(is_plain_json).tolist():
            written[index] = headers[index] or []
        return written

    def _locate(self, lons: Floats, lats: Floats) -> Ints:
        return self.areas.locate(lons, lats) if self.areas else np.full(len(lons), -1, np.intp)

    def _mark_outside(self, indexes: Ints, outcomes: Outcomes) -> None:
        """Fail the events whose position is in no area."""
        if self.areas is None or self.settings.mode(rule_ids.OUTSIDE) == "off" or not len(indexes):
            return
        lons, lats = outcomes.lons[indexes], outcomes.lats[indexes]
        swapped = (self.areas.locate(lats, lons) >= 0).tolist()
        for index, lon, lat, hint in zip(
            indexes.tolist(), lons.tolist(), lats.tolist(), swapped, strict=True
        ):
            reason = rules.outside(lon, lat, inside_if_swapped=hint)
            self._fail(index, Failure(rule_ids.OUTSIDE, reason), outcomes)

    def _fail(self, index: int, failure: Failure, outcomes: Outcomes) -> None:
        """Apply a rule's mode to an event that fails it, unless an earlier rule has rejected the event."""
        mode = self.settings.mode(failure.rule)
        if mode == "off" or outcomes.failures[index]:
            return
        if mode == "warn":
            outcomes.warnings[index] = (*outcomes.warnings.get(index, ()), failure)
        else:
            outcomes.failures[index] = failure
            outcomes.values[index] = outcomes.entities[index] = outcomes.area_ids[index] = None

    def _finish(self, states: dict[int, EventCheck], outcomes: Outcomes) -> Iterator[Outcomes]:
        """Locate the clearly valid geometries together, and check the others one by one, a step for each."""
        geometries = [state for state in states.values() if isinstance(state.place, shapely.Geometry)]
        if geometries:
            positions = self._place_shapes(np.array([state.place for state in geometries], object))
            for state, (lon, lat) in zip(geometries, positions.tolist(), strict=True):
                state.position = None if math.isnan(lon) else (lon, lat)
        for state in states.values():
            if isinstance(state.place, tuple) and rules.in_range(*state.place) and state.place != (0, 0):
                state.position = state.place
        if placed := [state for state in states.values() if state.position is not None]:
            lons, lats = np.array([state.position for state in placed]).T
            for state, area in zip(placed, self._locate(lons, lats).tolist(), strict=True):
                state.area = area
        unlocated = []
        for index, state in states.items():
            if state.position is None:
                self._reference.place(state)
                if isinstance(state.place, shapely.Geometry):
                    yield outcomes
            elif state.area < 0:
                unlocated.append(index)
            outcomes.put(index, self._reference.outcome(state))
        self._mark_outside(np.array(unlocated, np.intp), outcomes)

    def _place_shapes(self, geometries: NDArray[Any]) -> Floats:
        """Return a position on each small valid shape that is covered, or whose position is in no area.

        It is NaN for the other shapes, and for None.
        """
        placed = np.full((len(geometries), 2), np.nan)
        with contextlib.suppress(*GEOMETRY_ERRORS):
            valid = np.flatnonzero(shapes.are_small_and_simple(geometries))
            valid = valid[shapely.is_valid(geometries[valid])]
            positions = shapely.get_coordinates(shapely.point_on_surface(geometries[valid]))
            found = self._locate(*positions.reshape(len(valid), 2).T)
            decided = found < 0
            if self.areas is not None:
                decided[~decided] = self.areas.each_covers(found[~decided], geometries[valid[~decided]])
            decided &= positions.any(axis=1)  # The reference path applies the rule about (0, 0).
            placed[valid[decided]] = positions[decided]
        return placed


def _steps(indexes: list[int], values: Sequence[bytes]) -> Iterator[list[int]]:
    """Divide the indexes into steps, each limited in events and in bytes."""
    start = size = 0
    for end, index in enumerate(indexes, 1):
        size += len(values[index])
        if size > _STEP_BYTES or end - start == _STEP_EVENTS or end == len(indexes):
            yield indexes[start:end]
            start, size = end, 0


def _as_index(rows: Sequence[int]) -> slice | list[int]:
    """Return an index for arrays. A slice is much faster than a list."""
    return slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)


def _assign(column: list[Any], rows: Sequence[int], values: Sequence[Any]) -> None:
    if isinstance(rows, range):
        column[rows.start : rows.stop] = values
    else:
        for row, value in zip(rows, values, strict=True):
            column[row] = value
