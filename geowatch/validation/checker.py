"""The rules on a whole batch, at the speed of arrays."""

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
from geowatch.validation.outcomes import Outcomes, ending
from geowatch.validation.reference import GEOMETRY_ERRORS, EventCheck, ReferenceChecker
from geowatch.validation.rules import Failure

_STEP_CASES, _STEP_BYTES = 256, 128 << 10
"""An intricate shape can cost milliseconds, and decoded JSON is up to thirty times larger."""


class Checker:
    """Gives exactly the outcomes of `PlainChecker`. It keeps no state between batches.

    With `entities`, or an `entity_field`, the outcomes carry each fit event's entity id, else its
    event id. For a new layer of areas make a new checker; that takes about a millisecond.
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
        self._plain = ReferenceChecker(settings, areas, entities=entities, entity_field=entity_field)
        self._reader: PointReader | None = None
        with contextlib.suppress(ValueError):
            self._reader = PointReader(settings, entities=self._entities, entity_field=entity_field)
        # The last item serves index -1, which is no area.
        area_ids = [*(areas.ids if areas else ()), None]
        self._area_ids = np.array(area_ids, object)
        self._endings = np.array([ending(found, has_layer=areas is not None) for found in area_ids], object)

    def check(self, values: Sequence[bytes | None]) -> Outcomes:
        """Any bytes get an outcome; this does not raise."""
        *_, outcomes = self.in_steps(values)
        return outcomes

    def in_steps(self, values: Sequence[bytes | None]) -> Iterator[Outcomes]:
        """As `check`, for a caller with other duties. The outcomes are complete only after the last step."""
        if self._reader is None or not values:
            outcomes, doubtful = Outcomes.blank(len(values)), list(range(len(values)))
        else:
            outcomes, doubtful = self._check_points(self._reader, [value or b"" for value in values])
        cases: dict[int, EventCheck] = {}
        held = 0
        for index in doubtful:
            cases[index] = self._plain.read(values[index])
            held += len(values[index] or b"")
            if held > _STEP_BYTES or len(cases) == _STEP_CASES:
                self._finish(cases, outcomes)
                cases, held = {}, 0
                yield outcomes
        self._finish(cases, outcomes)
        yield outcomes

    def _check_points(self, reader: PointReader, values: list[bytes]) -> tuple[Outcomes, list[int]]:
        """Outcomes for the ordinary point events, and the indexes of the others, which are yet to be set."""
        events, lons, lats = reader.read(values)
        on_map = (np.abs(lons) <= 180) & (np.abs(lats) <= 90)
        found = self._locate(lons, lats)
        endings = self._endings[found].tolist()
        outcomes = Outcomes(
            failures=[None] * len(values),
            warnings={},
            area_ids=self._area_ids[found].tolist(),
            values=[value.rstrip()[:-1] + end for value, end in zip(values, endings, strict=True)],
            lons=lons,
            lats=lats,
            entities=reader.entities(events) if self._entities else [None] * len(values),
        )
        self._mark_outside(np.flatnonzero(on_map & (found < 0)), outcomes)
        return outcomes, np.flatnonzero(~on_map).tolist()

    def _locate(self, lons: Floats, lats: Floats) -> Ints:
        return self.areas.locate(lons, lats) if self.areas else np.full(len(lons), -1, np.intp)

    def _mark_outside(self, indexes: Ints, outcomes: Outcomes) -> None:
        """Fail events that were fit so far, but whose position lies in no area."""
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

    def _finish(self, cases: dict[int, EventCheck], outcomes: Outcomes) -> None:
        """Place together what is plainly sound, and the rest one by one."""
        points, drawn = [], []
        for case in cases.values():
            if not isinstance(case.place, tuple):
                if case.place is not None:
                    drawn.append(case)
            elif rules.in_range(*case.place):
                case.position = case.place
                points.append(case)
        if points:
            lons, lats = np.array([case.position for case in points]).T
            for case, area in zip(points, self._locate(lons, lats).tolist(), strict=True):
                case.area = area
        if drawn:
            with contextlib.suppress(*GEOMETRY_ERRORS):
                self._place_shapes(drawn)
        unlocated = []
        for index, case in cases.items():
            if case.position is None:
                self._plain.place(case)
            elif case.area < 0:
                unlocated.append(index)
            outcomes.put(index, self._plain.outcome(case))
        self._mark_outside(np.array(unlocated, np.intp), outcomes)

    def _place_shapes(self, cases: list[EventCheck]) -> None:
        """Give a position to each small valid shape that the areas cover, or whose position is in none."""
        drawn = np.array([case.place for case in cases], object)
        sound = np.flatnonzero(shapes.are_ordinary(drawn))
        sound = sound[shapely.is_valid(drawn[sound])]
        positions = shapely.get_coordinates(shapely.point_on_surface(drawn[sound]))
        found = self._locate(*positions.reshape(len(sound), 2).T)
        settled = found < 0
        if self.areas is not None:
            settled[~settled] = self.areas.each_covers(found[~settled], drawn[sound[~settled]])
        for index, (lon, lat), area in zip(
            sound[settled].tolist(), positions[settled].tolist(), found[settled].tolist(), strict=True
        ):
            cases[index].position, cases[index].area = (lon, lat), area
