"""What one take of records turns into."""

import time
from collections.abc import Callable
from itertools import compress

import numpy as np

from exporter.validator.letters import Source, letter, pointer
from exporter.validator.outlets import Outlet
from exporter.validator.tally import LATENCY_BOUNDS, Tally
from geowatch.brokers import Batch, Outgoing, Record
from geowatch.brokers.unread import why_unread
from geowatch.validation.outcomes import Outcomes
from geowatch.validation.rules import LIMIT, Failure

Locator = Callable[[int, Record], Source]


class Consignment:
    """The records of some batches in one row, with what the rules made of each."""

    def __init__(self, batches: list[Batch], outcomes: Outcomes) -> None:
        self.records: list[Record] = []
        self.partitions: list[int] = []
        for partition, records in batches:
            self.records += records
            self.partitions += [partition] * len(records)
        self.outcomes = outcomes
        self.failures = {index: failure for index, failure in enumerate(self.outcomes.failures) if failure}
        self.pointers: set[int] = set()
        """Those of the failed records whose letters cannot carry them."""
        self.rekeyed: list[int] = []
        for index in self.failures:
            if why := why_unread(self.records[index]):
                self.failures[index] = Failure(LIMIT, why)
                self.pointers.add(index)

    def __len__(self) -> int:
        return len(self.records)

    def copies(self, output: Outlet) -> list[Outgoing]:
        """One for every record, as it would go on; `fit` picks those that do."""
        partitions = self.partitions
        if not output.mirrors_input:
            partitions = list(map(output.partition, partitions, [record.key for record in self.records]))
        return [
            Outgoing(record.key, value, record.headers, record.timestamp_ms, partition)
            for record, value, partition in zip(self.records, self.outcomes.values, partitions, strict=True)
        ]

    def fit(self, copies: list[Outgoing]) -> list[Outgoing]:
        return list(compress(copies, self.outcomes.values))

    def letter(self, index: int, dlq: Outlet, locate: Locator) -> Outgoing:
        record, partition = self.records[index], self.partitions[index]
        make = pointer if index in self.pointers else letter
        made = make(record, locate(partition, record), *self.failures[index])
        made.partition = dlq.partition(partition, made.key)
        return made

    def tally(self) -> Tally:
        """For when the outcomes have just been acknowledged."""
        tally = Tally(valid=len(self) - len(self.failures), pointers=len(self.pointers))
        tally.rekeyed = len(self.rekeyed) - len(self.failures.keys() & self.rekeyed)
        for index, failure in self.failures.items():
            tally.reject(failure.rule, self.partitions[index])
        tally.warnings.update(each.rule for warnings in self.outcomes.warnings.values() for each in warnings)
        stamps = np.array([stamp for record in self.records if (stamp := record.timestamp_ms) is not None])
        waits = np.maximum(0, time.time() - stamps / 1000)
        tally.latencies.update(dict(enumerate(np.bincount(np.searchsorted(LATENCY_BOUNDS, waits)).tolist())))
        tally.latency_sum = float(waits.sum())
        return tally
