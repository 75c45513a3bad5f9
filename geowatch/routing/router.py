"""Gives a producer the key for a point and, on Redis, the stream for a key."""

from dataclasses import dataclass

import h3

from geowatch.errors import BadInput
from geowatch.keys.partitioners import murmur2_partition
from geowatch.keys.salted import Entry, Id, SaltedSet, salt_index, salt_key
from geowatch.keys.spelling import version_prefix
from geowatch.spatial.grids import GridName, Point, check_point, grid_at


@dataclass(frozen=True, slots=True)
class Shards:
    """The streams `topic:0` to `topic:count-1`. The field names must match the exporter's."""

    topic: str
    count: int
    key_field: str = "key"
    data_field: str = "data"

    def __post_init__(self) -> None:
        if self.count < 1:
            raise BadInput(f"A topic has at least one stream, not {self.count}.")

    def stream(self, key: bytes) -> str:
        return f"{self.topic}:{murmur2_partition(key, self.count)}"

    def entry(self, key: bytes, data: bytes | str) -> tuple[str, dict[str, bytes | str]]:
        """The arguments of XADD, for a sync or async client or a pipeline: `xadd(*shards.entry(...))`."""
        return self.stream(key), {self.key_field: key, self.data_field: data}


class Router:
    """Makes keys without I/O. One thread may `update` while others make keys.

    `resolution` is the cell size in the grid's own terms: H3 resolution, geohash length, S2 level
    or quadkey zoom. With `version=2`, every key starts with `v2:`.
    """

    def __init__(
        self,
        resolution: int,
        salted: SaltedSet | None = None,
        *,
        grid: GridName = "h3",
        version: int | None = None,
    ) -> None:
        self.resolution = resolution
        self.grid = grid_at(grid, resolution)
        self.prefix = version_prefix(version)
        self.update(salted or SaltedSet(topic=""))

    def update(self, salted: SaltedSet) -> None:
        """Switch to another set. Each key is made under the old set or the new, never a mix."""
        self._routes: dict[str, tuple[Entry, list[bytes]]] = {
            entry.cell: (entry, [salt_key(entry.cell, n, entry.separator, self.prefix) for n in entry.salts])
            for entry in salted.entries
        }
        self.salted = salted

    def cell(self, lat: float, lon: float) -> str:
        """Return the cell of a point. Raise BadInput for a point out of range."""
        check_point(lat, lon)
        return self.grid.cell(lat, lon, self.resolution)

    def key(self, lat: float, lon: float, entity: Id | None = None, *, event_id: Id | None = None) -> bytes:
        """`entity` is what must stay in order, such as a vehicle. Where there is none, give `event_id`."""
        return self.key_for_cell(self.cell(lat, lon), entity, event_id=event_id, point=(lat, lon))

    def key_for_cell(
        self,
        cell: str,
        entity: Id | None = None,
        *,
        event_id: Id | None = None,
        fine: int | str | None = None,
        point: Point | None = None,
    ) -> bytes:
        """Return the key for a known cell of any size. Give an H3 cell in lower-case hex.

        A split needs the event's `point`, or its H3 cell one resolution finer as `fine`.
        """
        route = self._routes.get(cell)
        if route is None:
            return (self.prefix + cell).encode()
        entry, keys = route
        if entry.by == "child" and fine is None and point is not None:
            check_point(*point)
            fine = h3.latlng_to_cell(*point, int(cell[1], 16) + 1)
        return keys[salt_index(entry, event_id if entity is None else entity, fine)]
