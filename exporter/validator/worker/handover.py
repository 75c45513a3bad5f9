"""Rekeys a worker's events, and hands each of its input partitions over to new versions of the salted set.

The rules are in `handover.protocol`. This file does their I/O.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from exporter.validator.handover.groups import ProtectedGroups, clock
from exporter.validator.handover.pacing import Pacer, ReleaseInputs
from exporter.validator.handover.policy import HandoverPolicy
from exporter.validator.handover.protocol import Goal, GroupPositions, HandoverState, Marker, Version
from exporter.validator.messages import WorkerConfig
from exporter.validator.worker.output import OutputTopic, ValidatedBatch
from exporter.validator.worker.rekey import (
    CellKeys,
    CellRoute,
    add_source_headers,
    apply_salts,
)
from exporter.validator.worker.versions import RouteChange, SaltedVersions
from geowatch.brokers import Broker, GroupConsumer
from geowatch.brokers.columns import PolledColumns, ProducerColumns
from geowatch.errors import GeowatchError
from geowatch.tasks import cancel_and_wait

log = logging.getLogger(__name__)

URGENT_LOOK_SECONDS = 0.2
"""The time between two looks at the groups while records are held or released."""
LOOK_SECONDS = 1

Validate = Callable[[PolledColumns], Awaitable[ValidatedBatch]]
KeysOf = Callable[[PolledColumns], Awaitable[Sequence[bytes | None]]]


@dataclass
class _Input:
    """An input partition, during one epoch of the consumer."""

    epoch: int
    state: HandoverState
    committed: Marker | None = None
    change: RouteChange | None = None
    pacer: Pacer | None = None


class WorkerHandover:
    """Keeps each input partition on a version of the salted set, and holds records while that changes."""

    def __init__(self, broker: Broker, consumer: GroupConsumer, config: WorkerConfig) -> None:
        self.versions = SaltedVersions(config)
        self._consumer = consumer
        self._policy = config.handover
        self._inputs: dict[int, _Input] = {}
        self._groups = ProtectedGroups(broker, config.settings)
        self._progress: GroupPositions | None = None
        self._load: ReleaseInputs | None = None
        self._groups_problem: str | None = None
        self._look_now = asyncio.Event()
        self._watching = asyncio.create_task(self._watch_groups())

    @property
    def version(self) -> int | None:
        """The oldest version by which one of this worker's partitions is routed."""
        loaded = self.versions.loaded
        in_use = (marker.version.number for own in self._inputs.values() if (marker := own.committed))
        return min(in_use, default=None if loaded is None else loaded.version)

    @property
    def problem(self) -> str | None:
        return self.versions.problem or self._groups_problem

    async def advance(self, policy: HandoverPolicy, output: OutputTopic) -> None:
        """Move each partition's handover on, and commit its marker. Call it before each poll."""
        self._policy = policy
        await self.versions.wait_until_loaded()
        await self._follow_assignment(output)
        newest, now = self._newest(output), clock()
        for partition, own in self._inputs.items():
            self._advance(partition, own, newest, now)
        inputs = self._inputs.items()
        if unstored := [(partition, own) for partition, own in inputs if own.state.marker != own.committed]:
            for partition, own in unstored:
                self._consumer.set_metadata(partition, own.state.marker.encode())
            await self._consumer.produce_and_commit({})
            for partition, own in unstored:
                _log_step(partition, own.committed, own.state.marker)
                own.committed = own.state.marker
            self._look_now.set()
        for partition, own in inputs:
            if own.state.paused or (own.pacer and not own.pacer.allowance):
                self._consumer.pause(partition)
            else:
                self._consumer.resume(partition)

    async def select(self, polled: PolledColumns, keys_of: KeysOf) -> PolledColumns:
        """Return the records that may be written now, and give the others back to the consumer."""
        # A poll can pass transaction markers and return no record. That commit would erase the stored marker.
        for partition in self._unknown_partitions():
            self._consumer.pause(partition)
        counts = polled.counts()
        for partition, count in counts.items():
            counts[partition] = allowed = await self._allowed(polled, partition, count, keys_of)
            if allowed < count:
                self._consumer.pause(partition, polled.positions(partition)[allowed])
        return polled.head(counts)

    def _unknown_partitions(self) -> list[int]:
        """List the assigned partitions whose markers are not read yet."""
        return [
            partition
            for partition, epoch in self._consumer.assignment().items()
            if partition not in self._inputs or self._inputs[partition].epoch != epoch
        ]

    async def _allowed(self, polled: PolledColumns, partition: int, count: int, keys_of: KeysOf) -> int:
        """Return how many of a partition's `count` polled records may be written now."""
        own = self._inputs.get(partition)
        if own is None or own.epoch != self._consumer.assignment().get(partition):
            return 0  # It was assigned during this poll, so its marker is not read yet.
        count = min(count, own.pacer.allowance) if own.pacer else count
        if count and own.state.guards and own.change is not None:
            held = own.change.first_changed(await keys_of(polled.head({partition: count})))
            own.state = own.state.polled(held is not None, clock())
            return count if held is None else held
        return count

    def routes(self, partition: int, copies: ProducerColumns, rows: slice) -> list[CellRoute | None]:
        routes = self.versions.routes(self._inputs[partition].state.marker.version)
        assert routes is not None, "`select` holds every record of a version that is not stored"
        return routes.of(copies, rows)

    def count_written(self, partition: int, copies: ProducerColumns, rows: slice) -> None:
        if pacer := self._inputs[partition].pacer:
            events = zip(copies.partitions[rows], copies.values[rows], strict=True)
            pacer.spend(destination if value else None for destination, value in events)

    async def close(self) -> None:
        await cancel_and_wait([self._watching])
        await self.versions.close()

    def _newest(self, output: OutputTopic) -> Version:
        return self.versions.newest(output, {own.state.marker.version for own in self._inputs.values()})

    async def _follow_assignment(self, output: OutputTopic) -> None:
        """Drop the partitions whose epoch has ended, and read the markers of the new ones."""
        epochs = dict(self._consumer.assignment())
        if assigned := self._unknown_partitions():
            stored = await self._consumer.committed_metadata(assigned)
            markers = {partition: Marker.decode(stored[partition]) for partition in assigned}
            self._newest(output)
            named = [(marker.version, marker.target) for marker in markers.values() if marker]
            await self.versions.include({version for pair in named for version in pair if version})
            newest = self._newest(output)
            for partition, marker in markers.items():
                self._inputs[partition] = _Input(
                    epochs[partition], HandoverState.resumed(marker, newest, clock())
                )
        # The group may have moved a partition while its marker was read.
        epochs = dict(self._consumer.assignment())
        self._inputs = {
            number: own for number, own in self._inputs.items() if own.epoch == epochs.get(number)
        }

    def _advance(self, partition: int, own: _Input, newest: Version, now: float) -> None:
        marker, timeout = own.state.marker, self._policy.timeout
        goal = Goal(newest, frozenset())
        if marker.version != newest:
            own.change = self.versions.change(marker.version, self._policy)
            goal = Goal(
                newest, own.change.leaves(partition), self.versions.routes(marker.version) is not None
            )
        own.state = own.state.advance(goal, self._progress, now, timeout)
        if own.state.marker.target is None:
            own.change = None
        if not own.state.marker.releasing or own.state.marker.holding:
            own.pacer = None
            return
        own.pacer = own.pacer or Pacer(partition, now)
        own.pacer.update(self._load, now)
        if own.pacer.is_finished(now, timeout):
            own.state, own.pacer = own.state.released(now), None

    async def _watch_groups(self) -> None:
        """Look at the groups while a handover is pending. A slow answer then delays no other partition."""
        task = asyncio.current_task()
        while task is not None and not task.cancelling():
            self._look_now.clear()
            pending = {partition: own for partition, own in self._inputs.items() if own.state.marker.phase}
            pause = None
            if pending:
                await self._look(pending)
                is_urgent = any(own.state.marker.holding or own.pacer for own in pending.values())
                pause = URGENT_LOOK_SECONDS if is_urgent else LOOK_SECONDS
            else:
                self._groups_problem = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._look_now.wait()

    async def _look(self, pending: dict[int, _Input]) -> None:
        fenced = [own.change.leaves(partition) for partition, own in pending.items() if own.change]
        starts = [own.state.fence_after for own in pending.values() if own.change and own.state.fence is None]
        try:
            self._progress, self._load = await self._groups.read(
                self._policy, frozenset().union(*fenced), max(starts, default=-math.inf)
            )
            self._groups_problem = None
        except Exception as error:
            # Retry after any error. Without progress, the handover ends at its timeout.
            problem = f"The handover cannot see how far the groups have read. {error}"
            if problem != self._groups_problem:
                log.warning(problem, exc_info=not isinstance(error, GeowatchError))
            self._groups_problem = problem


def _log_step(partition: int, before: Marker | None, after: Marker) -> None:
    if before is not None and (before.version, before.phase) != (after.version, after.phase):
        fields = {"partition": partition, "version": after.version.number}
        awaited = {"group": after.awaited.group} if after.awaited else {}
        # Most partitions have no changed cell, and go from waiting to finished without any effect.
        is_routine = {before.phase, after.phase} <= {None, "waiting"}
        level = logging.WARNING if after.abandoned else logging.DEBUG if is_routine else logging.INFO
        log.log(level, "handover %s", after.phase or "finished", extra=fields | awaited)


class Rekeying:
    """What the worker's loop calls to apply `key_resolution` and `rekey`."""

    def __init__(self, broker: Broker, consumer: GroupConsumer, config: WorkerConfig) -> None:
        self._settings = config.settings
        self._spell_position = broker.spell_position
        self._handover = WorkerHandover(broker, consumer, config) if config.settings.rekey else None
        self._cell_keys: CellKeys | None = None

    @property
    def version(self) -> int | None:
        return self._handover.version if self._handover else None

    @property
    def problem(self) -> str | None:
        return self._handover.problem if self._handover else None

    async def prepare(self, config: WorkerConfig, output: OutputTopic) -> None:
        """Call this before each poll. It may commit, pause and resume partitions."""
        self._settings = config.settings
        resolution, cell_keys = config.settings.key_resolution, self._cell_keys
        if resolution is not None and (cell_keys is None or cell_keys.partitions != output.partitions):
            self._cell_keys = CellKeys(resolution, output.partitions)
        if self._handover is not None:
            await self._handover.advance(config.handover, output)

    async def select(self, polled: PolledColumns, validate: Validate) -> PolledColumns:
        """Return the polled records that may be written now. The others will be polled again."""
        if self._handover is None:
            return polled

        async def keys_of(part: PolledColumns) -> list[bytes | None]:
            if self._cell_keys is None:
                return part.keys
            # Only validation gives the position. So these records are validated twice, while a change waits.
            placements = self._cell_keys.placements((await validate(part)).outcomes)
            return [placed[0] if placed else key for placed, key in zip(placements, part.keys, strict=True)]

        return await self._handover.select(polled, keys_of)

    def apply(self, copies: ProducerColumns, batch: ValidatedBatch) -> list[int]:
        """Give the copies new keys, partitions and headers. Return the rows of those with a salted key."""
        copies.keys, copies.partitions, copies.headers = (
            copies.keys[:],
            copies.partitions[:],
            copies.headers[:],
        )
        changed = [] if self._cell_keys is None else self._cell_keys.apply(copies, batch.outcomes)
        salted: list[int] = []
        if (handover := self._handover) is not None:
            routes: list[CellRoute | None] = []
            for partition, rows, _ in batch.polled.spans:
                routes += handover.routes(partition, copies, rows)
            salted = apply_salts(copies, routes, batch.outcomes)
            for partition, rows, _ in batch.polled.spans:
                handover.count_written(partition, copies, rows)
        if self._settings.source_header == "all":
            changed = [row for row, value in enumerate(copies.values) if value]
        elif salted:
            changed = sorted({*changed, *salted}) if changed else salted
        add_source_headers(copies, batch.polled, changed, self._spell_position)
        return salted

    async def close(self) -> None:
        if self._handover is not None:
            await self._handover.close()
