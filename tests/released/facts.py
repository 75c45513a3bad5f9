"""Reads, writes and compares the descriptions in frozen/.

A description has one fact on each line: `subject | kind | value`. The kind says which changes are
compatible. New facts are always allowed. To pin a new release, run this folder's tests on that release
with `FREEZE_RELEASE=1`. Never do that to make a failing test pass.
"""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
FROZEN = Path(__file__).with_name("frozen")
FREEZING = os.environ.get("FREEZE_RELEASE") == "1"

COMPATIBLE = {
    "is": lambda old, new: new == old,
    "default": lambda old, new: new == old,
    "has": lambda old, new: set(old.split()) <= set(new.split()),
    "order": lambda old, new: new.split()[: len(old.split())] == old.split(),
    "requires": lambda old, new: set(new.split()) <= set(old.split()),
    "min": lambda old, new: float(new) <= float(old),
    "max": lambda old, new: float(new) >= float(old),
}
# These kinds are restrictions, so a fact of such a kind may disappear.
RESTRICTIONS = ("requires", "min", "max")


VERDICT_EXIT_CODES = {
    "healthy": 0,
    "draining": 1,
    "behind": 1,
    "slow_consumer": 1,
    "under_scaled": 2,
    "skewed": 2,
    "stalled": 2,
    "stopped": 2,
    "unknown": 3,
}


def words(values):
    return " ".join(sorted(map(str, values)))


def read(name):
    """The frozen facts, as `{(subject, kind): value}`."""
    lines = (FROZEN / f"{name}.txt").read_text().splitlines()
    rows = ([part.strip() for part in line.split("|", 2)] for line in lines)
    return {(subject, kind): value for subject, kind, value in rows}


def broken(frozen, current):
    """One line for each frozen fact that no longer holds."""
    problems = []
    for (subject, kind), old in frozen.items():
        new = current.get((subject, kind))
        if new is None and kind not in RESTRICTIONS:
            problems.append(f"{subject} | {kind} | {old}: missing")
        elif new is not None and not COMPATIBLE[kind](old, new):
            problems.append(f"{subject} | {kind} | {old}: now {new}")
    return problems


def assert_compatible(name, current):
    if FREEZING:
        lines = (f"{subject} | {kind} | {value}".rstrip() for (subject, kind), value in current.items())
        (FROZEN / f"{name}.txt").write_text("\n".join(lines) + "\n")
    frozen = read(name)
    assert frozen, f"frozen/{name}.txt is empty"
    problems = broken(frozen, current)
    assert not problems, "Incompatible with the release:\n" + "\n".join(problems)


def source_text():
    paths = (path for package in ("geowatch", "exporter") for path in (ROOT / package).rglob("*.py"))
    return "\n".join(path.read_text() for path in paths)
