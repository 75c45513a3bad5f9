"""Tells a worker's successor what the worker was checking when it died, so that one event cannot stop both.

The successor checks those events one at a time. If it dies too, the event that it was checking is known.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import resource
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from geowatch.brokers.columns import PolledColumns
from geowatch.errors import GeowatchError

log = logging.getLogger(__name__)

MEMORY_GROWTH_BYTES = 768 << 20
"""A worker exits when it has grown by this much since it loaded its rules and areas."""
MEMORY_CHECK_SECONDS = 0.1
_MEMORY_FILE = Path("/proc/self/statm")

EventId = tuple[int, int]
"""A partition and a position."""


@dataclass
class JournalState:
    checking: Mapping[int, range] = field(default_factory=dict)
    """The positions that are being checked now, by partition."""
    isolated: EventId | None = None
    """The suspect that is being checked alone now."""
    suspects: dict[int, range] = field(default_factory=dict)
    culprits: set[EventId] = field(default_factory=set)
    out_of_memory: bool = False


class CrashJournal:
    """Keeps its state in a file that the daemon holds open across restarts. Without one, it keeps nothing."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor = descriptor
        last = self._load()
        self.predecessor_ran_out_of_memory = last.out_of_memory
        culprits = last.culprits | ({last.isolated} if last.isolated else set())
        self._state = JournalState(suspects={**last.suspects, **last.checking}, culprits=culprits)
        self._save()

    def suspects(self, polled: PolledColumns) -> Iterator[tuple[EventId, int]]:
        """Yield each event that was in hand when a worker died, and its row."""
        for partition, rows, positions in polled.spans:
            if suspected := self._state.suspects.get(partition):
                for row, position in enumerate(positions, rows.start):
                    if position in suspected:
                        yield (partition, position), row

    def is_culprit(self, event: EventId) -> bool:
        """Whether a second worker died while it checked this event alone."""
        return event in self._state.culprits

    @contextlib.contextmanager
    def checking(self, what: PolledColumns | EventId) -> Iterator[None]:
        """Note a poll, or one suspect, while it is checked. An unexpected error leaves the note in place."""
        state = self._state
        if isinstance(what, tuple):
            state.isolated = what
        else:
            state.checking = what.position_ranges()
        self._save()
        try:
            yield
        except GeowatchError:
            self._clear()
            raise
        self._clear()

    def committed(self, polled: PolledColumns) -> None:
        """Forget the suspects of each partition whose commit has passed them all."""
        state = self._state
        for partition, positions in polled.position_ranges().items():
            if partition in state.suspects and positions.stop >= state.suspects[partition].stop:
                del state.suspects[partition]
                state.culprits = {event for event in state.culprits if event[0] != partition}
                self._save()

    def note_out_of_memory(self) -> None:
        self._state.out_of_memory = True
        self._save()

    def _clear(self) -> None:
        self._state.checking, self._state.isolated = {}, None
        self._save()

    def _load(self) -> JournalState:
        if self._descriptor is not None:
            with contextlib.suppress(
                EOFError, pickle.UnpicklingError
            ):  # It is new, or its writer was killed.
                state: JournalState = pickle.loads(
                    os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
                )
                return state
        return JournalState()

    def _save(self) -> None:
        if self._descriptor is not None:
            os.pwrite(self._descriptor, pickle.dumps(self._state), 0)


async def limit_memory(journal: CrashJournal, loaded_config: Callable[[], object | None]) -> None:
    """Exit before the host runs out of memory. librdkafka expands a whole fetch, however large it becomes."""
    config, baseline = None, 0
    while _MEMORY_FILE.exists():  # Only Linux has it.
        resident = int(_MEMORY_FILE.read_bytes().split()[1]) * resource.getpagesize()
        if config is None or config is not loaded_config():
            config, baseline = loaded_config(), resident
        elif (growth := resident - baseline) > MEMORY_GROWTH_BYTES:
            journal.note_out_of_memory()
            log.error(
                "the worker has grown by %d MiB, so its successor will read in small pieces", growth >> 20
            )
            os._exit(1)
        await asyncio.sleep(MEMORY_CHECK_SECONDS)
