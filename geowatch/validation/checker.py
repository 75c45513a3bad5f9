"""Validates a batch of events with array operations."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import shapely

from geowatch.config import rules as rule_ids
from geowatch.config.rules import RuleSettings
from geowatch.validation import rules
from geowatch.validation.areas.index import Areas, Floats, Ints
from geowatch.validation.fast import PointReader
from geowatch.validation.geometry import shapes
from geowatch.validation.outcomes import Outcomes, added_fields
from geowatch.validation.reference import GEOMETRY_ERRORS, EventCheck, ReferenceChecker
from geowatch.validation.rules import Failure

_STEP_EVENTS, _STEP_BYTES = 256, 128 << 10
"""The limits of one step. A complex shape takes milliseconds, and decoded JSON is up to 30 times larger."""


class Checker:
    """Validates batches, with the same outcomes as `ReferenceChecker`. It keeps no state between them.

    With `entities` or `entity_field`, the outcomes include each valid event's entity id, else its event id.
    Make a new checker for a new layer of areas; that takes about a millisecond.
    """

    def __init__(
        self,
        settings: RuleSettings,
        areas: Areas | None = None,
        *,
        entities: bool = False,
        entity_field: str | None = None,
    ) -> None:
        self.settings = settings
        self.areas = areas
        self._entities = entities or entity_field is not None
        self._reference = ReferenceChecker(settings, areas, entities=entities, entity_field=entity_field)
        self._reader: PointReader | None = None
        with contextlib.suppress(ValueError):
            self._reader = PointReader(settings, entities=self._entities, entity_field=entity_field)
        # The last item is for index -1, which means no area.
        area_ids = [*(areas.ids if areas else ()), None]
        self._area_ids = np.array(area_ids, object)
        self._suffixes = np.array(
            [added_fields(found, has_layer=areas is not None) for found in area_ids], object
        )

    def check(self, values: Sequence[bytes | None]) -> Outcomes:
        """Return an outcome for every value. No input makes this raise."""
        *_, outcomes = self.in_steps(values)
        return outcomes

    def in_steps(self, values: Sequence[bytes | None]) -> Iterator[Outcomes]:
        """Do `check` in short steps, so that the caller can send heartbeats. Only the last is complete."""
        if self._reader is None or not values:
            outcomes, unchecked = Outcomes.blank(len(values)), list(range(len(values)))
        else:
            outcomes, unchecked = self._check_points(self._reader, [value or b"" for value in values])
        states: dict[int, EventCheck] = {}
        size = 0
        for index in unchecked:
            states[index] = self._reference.read(values[index])
            size += len(values[index] or b"")
            if size > _STEP_BYTES or len(states) == _STEP_EVENTS:
                self._finish(states, outcomes)
                states, size = {}, 0
                yield outcomes
        self._finish(states, outcomes)
        yield outcomes

    def _check_points(self, reader: PointReader, values: list[bytes]) -> tuple[Outcomes, list[int]]:
        """Return outcomes for the ordinary point events, and the indexes of the unchecked events."""
        events, lons, lats = reader.read(values)
        in_range = (np.abs(lons) <= 180) & (np.abs(lats) <= 90)
        found = self._locate(lons, lats)
        suffixes = self._suffixes[found].tolist()
        outcomes = Outcomes(
            failures=[None] * len(values),
            warnings={},
            area_ids=self._area_ids[found].tolist(),
            values=[value.rstrip()[:-1] + end for value, end in zip(values, suffixes, strict=True)],
            lons=lons,
            lats=lats,
            entities=reader.entities(events) if self._entities else [None] * len(values),
        )
        self._mark_outside(np.flatnonzero(in_range & (found < 0)), outcomes)
        return outcomes, np.flatnonzero(~in_range).tolist()

    def _locate(self, lons: Floats, lats: Floats) -> Ints:
        return self.areas.locate(lons, lats) if self.areas else np.full(len(lons), -1, np.intp)

    def _mark_outside(self, indexes: Ints, outcomes: Outcomes) -> None:
        """Fail the events that are valid so far, but whose position is in no area."""
        mode = self.settings.mode(rule_ids.OUTSIDE)
        if self.areas is None or mode == "off" or not len(indexes):
            return
        lons, lats = outcomes.lons[indexes], outcomes.lats[indexes]
        swapped = (self.areas.locate(lats, lons) >= 0).tolist()
        for index, lon, lat, hint in zip(
            indexes.tolist(), lons.tolist(), lats.tolist(), swapped, strict=True
        ):
            failure = Failure(rule_ids.OUTSIDE, rules.outside(lon, lat, inside_if_swapped=hint))
            if mode == "warn":
                outcomes.warnings[index] = (*outcomes.warnings.get(index, ()), failure)
            else:
                outcomes.failures[index] = failure
                outcomes.values[index] = outcomes.entities[index] = None

    def _finish(self, states: dict[int, EventCheck], outcomes: Outcomes) -> None:
        """Locate the clearly valid geometries together, and check the others one by one."""
        points, geometries = [], []
        for state in states.values():
            if not isinstance(state.place, tuple):
                if state.place is not None:
                    geometries.append(state)
            elif rules.in_range(*state.place):
                state.position = state.place
                points.append(state)
        if points:
            lons, lats = np.array([state.position for state in points]).T
            for state, area in zip(points, self._locate(lons, lats).tolist(), strict=True):
                state.area = area
        if geometries:
            with contextlib.suppress(*GEOMETRY_ERRORS):
                self._place_shapes(geometries)
        unlocated = []
        for index, state in states.items():
            if state.position is None:
                self._reference.place(state)
            elif state.area < 0:
                unlocated.append(index)
            outcomes.put(index, self._reference.outcome(state))
        self._mark_outside(np.array(unlocated, np.intp), outcomes)

    def _place_shapes(self, states: list[EventCheck]) -> None:
        """Set the position of each small valid shape that is covered, or whose position is in no area."""
        geometries = np.array([state.place for state in states], object)
        valid = np.flatnonzero(shapes.are_small_and_simple(geometries))
        valid = valid[shapely.is_valid(geometries[valid])]
        positions = shapely.get_coordinates(shapely.point_on_surface(geometries[valid]))
        found = self._locate(*positions.reshape(len(valid), 2).T)
        decided = found < 0
        if self.areas is not None:
            decided[~decided] = self.areas.each_covers(found[~decided], geometries[valid[~decided]])
        for index, (lon, lat), area in zip(
            valid[decided].tolist(), positions[decided].tolist(), found[decided].tolist(), strict=True
        ):
            states[index].position, states[index].area = (lon, lat), area
