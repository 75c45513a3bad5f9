"""The handover's state machine, in a seeded model of workers, topics and a consumer."""

import random
from collections import defaultdict

import pytest

from exporter.validator.handover.protocol import Awaited, Goal, GroupPositions, HandoverState, Marker, Version
from exporter.validator.handover.versions import version_of
from geowatch.keys.salted import Entry, SaltedSet

CELLS, INPUTS, OUTPUTS, TIMEOUT = 5, 3, 4, 60
OLD, NEW = Version(1, 11), Version(2, 22)


class Model:
    """Every cell comes through every input partition. A version gives each cell an output partition."""

    def __init__(self, seed, ordered=True):
        self.random, self.ordered, self.now = random.Random(seed), ordered, 0
        self.versions = [[self.random.randrange(OUTPUTS) for _ in range(CELLS)]]
        self.inputs, self.outputs = [[] for _ in range(INPUTS)], [[] for _ in range(OUTPUTS)]
        self.commits = [(0, Marker(Version(0, 0)).encode())] * INPUTS
        self.states, self.known = [None] * INPUTS, [0] * INPUTS
        self.read, self.committed, self.stopped = [0] * OUTPUTS, [0] * OUTPUTS, False
        self.requested, self.progress = None, None
        self.delivered, self.phases, self.crashes = {}, set(), True

    def produce(self):
        self.inputs[self.random.randrange(INPUTS)].append(self.random.randrange(CELLS))

    def change(self):
        routes = list(self.versions[-1])
        routes[self.random.randrange(CELLS)] = self.random.randrange(OUTPUTS)
        is_undo = len(self.versions) > 1 and self.random.random() < 0.3
        self.versions.append(self.versions[-2] if is_undo else routes)

    def stop_or_start(self):
        self.stopped = not self.stopped

    def consume(self):
        partition = self.random.randrange(OUTPUTS)
        if not self.stopped and self.read[partition] < len(self.outputs[partition]):
            self.delivered.setdefault(self.outputs[partition][self.read[partition]])
            self.read[partition] += 1
        if self.random.random() < 0.5:
            self.committed[partition] = self.read[partition]

    def look(self):
        """An answer arrives one look after it was read, so workers often see an old one."""
        self.progress = self.requested
        ends = dict(enumerate(map(len, self.outputs)))
        self.requested = GroupPositions(self.now, ends, {"group": dict(enumerate(self.committed))})

    def crashed(self, partition):
        if self.crashes and self.random.random() < 0.03:
            self.states[partition] = None
        return self.states[partition] is None

    def work(self):
        partition = self.random.randrange(INPUTS)
        offset, metadata = self.commits[partition]
        if self.states[partition] is None or self.random.random() < 0.3:
            self.known[partition] = len(self.versions) - 1
        newest = Version(self.known[partition], 0)
        state = self.states[partition] or HandoverState.resumed(Marker.decode(metadata), newest, self.now)
        old = self.versions[state.marker.version.number]
        leaves = frozenset(old[cell] for cell in self.changed(state, newest) if self.ordered)
        state = self.states[partition] = state.advance(Goal(newest, leaves), self.progress, self.now, TIMEOUT)
        self.phases.add(state.marker.phase)
        assert not state.marker.holding or self.now - state.marker.since <= TIMEOUT
        if self.crashed(partition):
            return
        self.commits[partition] = offset, state.marker.encode()
        if state.marker.releasing and self.random.random() < 0.3:
            self.states[partition] = state.released(self.now)
        elif not state.paused:
            self.write(partition, state, newest)

    def changed(self, state, newest):
        old, new = self.versions[state.marker.version.number], self.versions[newest.number]
        return [cell for cell in range(CELLS) if old[cell] != new[cell]]

    def write(self, partition, state, newest):
        start, metadata = self.commits[partition]
        cells = self.inputs[partition][start : start + 4]
        if cells and state.guards:
            held = next((i for i, cell in enumerate(cells) if cell in self.changed(state, newest)), None)
            self.states[partition], cells = state.polled(held is not None, self.now), cells[:held]
        for offset, cell in enumerate(cells, start):
            self.outputs[self.versions[state.marker.version.number][cell]].append((partition, cell, offset))
            if self.crashed(partition):
                return
        self.commits[partition] = start + len(cells), metadata

    def run(self, steps, **weights):
        for action in self.random.choices(list(weights), list(weights.values()), k=steps):
            self.now += 0.25
            getattr(self, action)()

    def play(self):
        self.run(2500, produce=20, consume=35, work=25, look=10, change=0.7, stop_or_start=0.3)
        self.stopped = self.crashes = False
        self.run(4000, consume=60, work=25, look=15)
        return self

    def out_of_order(self):
        latest, count = defaultdict(int), 0
        for partition, cell, offset in self.delivered:
            count += offset < latest[partition, cell]
            latest[partition, cell] = max(latest[partition, cell], offset)
        return count


@pytest.mark.slow
def test_no_event_is_lost_or_overtaken_and_every_partition_reaches_the_newest_version():
    phases = set()
    for seed in range(40):
        model = Model(seed).play()
        assert (seed, model.out_of_order(), len(model.delivered)) == (seed, 0, sum(map(len, model.inputs)))
        assert {Marker.decode(text) for _, text in model.commits} == {
            Marker(Version(len(model.versions) - 1, 0))
        }
        phases |= model.phases
    assert phases == {None, "waiting", "holding", "releasing", "abandoned"}


def test_the_model_shows_overtaking_when_nothing_is_held():
    assert all(Model(seed, ordered=False).play().out_of_order() for seed in range(3))


def progress(started, end, read):
    return GroupPositions(started, {0: end, 1: 500}, {"dispatch": {0: read, 1: 0}})


def holding(goal):
    return HandoverState(Marker(OLD), 0).advance(goal, None, 10, TIMEOUT).polled(True, 10)


def test_the_fence_is_the_first_end_that_is_read_after_the_change_on_the_partitions_that_cells_leave():
    goal = Goal(NEW, frozenset([0]))
    state = holding(goal).advance(goal, progress(9, end=5, read=5), 11, TIMEOUT)
    assert (state.marker.version, state.fence) == (OLD, None)
    state = state.advance(goal, progress(11, end=8, read=7), 12, TIMEOUT)
    assert state.marker.awaited == Awaited("dispatch", 0)
    state = state.advance(goal, progress(12, end=99, read=8), 13, TIMEOUT)
    assert state.marker == Marker(NEW, releasing=True, since=13)


def test_a_partition_that_does_not_answer_is_not_taken_as_passed():
    goal = Goal(NEW, frozenset([0, 2]))
    assert holding(goal).advance(goal, progress(11, end=8, read=8), 12, TIMEOUT).marker.holding


def test_a_partition_that_stops_answering_after_the_fence_is_not_taken_as_passed():
    goal = Goal(NEW, frozenset([0]))
    fenced = holding(goal).advance(goal, progress(11, end=15_000, read=10), 12, TIMEOUT)
    silent = fenced.advance(goal, GroupPositions(12, {1: 5}, {"dispatch": {1: 5}}), 13, TIMEOUT)
    assert (silent.marker.holding, silent.fence[0]) == (True, 15_000)


def test_the_timeout_goes_on_in_the_next_worker_and_through_a_second_change():
    stored = Marker.decode(holding(Goal(NEW, frozenset([0]))).marker.encode())
    goal = Goal(Version(3, 33), frozenset([0]))
    state = HandoverState.resumed(stored, goal.version, 69).advance(goal, None, 69, TIMEOUT)
    assert state.marker.holding
    state = state.advance(goal, None, 71, TIMEOUT)
    assert (state.marker.phase, state.marker.version, state.guards) == ("abandoned", OLD, False)


def test_an_abandoned_change_is_tried_again_only_when_a_trial_fence_is_passed_in_time():
    goal = Goal(NEW, frozenset([0]))
    state = holding(goal).advance(goal, None, 100, TIMEOUT)
    for now, end, read in [(101, 100, 0), (161, 200, 99), (162, 200, 100)]:
        state = state.advance(goal, progress(now, end, read), now, TIMEOUT)
        assert state.marker.abandoned
    state = state.advance(goal, progress(170, end=250, read=200), 170, TIMEOUT)
    assert (state.marker.phase, state.marker.version, state.fence) == ("waiting", OLD, None)


def test_a_version_that_is_no_longer_stored_is_left_at_the_timeout():
    goal = Goal(NEW, frozenset([0]), can_stay=False)
    assert holding(goal).advance(goal, None, 71, TIMEOUT).marker.version == NEW


@pytest.mark.parametrize("metadata", ["", "a note", "{}", '{"geowatch_handover":2,"version":[1,11]}'])
def test_a_commit_without_a_marker_is_routed_by_the_newest_version(metadata):
    assert HandoverState.resumed(Marker.decode(metadata), NEW, 0).marker == Marker(NEW)


def test_the_stored_format_is_stable_and_may_gain_fields():
    assert Marker(OLD).encode() == '{"geowatch_handover":1,"version":[1,11]}'
    assert Marker.decode('{"geowatch_handover":1,"version":[1,11],"new":0}') == Marker(OLD)


def test_a_stored_commit_still_names_its_version_of_the_set():
    entry = Entry(topic="rides", cell="872a100d2ffffff", by="entity", salts=(3, 17, 4))
    marker = Marker.decode(
        '{"geowatch_handover":1,"version":[3,4055062375],"target":[4,0],"holding":true,"since":1767225600.5,'
        '"awaited":["dispatch",7]}'
    )
    assert marker.version == version_of(SaltedSet(topic="rides", version=3, entries=(entry,)))
    assert (marker.phase, marker.since, marker.awaited) == ("holding", 1767225600.5, ("dispatch", 7))
