"""The effect of changes that a person asks for, with salts chosen where they gave none."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import h3
import numpy as np

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.planning import advice as words
from geowatch.analysis.planning.constraints import Constraints, entry_for, predicted, unpredicted
from geowatch.analysis.planning.loads import SMALLEST_CELL, CellTraffic, Hashing, PartitionLoads, SaltChoice
from geowatch.analysis.planning.search import move, place, spread
from geowatch.api.plan import Plan
from geowatch.api.salting import Crowd, Promotion
from geowatch.errors import BadInput, Conflict, Unavailable
from geowatch.keys.salted import CHILDREN, Entry, SaltedSet
from geowatch.spatial.grids import GRIDS

_ASSUMED = "No key has been sampled, so salts are placed for murmur2: if need be, set `partitioner`."


@dataclass(frozen=True)
class RequestedChanges:
    entries: Sequence[Entry] = ()
    promote: Mapping[str, Promotion] = field(default_factory=dict)
    removals: Sequence[str] = ()
    crowd: Crowd | None = None
    resolution: int | None = None
    """Of a crowd's cells, where no key has been sampled."""


def preview(traffic: Attribution, current: SaltedSet, terms: Constraints, wishes: RequestedChanges) -> Plan:
    objection = _objection(traffic)
    if objection and (wishes.crowd or any(not how.salts for how in wishes.promote.values())):
        raise Conflict(f"Salts cannot be chosen for this topic. {objection}")
    layout = PartitionLoads(traffic, Hashing(traffic.mix or {"murmur2": 1}, terms.rekeyed), current)
    promote = {cell: _pinned_as_it_is(layout.entries.get(cell), how) for cell, how in wishes.promote.items()}
    if crowd := wishes.crowd:
        cells = _crowd_cells(traffic, crowd, wishes.resolution)
        for cell in cells:
            layout.expect(cell, crowd.rate / len(cells))
            promote.setdefault(cell, Promotion(pinned_until=crowd.pinned_until))
    before = layout.load.copy()
    for cell in wishes.removals:
        layout.route(cell, None)
    for entry in wishes.entries:
        layout.route(entry.cell, SaltChoice.of(entry))
    changes = [*wishes.entries, *_promoted(layout, terms, promote)]
    if objection or not (len(traffic.sample) or (wishes.crowd and not traffic.sample.rates.any())):
        blank = unpredicted(traffic, current, "", [objection] if objection else [])
        plan = blank.model_copy(update={"changes": changes, "removals": list(wishes.removals)})
    else:
        plan = predicted(layout, before, changes, wishes.removals)
    advice = [*plan.advice, _ASSUMED] if promote and not objection and traffic.mix is None else plan.advice
    summary = words.describe(plan) + (" The figures include the crowd." if crowd and plan.rates_after else "")
    return plan.model_copy(update={"summary": summary, "advice": advice})


def _pinned_as_it_is(entry: Entry | None, how: Promotion) -> Promotion:
    """To pin a cell that is salted already must not cost it its order."""
    if entry is None or how.pinned_until is None or how.by or how.salts or how.separator:
        return how
    return how.model_copy(update={"by": entry.by, "salts": list(entry.salts)})


def _objection(traffic: Attribution) -> str | None:
    if not len(traffic.sample):
        return None
    if traffic.source != "key":
        return next(words.not_cells(traffic))
    return words.NO_PARTITIONER if traffic.mix is None else None


def _crowd_cells(traffic: Attribution, crowd: Crowd, resolution: int | None) -> list[str]:
    size = resolution if traffic.size is None else traffic.size
    if size is None:
        raise Unavailable(
            "The keys' resolution is not known: wait for traffic, or set the stream's resolution."
        )
    grid = GRIDS[traffic.grid or "h3"]
    centre = grid.cell(crowd.lat, crowd.lon, size)
    if grid.name == "h3":
        return sorted(h3.grid_disk(centre, crowd.ring))
    if crowd.ring:
        raise BadInput(f"Rings need H3 keys, and these are {grid.name} cells: leave the ring at 0.")
    return [centre]


def _promoted(
    layout: PartitionLoads, terms: Constraints, promote: Mapping[str, Promotion]
) -> Iterator[Entry]:
    for cell in promote:
        layout.put(cell, np.zeros(len(layout.load)))
    # Given salts come first, so that the chosen ones can make way for them.
    for cell in sorted(promote, key=lambda one: (not promote[one].salts, -layout.demand(one).rate, one)):
        how = promote[cell]
        choice = _choice(layout, terms, layout.demand(cell), how)
        fields = entry_for(layout, cell, choice).model_dump()
        yield Entry.model_validate({**fields, "pinned_until": how.pinned_until, "why": how.why})
        layout.route(cell, choice)


def _choice(layout: PartitionLoads, terms: Constraints, demand: CellTraffic, how: Promotion) -> SaltChoice:
    """A cold cell is promoted because something is expected there, so it is spread rather than moved."""
    present = layout.entries.get(demand.cell)
    separator = how.separator or (present.separator if present else ":")
    if how.salts:
        return SaltChoice(how.by or "entity", tuple(how.salts), separator)
    if how.by == "child":
        return place(demand, layout.load, "child", CHILDREN, separator).choice
    limit = terms.target * layout.mean
    whole = move(demand, layout.load, separator)
    warm = demand.rate > SMALLEST_CELL * layout.mean
    if how.by is None and warm and whole.peak <= limit:
        return whole.choice
    ways = (how.by,) if how.by else terms.ways
    return (spread(demand, layout.load, ways, layout.mean, limit, separator) or whole).choice
