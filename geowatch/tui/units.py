"""The two units of traffic, records and bytes. The same tables and charts draw both."""

from dataclasses import dataclass
from typing import Literal

from geowatch.api.cells import Cell, Cells, PartitionShare, TopKey
from geowatch.text import compact


@dataclass(frozen=True)
class Unit:
    name: Literal["records", "bytes"]
    heading: str
    suffix: str

    def per_second(self, rate: float) -> str:
        return compact(rate) + self.suffix


RECORDS = Unit("records", "RATE/S", "/s")
BYTES = Unit("bytes", "BYTES/S", "B/s")


def cells_in(unit: Unit, found: Cells) -> Cells:
    """Return the cells with their rates and shares in this unit. What is known only for records is unset."""
    if unit is RECORDS:
        return found

    def shares(seen: Cell | TopKey) -> list[PartitionShare]:
        return [on.model_copy(update={"of_partition": on.of_partition_bytes}) for on in seen.partitions]

    def converted(seen: Cell | TopKey, **fields: float | None) -> Cell | TopKey:
        return seen.model_copy(update={"rate": seen.byte_rate or 0, "partitions": shares(seen), **fields})

    cells = [converted(cell, share=cell.byte_share, margin=None, fair_shares=None) for cell in found.cells]
    return found.model_copy(
        update={"cells": cells, "keys": [converted(key, share=None) for key in found.keys]}
    )
