"""Predicts the effect of changes that a user asks for, and chooses any salts that they leave open."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import h3
import numpy as np

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.planning.advice import NO_PARTITIONER, describe, not_cells
from geowatch.analysis.planning.loads import SMALLEST_CELL, CellTraffic, Hashing, PartitionLoads, SaltChoice
from geowatch.analysis.planning.model import Constraints, Effect, Forecast, PlanResult
from geowatch.analysis.planning.search import move, place, spread
from geowatch.api.salting import Crowd, Promotion
from geowatch.errors import BadInput, Conflict, Unavailable
from geowatch.keys.salted import CHILDREN, Entry, SaltedSet
from geowatch.spatial.grids import GRIDS

_ASSUMED = "No key has been sampled, so salts are placed for murmur2: if that is wrong, set `partitioner`."


@dataclass(frozen=True)
class RequestedChanges:
    entries: Sequence[Entry] = ()
    promote: Mapping[str, Promotion] = field(default_factory=dict)
    removals: Sequence[str] = ()
    crowd: Crowd | None = None
    resolution: int | None = None
    """The resolution of a crowd's cells, if no key has been sampled."""


def preview(
    traffic: Attribution, current: SaltedSet, constraints: Constraints, requested: RequestedChanges
) -> PlanResult:
    hashing = Hashing.of(traffic, constraints.rekeyed)
    objection = _objection(traffic, hashing)
    if objection and (requested.crowd or any(not how.salts for how in requested.promote.values())):
        raise Conflict(f"Salts cannot be chosen for this topic. {objection}")
    loads = PartitionLoads(traffic, hashing or Hashing({"murmur2": 1}, constraints.rekeyed), current)
    promote = {
        cell: _keep_salts_when_pinning(loads.entries.get(cell), how)
        for cell, how in requested.promote.items()
    }
    if crowd := requested.crowd:
        cells = _crowd_cells(traffic, crowd, requested.resolution)
        for cell in cells:
            loads.expect(cell, crowd.rate / len(cells))
            promote.setdefault(cell, Promotion(pinned_until=crowd.pinned_until))
    before = loads.copy()
    for cell in requested.removals:
        loads.route(cell, None)
    for entry in requested.entries:
        loads.route(entry.cell, SaltChoice.of(entry))
    changes = [*requested.entries, *_new_entries(loads, constraints, promote)]
    if objection or not (len(traffic.sample) or (crowd and not traffic.sample.rates.any())):
        forecast, effect = Forecast.unknown(traffic), Effect()
    else:
        forecast = Forecast.of(loads, before.load, changes, requested.removals)
        effect = Effect.of(before, constraints, changes, requested.removals)
    summary = describe(changes, requested.removals, forecast)
    if crowd and forecast.rates_after:
        summary += " The figures include the crowd."
    advice = [objection] if objection else [_ASSUMED] if promote and hashing is None else []
    return PlanResult(forecast, summary, None, advice, changes, list(requested.removals), effect)


def _keep_salts_when_pinning(entry: Entry | None, how: Promotion) -> Promotion:
    """Keep the salts of a cell that is only being pinned. New salts would break its order."""
    if entry is None or how.pinned_until is None or how.by or how.salts or how.separator:
        return how
    return Promotion(by=entry.by, salts=list(entry.salts), pinned_until=how.pinned_until, why=how.why)


def _objection(traffic: Attribution, hashing: Hashing | None) -> str | None:
    if not len(traffic.sample):
        return None
    if traffic.source != "key":
        return next(not_cells(traffic))
    return NO_PARTITIONER if hashing is None else None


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


def _new_entries(
    loads: PartitionLoads, constraints: Constraints, promote: Mapping[str, Promotion]
) -> Iterator[Entry]:
    for cell in promote:
        loads.put(cell, np.zeros(len(loads.load)))
    # Given salts come first, so that the chosen ones can avoid their partitions.
    for cell in sorted(
        promote, key=lambda cell: (not promote[cell].salts, -loads.cell_traffic(cell).rate, cell)
    ):
        how = promote[cell]
        choice = _choice(loads, constraints, loads.cell_traffic(cell), how)
        yield loads.entry(cell, choice, how.pinned_until, how.why)
        loads.route(cell, choice)


def _choice(
    loads: PartitionLoads, constraints: Constraints, cell_traffic: CellTraffic, how: Promotion
) -> SaltChoice:
    """Choose the salts. A user salts a quiet cell because traffic is expected, so it gets several."""
    present = loads.entries.get(cell_traffic.cell)
    separator = how.separator or (present.separator if present else ":")
    if how.salts:
        return SaltChoice(how.by or "entity", tuple(how.salts), separator)
    if how.by == "child":
        return place(cell_traffic, loads.load, "child", CHILDREN, separator).choice
    limit = constraints.target * loads.mean
    whole = move(cell_traffic, loads.load, separator)
    warm = cell_traffic.rate > SMALLEST_CELL * loads.mean
    if how.by is None and warm and whole.peak <= limit:
        return whole.choice
    ways = (how.by,) if how.by else constraints.ways
    return (spread(cell_traffic, loads.load, ways, loads.mean, limit, separator) or whole).choice
