"""Follows the salted set in a worker, and works out what a change from one version to another holds."""

import asyncio
import logging
import time
from collections.abc import Sequence

from exporter.validator.handover.policy import HandoverPolicy
from exporter.validator.handover.protocol import Version
from exporter.validator.handover.versions import find_cell, ordered_cells, sets_between, stored_set
from exporter.validator.messages import WorkerConfig
from exporter.validator.worker.output import OutputTopic
from exporter.validator.worker.rekey import (
    MAX_PREFIXES,
    Routes,
)
from geowatch.errors import Unavailable
from geowatch.keys.partitioners import murmur2_partition
from geowatch.keys.salted import SaltedSet
from geowatch.routing.log import SaltedLog
from geowatch.tasks import cancel_and_wait

log = logging.getLogger(__name__)

LOADING_SECONDS = 2
FOLLOW_SECONDS = 2
RETRY_SECONDS = 0.5


class RouteChange:
    """The cells that must keep their order between two versions, and the partitions that they leave."""

    def __init__(
        self, old: Routes | None, cells: frozenset[str], output: OutputTopic, by_position: bool
    ) -> None:
        """Without `old`, which is no longer stored, every event counts as changed."""
        self._old, self._cells, self._output, self._by_position = old, cells, output, by_position
        self._prefixes: set[str] = set()
        self._leaves: tuple[frozenset[str], frozenset[int]] | None = None
        self._any_unsalted = old is not None and not cells <= old.entries.keys()
        self._unchanged_keys: set[bytes | None] = set()

    def first_changed(self, keys: Sequence[bytes | None]) -> int | None:
        """Return the index of the first key that names a changed cell."""
        if self._old is None:
            return 0
        if len(self._unchanged_keys) > len(keys) + 10_000:
            self._unchanged_keys.clear()
        for index, key in enumerate(keys):
            if key not in self._unchanged_keys:
                if read := find_cell(key, self._cells):
                    self._prefixes.add(read.prefix)
                    return index
                self._unchanged_keys.add(key)
        return None

    def leaves(self, source: int) -> frozenset[int]:
        """Return the output partitions to which an input partition may have sent the changed cells."""
        output = self._output
        if self._old is None:
            return frozenset(output.partitions)
        prefixes = frozenset(self._prefixes | self._old.prefixes)
        if self._leaves is None or self._leaves[0] != prefixes:
            self._leaves = prefixes, self._known_leaves(self._old, prefixes)
        if not self._any_unsalted or self._by_position:
            return self._leaves[1]
        # An unsalted key's partition depends on its spelling, which is known only once the key is seen.
        return self._leaves[1] | frozenset([source] if output.mirrors_input else output.partitions)

    def _known_leaves(self, old: Routes, prefixes: frozenset[str]) -> frozenset[int]:
        partitions, leaves = old.partitions, set[int]()
        if self._cells and len(prefixes) > MAX_PREFIXES:
            return frozenset(partitions)
        for cell in self._cells:
            if entry := old.entries.get(cell):
                for prefix in {"" if self._by_position else entry.prefix, *prefixes}:
                    leaves.update(partition for _, partition in old.placements(entry, prefix))
            elif self._by_position:
                leaves.add(partitions[murmur2_partition(cell.encode(), len(partitions))])
        return frozenset(leaves)


class SaltedVersions:
    """Follows the output topic's salted set on a connection of its own, and keeps the versions in use."""

    def __init__(self, config: WorkerConfig) -> None:
        self._broker = config.broker.connect()
        self._log = SaltedLog(self._broker, config.salted_topic, only=config.settings.output_topic)
        self._topic, self._by_position = (
            config.settings.output_topic,
            config.settings.key_resolution is not None,
        )
        self._output: OutputTopic | None = None
        self._newest: Routes | None = None
        self._routes: dict[Version, Routes | None] = {}
        self._changes: dict[tuple[Version, Version, str], RouteChange] = {}
        self.problem: str | None = None
        self._following = asyncio.create_task(self._follow())

    @property
    def loaded(self) -> SaltedSet | None:
        return None if self._log.exists is None else self._log.current(self._topic)

    async def wait_until_loaded(self) -> None:
        """Without the set, a new worker would write unsalted keys and break order."""
        deadline = time.monotonic() + LOADING_SECONDS
        while self._log.exists is None:
            if time.monotonic() > deadline:
                raise Unavailable(f"The validator waits for the salted set. {self.problem or ''}".strip())
            await asyncio.sleep(0.02)

    async def include(self, versions: set[Version]) -> None:
        """Read the log to its end if a version is unknown. Another worker may have seen it first."""
        if any(self.routes(version) is None for version in versions):
            await self._log.catch_up()
            self._routes = {version: routes for version, routes in self._routes.items() if routes is not None}

    def newest(self, output: OutputTopic, in_use: set[Version]) -> Version:
        """Return the newest version. Routes are kept only for it and for the versions in use."""
        salted, newest = self._log.current(self._topic), self._newest
        is_same = newest is not None and (
            newest.salted is salted or newest.salted.version == salted.version == 0
        )
        if newest is None or not is_same or output != self._output:
            kept = {version: routes for version, routes in self._routes.items() if version in in_use}
            self._routes = {
                version: Routes(routes.salted, output.partitions)
                if routes is not None and routes.partitions != output.partitions
                else routes
                for version, routes in kept.items()
            }
            self._output, self._changes = output, {}
            self._newest = newest = Routes(salted, output.partitions)
            self._routes[newest.version] = newest
        return newest.version

    def routes(self, version: Version) -> Routes | None:
        """Return None if the version is no longer stored."""
        if version not in self._routes:
            assert self._output is not None
            salted = stored_set(self._log, self._topic, version)
            self._routes[version] = None if salted is None else Routes(salted, self._output.partitions)
        return self._routes[version]

    def change(self, version: Version, policy: HandoverPolicy) -> RouteChange:
        """Return the change from a version to the one that `newest` last returned."""
        assert self._newest is not None and self._output is not None
        new, key = self._newest.salted, (version, self._newest.version, policy.mode)
        if key not in self._changes:
            old, cells = self.routes(version), frozenset[str]()
            if old is not None:
                cells = ordered_cells(old.salted, new, sets_between(self._log, old.salted, new), policy.mode)
            elif (new.handover or policy.mode) == "immediate":
                old = self._newest
            self._changes[key] = RouteChange(old, cells, self._output, self._by_position)
        return self._changes[key]

    async def close(self) -> None:
        await cancel_and_wait([self._following])
        await self._broker.close()

    async def _follow(self) -> None:
        task = asyncio.current_task()
        # A client library may swallow a cancellation.
        while task is not None and not task.cancelling():
            try:
                await self._log.catch_up()
                self._report(self._log.problem(self._topic))
                await self._log.wait(FOLLOW_SECONDS)
            except Exception as error:
                # Retry after any error. If this task ended, the worker would never see a new set.
                self._report(str(error) or type(error).__name__)
                await asyncio.sleep(RETRY_SECONDS)

    def _report(self, problem: str | None) -> None:
        if problem is not None and problem != self.problem:
            log.warning("the salted set may be out of date", extra={"error": problem})
        self.problem = problem
