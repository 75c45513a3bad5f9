"""What a plan does, and why salting falls short where it does, as sentences."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.planning.constraints import Constraints
from geowatch.analysis.planning.loads import PartitionLoads
from geowatch.api.plan import Plan
from geowatch.spatial.grids import GRIDS
from geowatch.text import counted, printable

CANNOT_HELP = "Salting cannot help this topic."
NO_PARTITIONER = (
    "No known partitioner (murmur2, CRC32, FNV-1a) puts these keys where they were seen, so nothing can be "
    "predicted. The producers may choose partitions themselves, or use no key hash, as kafka-go by default."
)
_VERBS = {"move": "move", "split": "split", "entity": "spread"}


def describe(plan: Plan) -> str:
    kinds = Counter(_VERBS[entry.kind] for entry in plan.changes)
    kinds["demote"] = len(plan.removals)
    verbs = [verb for verb in (*_VERBS.values(), "demote") if kinds[verb]]
    what = ", ".join(f"{verb} {counted(kinds[verb], 'cell')}" for verb in verbs).capitalize() or "No change"
    if plan.peak_before is None or plan.peak_after is None:
        return f"{what}. The effect cannot be predicted."
    return (
        f"{what}: the busiest partition goes from {plan.peak_before:.2f}× to {plan.peak_after:.2f}× the "
        f"mean, and skew (CV) from {plan.cv_before:.2f} to {plan.cv_after:.2f}."
    )


def not_cells(traffic: Attribution) -> Iterator[str]:
    yield "The keys are not cells, and the salted set changes only the keys of cells."
    sample, by_key = traffic.sample, traffic.by_key
    for number in by_key.busiest(1) if by_key else ():
        key, times = sample.keys[number], (by_key.rate[number] if by_key else 0) / sample.rates.mean()
        if key is None:
            yield "The largest part of the traffic has no key, so the producers choose its partitions."
        elif times > 1:
            yield f"The key {printable(key, 60)} alone sends {times:.1f}× a partition's fair share."
    yield "Try another key, such as the cell, or entity and time window: `geowatch advise` compares them."


def shortfall(layout: PartitionLoads, terms: Constraints, capped: bool) -> Iterator[str]:
    """Why the busiest partition stays above the target, and what would bring it down."""
    worst, limit = int(layout.load.argmax()), terms.target * layout.mean
    if capped:
        yield f"A plan holds at most {counted(terms.max_changes, 'change')}: apply it, then plan again."
        return
    cells = layout.tenants(worst)
    if not cells or layout.footprint(cells[0])[worst] < 0.1 * layout.load[worst]:
        yield _without_a_cell(layout, worst)
        return
    demand = layout.demand(cells[0])
    entry = layout.entries.get(demand.cell)
    times = f"{demand.cell} sends {demand.rate / layout.mean:.1f}× a partition's fair share"
    if entry is not None and entry.pinned(terms.now):
        yield f"Cell {times}, and is pinned until {entry.pinned_until:%Y-%m-%d %H:%M} UTC."
    elif demand.cell in layout.unforeseen:
        yield (
            f"The producers divide cell {demand.cell} otherwise than a replay of its events does, so new "
            "salts cannot be predicted. Set the stream's entity_field to the id that they give the router."
        )
    elif terms.entity_field and demand.largest_entity > limit:
        alone = demand.largest_entity / layout.mean
        yield (
            f"One {terms.entity_field} in cell {demand.cell} sends {alone:.1f}× a partition's fair share, "
            "and no salt divides an entity. Slow it at its source, or key by entity and time window."
        )
    elif not terms.ways:
        yield f'Cell {times}, and require = "{terms.require}" allows only moves. {_loosen(terms)}'
        yield _finer(layout.traffic)
    else:
        yield f"Cell {times}, and its traffic comes in too few pieces to fill the partitions evenly."
        yield _finer(layout.traffic)


def _loosen(terms: Constraints) -> str:
    if terms.require == "entity":
        return "Set the stream's entity_field, so that cells can be spread by entity."
    if terms.entity_field is None:
        return 'With require = "none" it could be split, keeping each sub-area in order.'
    return 'With require = "entity" it could be spread, keeping each entity in order.'


def _finer(traffic: Attribution) -> str:
    grid = GRIDS[traffic.grid or "h3"]
    if traffic.size is None or traffic.size + 1 not in grid.sizes:
        return "Another key would divide the traffic better: `geowatch advise` compares them."
    return (
        f"Keys at {grid.size_name} {traffic.size + 1} would divide the traffic more finely: "
        "`geowatch advise` compares sizes."
    )


def _without_a_cell(layout: PartitionLoads, partition: int) -> str:
    sample = layout.traffic.sample
    here = sample.partition == partition
    if not here.any():
        return (
            f"Partition {partition} has not been sampled yet: plan again, or raise sampler.bytes_per_second."
        )
    if np.average(layout.traffic.cell[here] < 0, weights=sample.weight[here]) > 0.1:
        return f"Partition {partition} is loaded by records whose keys are not cells, which no salt can move."
    return f"No cell stands out on partition {partition}, so there is nothing to move: look at its producers."


def too_few_partitions(layout: PartitionLoads, capacity: float | None) -> str | None:
    """`capacity` is the most that a consumer was seen to take from a partition on which it falls behind."""
    if capacity is None or not 0 < capacity < layout.mean:
        return None
    needed = math.ceil(1.2 * layout.mean * len(layout.load) / capacity)
    return (
        f"Even spread evenly, each partition gets {layout.mean:,.0f} records a second, and consumers keep up "
        f"with about {capacity:,.0f}. There are too few partitions: {needed} would do, or faster consumers."
    )
