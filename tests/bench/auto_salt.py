"""Public files played through the real router, planner and `auto_salt` policy, on simulated time.

Each hour's mix of cells arrives for ten minutes at 6,000 events a second, on 12 partitions. The consumer can
read two fair shares from each partition. Each poll, every 15 s, samples 400 random events.
The settings are the defaults, and handovers are immediate. "One plan" is applied at the first backlog.

The ships are played twice. With no order to keep, all hours are played. To keep each ship in order, the hours
in which one ship alone exceeds a partition's capacity are left out, since no salt can divide a ship.
The earthquakes have no hours, so each five years are one period. The figures are deterministic.
"""

import argparse
import math
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import chain

from geowatch.cli.output import print_table
from tests.bench.datasets import has_public_data
from tests.support.playback import PARTITIONS, Playback, periods_of

HEADROOM = 2
DISTINCT_IDS = 3000
SETTLING_SECONDS = 600
METHODS = ("untouched", "one plan", "auto_salt")


def ships(by_ship):
    hours = periods_of("virginia_beach_ships", 13)
    if not by_ship:
        return list(map(without_entities, hours))
    return [hour for hour in hours if busiest_share(hour) < HEADROOM / PARTITIONS]


def without_entities(events):
    """Repeat the events under new ids. A few ids would not divide evenly, as those of real traffic do."""
    repeated = events * math.ceil(DISTINCT_IDS / len(events))
    return [event._replace(entity=None, event_id=str(number)) for number, event in enumerate(repeated)]


def busiest_share(events):
    return max(Counter(event.entity for event in events).values()) / len(events)


def earthquakes():
    years = periods_of("earthquakes", 4)
    return [list(chain(*years[first : first + 5])) for first in range(0, len(years) - 4, 5)]


CASES = {
    "ships, no order": (lambda: ships(by_ship=False), None),
    "ships, each in order": (lambda: ships(by_ship=True), "entity_id"),
    "Austin buses": (lambda: periods_of("austin_bus_positions", 13), "entity_id"),
    "earthquakes": (earthquakes, None),
}


def play(case, most_periods):
    """Return the table's rows, and which targets are met."""
    read, entity_field = CASES[case]
    periods, played = read()[:most_periods], []
    for method in METHODS:
        require = "entity" if entity_field else "none"
        played.append(Playback(method, headroom=HEADROOM, entity_field=entity_field, require=require))
        for events in periods:
            played[-1].play(events)
    rows = [
        (
            case,
            len(periods),
            run.method,
            f"{run.worst_lag:,.0f}",
            len(run.past),
            sum(len(past.cells) for past in run.past),
            f"{run.moved:.0%}",
        )
        for run in played
    ]
    return rows, {f"{case}: {target}": met for target, met in judged(case, *played).items()}


def judged(case, untouched, one_plan, auto):
    changed_at = [seconds for seconds, _ in auto.actions("apply", "remove")]
    if case == "earthquakes":
        return {"never acts": not changed_at}
    targets = {"never stops": not auto.stopped}
    if case == "Austin buses":
        settled = bool(changed_at) and max(changed_at) <= SETTLING_SECONDS and not auto.lag.any()
        return targets | {"settles in the first period, and then changes nothing": settled}
    return targets | {
        "worst lag at most a tenth of the untouched topic's": auto.worst_lag <= untouched.worst_lag / 10,
        "worst lag at most a third of one plan's": auto.worst_lag <= one_plan.worst_lag / 3,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="only the first eight periods of each file")
    most_periods = 8 if parser.parse_args().quick else None
    if not has_public_data():
        print("../shared/data is absent, and this benchmark needs its ships, buses and earthquakes.")
        return
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(play, CASES, [most_periods] * len(CASES)))
    columns = ["FILE", ">PERIODS", "METHOD", ">WORST LAG", ">VERSIONS", ">CELL CHANGES", ">TRAFFIC MOVED"]
    print_table(columns, [row for rows, _ in results for row in rows])
    print()
    for _, targets in results:
        for target, met in targets.items():
            print("met   " if met else "MISSED", target)


if __name__ == "__main__":
    main()
