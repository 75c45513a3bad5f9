"""Redis Streams has no partitioner, so the producer picks the stream."""

from dataclasses import dataclass

from geowatch.errors import BadInput
from geowatch.routing.partitioners import murmur2_partition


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
