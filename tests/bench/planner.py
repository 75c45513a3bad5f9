"""Plans made on the first half of each public file by time, and scored on the second.

Twelve partitions. Scoring sends every event through the real Router and partitioner. Beside each
`require` setting stands the textbook recipe: salts 0 to 3 on every cell above four times the mean cell.
Last, the time to attribute and plan 50,000 cells on 256 partitions. All but that time is deterministic.
"""

import argparse
import random
import time
from collections import Counter
from typing import NamedTuple

import h3

from geowatch.analysis.attribution.cells import attribute
from geowatch.analysis.attribution.sample import SampledRecord
from geowatch.analysis.planning.model import cv, peak
from geowatch.analysis.planning.planner import plan
from geowatch.cli.output import print_table
from geowatch.keys.partitioners import PARTITIONERS, murmur2_partition
from geowatch.routing import Entry, SaltedSet
from tests.bench.datasets import GENERATED, has_public_data
from tests.support.traffic import (
    EMPTY,
    MIDTOWN,
    applied,
    attributed,
    constraints,
    full_sample,
    halves,
    loads,
    routed,
)

NYC, AUSTIN, QUAKES = "nyc_taxi_pickups", "austin_bus_positions", "earthquakes"
CASES = [(NYC, 6), (NYC, 7), (AUSTIN, 6), (AUSTIN, 7), (QUAKES, 7)]
HIGHEST_CV = {(NYC, 6): 0.15, (NYC, 7): 0.15, (AUSTIN, 7): 0.20}
MIXED = {"murmur2": 0.6, "crc32": 0.4}


class Score(NamedTuple):
    changes: int
    predicted: float | None
    cv: float
    peak: float
    spread: float


def scored(name, resolution, salted, mix, predicted=None):
    records = routed(halves(name)[1], salted, resolution=resolution, mix=mix)
    spread = {entry.cell.encode() for entry in salted.entries if len(set(entry.salts)) > 1}
    share = sum(seen.key.partition(b":")[0] in spread for _, seen in records) / len(records)
    return Score(len(salted.entries), predicted, cv(loads(records)), peak(loads(records)), share)


def planned(name, resolution, mix=None, require="none"):
    traffic = attributed(routed(halves(name)[0], resolution=resolution, mix=mix))
    made = plan(
        traffic, EMPTY, constraints(require=require, entity_field="vehicle_id" if name == AUSTIN else None)
    )
    return scored(name, resolution, applied(made), mix, made.forecast.cv_after)


def textbook(name, resolution, mix=None):
    counts = Counter(h3.latlng_to_cell(event.lat, event.lon, resolution) for event in halves(name)[0])
    hot = [cell for cell, count in counts.items() if count > 4 * counts.total() / len(counts)]
    entries = tuple(Entry(topic="t", cell=cell, by="entity", salts=(0, 1, 2, 3)) for cell in hot)
    return scored(name, resolution, SaltedSet(topic="t", entries=entries), mix)


def many_cells(cells=50_000, partitions=256, records=160_000):
    """Every cell once, and the rest of the sample by Zipf's law."""
    chance = random.Random(4)
    ids = h3.grid_disk(h3.latlng_to_cell(*MIDTOWN, 9), int((cells / 3) ** 0.5) + 1)[:cells]
    known = {cell: (murmur2_partition(cell.encode(), partitions), h3.cell_to_latlng(cell)) for cell in ids}
    drawn = ids + chance.choices(ids, [1 / rank for rank in range(1, cells + 1)], k=records - cells)
    chance.shuffle(drawn)
    seen = [SampledRecord(cell.encode(), known[cell][1], f"bus-{chance.randrange(20_000)}") for cell in drawn]
    return full_sample(
        [(known[cell][0], record) for cell, record in zip(drawn, seen, strict=True)], partitions
    )


def row(name, resolution, hashing, method, score):
    figures = [None if figure is None else f"{figure:.2f}" for figure in score[1:4]]
    return [name, resolution, hashing, method, score.changes, *figures, f"{score.spread:.0%}"]


def quality(mixes):
    rows, targets = [], {}
    for name, resolution in CASES if has_public_data() else [(GENERATED, 7)]:
        for hashing, mix in mixes.items():
            best, usual = planned(name, resolution, mix), textbook(name, resolution, mix)
            methods = {
                "untouched": scored(name, resolution, EMPTY, mix),
                "textbook": usual,
                "require none": best,
            }
            if hashing == "murmur2":
                methods |= {
                    f"require {kept}": planned(name, resolution, mix, kept) for kept in ("entity", "cell")
                }
            rows += [row(name, resolution, hashing, *method) for method in methods.items()]
            targets |= judged(name, resolution, hashing, best, usual)
    columns = ["FILE", ">RES", "HASH", "METHOD", ">CHANGES", ">PREDICTED", ">CV", ">PEAK", ">SPREAD"]
    print_table(columns, rows)
    return targets


def judged(name, resolution, hashing, best, usual):
    case = f"{name} {resolution} {hashing}"
    if name == QUAKES:
        return {f"{case}: empty plan": best.changes == 0}
    if (name, resolution) not in HIGHEST_CV:
        return {}
    if hashing == "60/40":
        return {f"{case}: within 0.1 of the prediction": abs(best.cv - best.predicted) <= 0.1}
    highest = HIGHEST_CV[name, resolution]
    targets = {f"{case}: CV at most {highest}": best.cv <= highest}
    if resolution == 7:
        targets[f"{case}: spreads no more than the textbook"] = best.spread <= usual.spread
    return targets


def speed():
    sample = many_cells()
    began, cpu = time.perf_counter(), time.process_time()
    traffic = attribute(sample)
    made = plan(traffic, EMPTY, constraints(entity_field="vehicle_id"))
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    print(f"\n{len(traffic.cells):,} cells on 256 partitions: {seconds:.2f} s ({cpu:.2f} s of CPU).")
    print(made.summary)
    return {"50,000 cells on 256 partitions in under 2 s": seconds < 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="murmur2 only")
    names = ["murmur2"] if parser.parse_args().quick else PARTITIONERS
    mixes = {name: {name: 1} for name in names} | ({"60/40": MIXED} if len(names) > 1 else {})
    targets = quality(mixes) | speed()
    print()
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)


if __name__ == "__main__":
    main()
