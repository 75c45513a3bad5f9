"""Plays traffic through the real router, planner and `auto_salt` policy, with a simulated clock and consumer.

Traffic is a list of periods, each a mix of events that arrives at a steady rate. The consumer has one
reader for each partition. Each poll gives the planner a fresh random sample, as the sampler would.
"""

import csv
import gzip
import random
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby

import numpy as np

from exporter.salting.editor import Edit, Signature, draft
from geowatch.analysis.attribution.cells import attribute
from geowatch.analysis.attribution.sample import fetch_of, pool
from geowatch.analysis.planning.auto import AUTHOR, Memory, PastChange, Situation, decide
from geowatch.analysis.planning.backlog import GroupBacklog
from geowatch.analysis.planning.model import Constraints
from geowatch.analysis.planning.planner import plan
from geowatch.config.salting import PlannerSettings
from tests.support.machine import data
from tests.support.traffic import EMPTY, START, Event, loads, routed

PARTITIONS = 12
WINDOW = 60
USUAL_WAIT = 5


def periods_of(name, digits):
    """A public file's events, grouped by the first digits of their time: 13 for hours, 4 for years."""
    with gzip.open(data(f"events/{name}.csv.gz"), "rt") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["ts"])
    events = [Event(float(r["lat"]), float(r["lon"]), r.get("entity_id"), str(n)) for n, r in enumerate(rows)]
    periods = groupby(zip(rows, events, strict=True), key=lambda pair: pair[0]["ts"][:digits])
    return [[event for _, event in pairs] for _, pairs in periods]


@dataclass
class Playback:
    """`method` is `untouched`, `one plan` (at the first backlog) or `auto_salt`."""

    method: str = "auto_salt"
    rate: float = 6000
    headroom: float = 1.5
    """A reader's capacity, as a multiple of a fair share."""
    entity_field: str | None = "entity_id"
    require: str = "none"
    settings: PlannerSettings = field(default_factory=PlannerSettings)
    followed: bool = True
    sees_entities: bool = True
    validator_late: bool = False
    stuck_groups: tuple = ()
    poll: int = 15
    sampled_a_poll: int = 400

    def __post_init__(self):
        self.now, self.current, self.past = START, EMPTY, []
        self.lag, self.worst_lag = np.zeros(PARTITIONS), 0.0
        self.decisions = []
        """Each with its time in seconds from the start."""
        self.stopped = False
        self._memory, self._polls, self._chance = (
            Memory(),
            deque(maxlen=WINDOW // self.poll),
            random.Random(7),
        )
        self._measured_capacity = None

    @property
    def moved(self):
        return sum(change.moved_share for change in self.past)

    def play(self, events, seconds=600):
        version = None
        for _ in range(seconds // self.poll):
            if version != self.current.version:
                version, records = (
                    self.current.version,
                    routed(events, self.current if self.followed else EMPTY),
                )
                rates = loads(records) / len(records) * self.rate
            self._consume(rates)
            if self.method == "auto_salt" or (self.method == "one plan" and not self.past):
                self._sample(records, rates)
                self._act()
        return self

    def actions(self, *wanted):
        return [(seconds, decision) for seconds, decision in self.decisions if decision.action in wanted]

    def store(self, changes=(), removals=(), who="oncall", moved_share=0.0):
        when = datetime.fromtimestamp(self.now, UTC)
        salted = draft(self.current, Edit(changes, removals, PARTITIONS), Signature(who, when, None))
        self.current = salted.model_copy(update={"version": salted.version + 1})
        cells = frozenset([*removals, *(entry.cell for entry in changes)])
        self.past.insert(0, PastChange(self.now, who == AUTHOR, cells, moved_share))

    def _consume(self, rates):
        self.now += self.poll
        capacity = self.headroom * self.rate / PARTITIONS
        self.lag = np.maximum(self.lag + (rates - capacity) * self.poll, 0)
        self.worst_lag = max(self.worst_lag, self.lag.sum())
        self._late = np.where(self.lag > USUAL_WAIT * capacity, self.lag, 0)
        if self._late.any():
            self._measured_capacity = np.full(PARTITIONS, capacity)

    def _sample(self, records, rates):
        runs = [[] for _ in rates]
        for partition, record in self._chance.choices(records, k=self.sampled_a_poll):
            runs[partition].append(record if self.sees_entities else record._replace(entity=None))
        fetches = [
            fetch_of(n, self.now - self.poll, rates[n] * self.poll, run, 7) for n, run in enumerate(runs)
        ]
        self._polls.append((rates, fetches))

    def _act(self):
        if self.stopped:
            return
        rates, seconds = np.mean([rates for rates, _ in self._polls], axis=0), len(self._polls) * self.poll
        fetches = [fetch for _, fetches in self._polls for fetch in fetches]
        traffic = attribute(pool(fetches, rates, self.now - seconds, seconds), "h3", {"murmur2": 1})
        constraints = Constraints(
            datetime.fromtimestamp(self.now, UTC),
            require=self.require,
            entity_field=self.entity_field,
            hold=WINDOW,
            groups=[GroupBacklog("dispatch", self._late, np.arange(PARTITIONS), self._measured_capacity)],
        )
        result = None
        if self.method == "auto_salt":
            situation = Situation(
                traffic, self.current, constraints, self.past, self.validator_late, self.stuck_groups
            )
            decision, self._memory = decide(situation, self._memory, self.settings)
            if decision:
                self.decisions.append((self.now - START, decision))
                result, self.stopped = decision.result, decision.action == "stop"
        elif self._late.any() and seconds == WINDOW:
            result = plan(traffic, self.current, constraints)
        if result and (result.changes or result.removals):
            self.store(result.changes, result.removals, AUTHOR, result.effect.moved_share)
