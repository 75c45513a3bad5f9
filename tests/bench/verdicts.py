"""The verdicts' accuracy: `python -m tests.bench.verdicts [--quick] [--seed N] [--explain]`.

It draws 1,000 groups with mixed habits, half of them with a fault, as ten simulated clusters. The real
monitor watches each for 65 minutes at its default settings, and promtool runs the shipped alerts on its
metrics. `tests/support/simulated_fleet.py` has the model. A fault has the right cause if the group shows
that cause at the end.
"""

import argparse
import asyncio
import logging
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tests.support.simulated_fleet import COMMIT_INTERVALS, GROUP_FAULTS, TOPIC_FAULTS, Fleet, wrong_alerts


def run_cluster(seed, groups):
    logging.disable(logging.WARNING)
    fleet = asyncio.run(Fleet(seed, groups).run())
    with tempfile.TemporaryDirectory() as directory:
        return (
            fleet.drawn_topics,
            fleet.drawn_groups,
            *wrong_alerts(fleet.drawn_groups, fleet.series, Path(directory)),
        )


def report(target, measured, met):
    print(f"{'met   ' if met else 'MISSED'}  {target}: {measured}")


def print_detection(title, groups_by_name):
    print(f"\n{title:20} faults  right  median s  95th s")
    for name, groups in groups_by_name.items():
        if seconds := [group.detection_seconds for group in groups if group.detection_seconds is not None]:
            right = sum(group.final_cause == group.fault for group in groups)
            median, slow = np.percentile(seconds, [50, 95])
            print(f"{name!s:20} {len(groups):6} {right:6} {median:9.0f} {slow:7.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one cluster of 50 groups")
    parser.add_argument("--seed", type=int, default=0, help="the first cluster's seed")
    parser.add_argument("--clusters", type=int, default=10, help="how many clusters of 100 groups")
    parser.add_argument("--explain", action="store_true", help="print each group that was judged wrongly")
    options = parser.parse_args()
    sizes = [50] if options.quick else [100] * options.clusters
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(run_cluster, range(options.seed, options.seed + len(sizes)), sizes))
    groups = [group for _, drawn, _, _ in results for group in drawn]
    paged = {name for *_, names, _ in results for name in names}
    silent = {name for *_, names in results for name in names}
    healthy, faulty = [g for g in groups if not g.fault], [g for g in groups if g.fault]
    critical = {group.name for group in healthy if group.ever_critical}
    wrong = {group.name for group in faulty if group.final_cause != group.fault}

    report("no healthy group is ever critical", f"{len(critical)} of {len(healthy)}", not critical)
    right = len(faulty) - len(wrong)
    report("99% of faults get the right cause", f"{right} of {len(faulty)}", right >= 0.99 * len(faulty))
    report("the rules page for no healthy group", f"{len(paged)} of {len(healthy)}", not paged)
    report("the rules alert for every fault", f"{len(faulty) - len(silent)} of {len(faulty)}", not silent)
    faults = (*GROUP_FAULTS, *TOPIC_FAULTS)
    print_detection(
        "cause", {"all": faulty} | {name: [g for g in faulty if g.fault == name] for name in faults}
    )
    by_interval = {every: [g for g in faulty if g.commit_interval == every] for every in COMMIT_INTERVALS}
    print_detection("commit interval, s", by_interval)
    for topics, drawn, _, _ in results if options.explain else ():
        for group in drawn:
            if group.name in critical | wrong | paged | silent:
                print(f"\n{group}\n{topics[group.topic]}\n{[state[:3] for state in group.states]}")


if __name__ == "__main__":
    main()
