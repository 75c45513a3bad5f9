"""Says in sentences what a plan does, and why salting is not enough if it is not."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.planning.loads import PartitionLoads
from geowatch.analysis.planning.model import Constraints, Forecast
from geowatch.api.plan import Balance
from geowatch.keys.salted import Entry
from geowatch.spatial.grids import GRIDS
from geowatch.text import counted, printable

CANNOT_HELP = "Salting cannot help this topic."
NO_PARTITIONER = (
    "No known partitioner (murmur2, CRC32, FNV-1a) puts these keys where they were seen, so nothing can be "
    "predicted. The producers may choose partitions themselves, or use no key hash, as kafka-go by default."
)
VALIDATOR_LATE = "The validator is behind on its input, so the sample may miss part of the traffic."
_ACTIONS = {
    "move": "move {}",
    "split": "split {}",
    "entity": "salt {} by entity",
    "removal": "remove the salts of {}",
}


def unit(balance: Balance) -> str:
    return " in bytes" if balance == "bytes" else ""


def describe(
    changes: Sequence[Entry], removals: Sequence[str], forecast: Forecast, balance: Balance = "records"
) -> str:
    kinds: Counter[str] = Counter(entry.kind for entry in changes)
    kinds["removal"] = len(removals)
    actions = [
        action.format(counted(kinds[kind], "cell")) for kind, action in _ACTIONS.items() if kinds[kind]
    ]
    what = ", ".join(actions).capitalize() or "No change"
    if forecast.peak_before is None or forecast.peak_after is None:
        return f"{what}. The effect cannot be predicted."
    return (
        f"{what}: the busiest partition goes from {forecast.peak_before:.2f}× to {forecast.peak_after:.2f}× "
        f"the mean{unit(balance)}, and skew (CV) from {forecast.cv_before:.2f} to {forecast.cv_after:.2f}."
    )


def sparing(partitions: Sequence[int], *, uneven: bool) -> str:
    numbers = ", ".join(map(str, partitions[:6])) + (", …" if len(partitions) > 6 else "")
    subject = f"Partitions {numbers} get" if len(partitions) > 1 else f"Partition {numbers} gets"
    later = " When it is, plan again for an even load." if uneven else ""
    return f"{subject} less than a fair share of new traffic, so that the backlog is read sooner.{later}"


def not_cells(traffic: Attribution) -> Iterator[str]:
    yield "The keys are not cells, and the salted set changes only the keys of cells."
    sample, by_key = traffic.sample, traffic.by_key
    if by_key and (busiest := by_key.busiest(1)):
        key, times = sample.keys[busiest[0]], by_key.rate[busiest[0]] / sample.rates.mean()
        if key is None:
            yield "The largest part of the traffic has no key, so the producers choose its partitions."
        elif times > 1:
            yield f"The key {printable(key, 60)} alone sends {times:.1f}× a partition's fair share."
    yield "Try another key, such as the cell, or entity and time window: `geowatch advise` compares them."


def shortfall(loads: PartitionLoads, constraints: Constraints, capped: bool) -> Iterator[str]:
    """Say why the busiest partition stays above the target, and what would bring it down."""
    worst, limit = int(loads.load.argmax()), constraints.target * loads.mean
    if capped:
        yield f"A plan holds at most {counted(constraints.max_changes, 'change')}: apply it, then plan again."
        return
    cells = loads.cells_on(worst)
    if not cells or loads.cell_load(cells[0])[worst] < 0.1 * loads.load[worst]:
        yield _without_a_cell(loads, worst)
        return
    cell_traffic = loads.cell_traffic(cells[0])
    entry = loads.entries.get(cell_traffic.cell)
    times = f"{cell_traffic.cell} sends {cell_traffic.rate / loads.mean:.1f}× a partition's fair share"
    if entry is not None and entry.pinned(constraints.now):
        yield f"Cell {times}, and is pinned until {entry.pinned_until:%Y-%m-%d %H:%M} UTC."
    elif cell_traffic.cell in loads.unpredictable:
        yield (
            f"Producers do not salt cell {cell_traffic.cell} by the expected entity, so the effect of new "
            "salts cannot be predicted. Set the stream's entity_field to the id that they give the router."
        )
    elif constraints.ways and cell_traffic.anonymous.mean() > 0.5:
        yield (
            f"Cell {times}, and its events have neither an entity nor an id, so the validator cannot salt it "
            "by entity. Set the stream's entity_field or validator.id_field to a field that they have."
        )
    elif constraints.entity_field and cell_traffic.largest_entity > limit:
        alone = cell_traffic.largest_entity / loads.mean
        yield (
            f"One {constraints.entity_field} in cell {cell_traffic.cell} sends {alone:.1f}× a "
            "partition's fair share, and no salt divides an entity. "
            "Slow it at its source, or key by entity and time window."
        )
    elif not constraints.ways:
        yield f'Cell {times}, and require = "{constraints.require}" allows only moves. ' + _relax_require(
            constraints
        )
        yield _finer(loads.traffic)
    else:
        yield f"Cell {times}, and its traffic comes in too few pieces to fill the partitions evenly."
        yield _finer(loads.traffic)


def _relax_require(constraints: Constraints) -> str:
    if constraints.require == "entity":
        return "Set the stream's entity_field, so that cells can be salted by entity."
    if constraints.entity_field is None:
        return 'With require = "none" it could be split, keeping each sub-area in order.'
    return 'With require = "entity" it could be salted by entity, keeping each entity in order.'


def _finer(traffic: Attribution) -> str:
    grid = GRIDS[traffic.grid or "h3"]
    if traffic.size is None or traffic.size + 1 not in grid.sizes:
        return "Another key would divide the traffic better: `geowatch advise` compares them."
    return f"Keys at {grid.size_name} {traffic.size + 1} would divide the traffic more finely: " + (
        "validator.key_resolution sets them." if grid.name == "h3" else "`geowatch advise` compares sizes."
    )


def _without_a_cell(loads: PartitionLoads, partition: int) -> str:
    sample = loads.traffic.sample
    here = sample.partition == partition
    if not here.any():
        return (
            f"Partition {partition} has not been sampled yet: plan again, or raise sampler.bytes_per_second."
        )
    if np.average(loads.traffic.cell[here] < 0, weights=sample.weight[here]) > 0.1:
        return f"Partition {partition} is loaded by records whose keys are not cells, which no salt can move."
    return f"No cell stands out on partition {partition}, so there is nothing to move: look at its producers."


def too_few_partitions(loads: PartitionLoads, constraints: Constraints) -> str | None:
    """Partitions cannot be removed again, so a burst that has ended does not count."""
    capacity, count, sustained = constraints.capacity, len(loads.load), constraints.sustained_rate
    mean = loads.mean if sustained is None else min(loads.mean, sustained / count)
    if capacity is None or not 0 < capacity < mean:
        return None
    needed = math.ceil(1.2 * mean * count / capacity)
    return (
        f"Even with no skew, each partition gets {mean:,.0f} records a second, and consumers keep up "
        f"with about {capacity:,.0f}. There are too few partitions: {needed} would do, or faster consumers."
    )
