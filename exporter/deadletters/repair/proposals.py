"""Finds the repairs that would make the most failing letters valid, by trying them on a sample."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from exporter.deadletters.letter import record_bytes
from exporter.deadletters.recheck import ReplayRecord
from exporter.deadletters.repair.coordinates import WGS84, CannotRepair, declared_crs, first_position
from exporter.deadletters.repair.edits import apply_repairs
from exporter.deadletters.repair.repairer import Repairer
from geowatch.api.repairs import (
    MAX_REPAIRS,
    ProposedRepair,
    Rename,
    Repair,
    Reproject,
    SetField,
    SwapAxes,
    crs_code,
    repairs_text,
)
from geowatch.config.fields import FieldPaths
from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput
from geowatch.validation.detection import DecodedEvent, detect_layout, field_paths
from geowatch.validation.fields import find
from geowatch.validation.rules import in_range, looks_swapped

SAMPLE_LETTERS = 200
MAX_PROPOSALS = 3
_MAX_SAMPLED_BYTES = 64 << 10
_MAX_CANDIDATES = 12
_WEB_MERCATOR = "EPSG:3857"


class FailingSample:
    """Keeps an even sample of the failing letters. A letter too large to keep counts as not rescued."""

    def __init__(self) -> None:
        self.failing = 0
        self._slots: list[ReplayRecord | None] = []
        self._random = random.Random(0)

    def add(self, record: ReplayRecord) -> None:
        self.failing += 1
        kept = record if record_bytes(record.event) <= _MAX_SAMPLED_BYTES else None
        if len(self._slots) < SAMPLE_LETTERS:
            self._slots.append(kept)
        elif (slot := self._random.randrange(self.failing)) < SAMPLE_LETTERS:
            self._slots[slot] = kept

    def proposals(self, repairer: Repairer) -> list[ProposedRepair]:
        """Return the best repairs first. Each later one rescues letters that the earlier ones do not."""
        records = [record for record in self._slots if record is not None]
        trials = [
            (repairs, _rescued(repairer, records, repairs)) for repairs in _candidates(repairer, records)
        ]
        trials.sort(key=lambda trial: (-len(trial[1]), len(trial[0])))
        proposals: list[ProposedRepair] = []
        covered: set[int] = set()
        for repairs, rescued in trials:
            if rescued - covered and len(proposals) < MAX_PROPOSALS:
                covered |= rescued
                count = round(len(rescued) * self.failing / len(self._slots))
                estimated = self.failing > len(self._slots)
                proposals.append(ProposedRepair(repairs=repairs, rescued=count, estimated=estimated))
        return proposals


def _rescued(repairer: Repairer, records: Sequence[ReplayRecord], repairs: list[Repair]) -> set[int]:
    try:
        results = repairer.repair_and_check(records, repairs)
    except BadInput:
        # The CRS is unknown, or the `gis` extra is missing.
        return set()
    return {index for index, result in enumerate(results) if result.status == "valid"}


def _candidates(repairer: Repairer, records: Sequence[ReplayRecord]) -> list[list[Repair]]:
    """List the repairs that the most events suggest."""
    found: dict[str, list[Repair]] = {}
    votes: Counter[str] = Counter()
    for record in records:
        try:
            event = repairer.decode(record, exact=False)
            suggested = _suggestions(
                event, repairer.payloads.rules(record.letter), repairer.recheck.has_areas
            )
            for repairs in suggested:
                found[text := repairs_text(repairs)] = repairs
                votes[text] += 1
        except (CannotRepair, ValueError):
            continue
    return [found[text] for text, _ in votes.most_common(_MAX_CANDIDATES)]


def _suggestions(event: dict[str, Any], rules: RuleSettings, has_areas: bool) -> Iterator[list[Repair]]:
    """Yield the repairs for which this event gives evidence. The event is changed."""
    fields: list[Repair] = list(islice(_renames(event, rules), MAX_REPAIRS - 2))
    apply_repairs(event, fields, rules)
    declared = declared_crs(event, rules)
    if rules.crs_field in rules.required_fields and find(event, rules.crs_field) is None:
        fields.append(SetField(path=rules.crs_field, value=f"EPSG:{WGS84}", if_missing=True))
    if fields:
        yield fields
    if (position := first_position(event, rules)) is None:
        return
    if declared is not None:
        if code := crs_code(declared):
            yield [*fields, Reproject(crs=code)]
    elif looks_swapped(*position) or (has_areas and in_range(*reversed(position))):
        yield [*fields, SwapAxes()]
    elif has_areas and not in_range(*position):
        # Any metres convert to some position, so only the areas can confirm this guess.
        yield [*fields, Reproject(crs=_WEB_MERCATOR)]


def _renames(event: dict[str, Any], rules: RuleSettings) -> Iterator[Rename]:
    """For each missing field, find the one field that has its role, or its name in another spelling."""
    needed = dict.fromkeys((*rules.required_fields, *rules.place_fields))
    missing = [path for path in needed if find(event, path) is None]
    if not missing:
        return
    events = [DecodedEvent(None, event)]
    detected = detect_layout(events, FieldPaths(), rules).detected.values()
    by_role = {getattr(rules, setting, None): path for paths in detected for setting, path in paths.items()}
    spare = [path for path in field_paths(events) if path not in needed]
    for path in missing:
        same_name = [other for other in spare if _letters(other) == _letters(path)]
        source = same_name[0] if len(same_name) == 1 else by_role.get(path)
        if source in spare:
            yield Rename(from_=source, to=path)


def _letters(path: str) -> str:
    """Return the last name of a path, without its case and separators."""
    return "".join(filter(str.isalnum, path.rpartition(".")[2])).lower()
