"""Encodes and decodes Kafka's wire format, for the requests that aiokafka lacks or decodes too slowly.

aiokafka decodes field by field, which is most of a poll's cost on thousands of partitions. Here a row of
fixed fields is one `struct` call.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

from geowatch.brokers.kafka.protocol.internals import PreparedRequest, UndecodedReply

INT16 = struct.Struct(">h")
INT32 = struct.Struct(">i")

Answer = TypeVar("Answer")


class WireDecoder:
    """Reads a reply front to back. Flexible versions have short lengths and tagged fields."""

    def __init__(self, data: bytes, *, flexible: bool = False) -> None:
        self.data = data
        self.at = 0
        self.flexible = flexible

    def row(self, layout: struct.Struct) -> tuple[Any, ...]:
        values = layout.unpack_from(self.data, self.at)
        self.at += layout.size
        return values

    def rows(self, layout: struct.Struct) -> Iterator[tuple[Any, ...]]:
        """Read an array of fixed-size rows."""
        return layout.iter_unpack(self.take(self.count() * layout.size))

    def take(self, size: int) -> bytes:
        if size < 0 or self.at + size > len(self.data):
            raise ValueError("the data ends early")
        self.at += size
        return self.data[self.at - size : self.at]

    def int16(self) -> int:
        return int(self.row(INT16)[0])

    def int32(self) -> int:
        return int(self.row(INT32)[0])

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.at]
            self.at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number has no end")

    def count(self) -> int:
        """Read the length of an array. A null array has length 0."""
        return max(0, self.varint() - 1 if self.flexible else self.int32())

    def text(self) -> str:
        size = self.varint() - 1 if self.flexible else self.int16()
        return self.take(max(0, size)).decode(errors="replace")

    def texts(self) -> list[str]:
        return [self.text() for _ in range(self.count())]

    def int32s(self) -> Sequence[int]:
        data = self.take(4 * self.count())
        return struct.unpack(f">{len(data) // 4}i", data)

    def present(self) -> bool:
        """Read the byte that says whether an optional structure follows."""
        return self.take(1) != b"\xff"

    def skip(self, *fields: int | Literal["text"]) -> None:
        """Skip the remaining fields of a structure, and its end. A number is the size of fixed fields."""
        for field in fields:
            if field == "text":
                self.text()
            else:
                self.take(field)
        self.end_struct()

    def skip_array(self, *fields: int | Literal["text"]) -> None:
        for _ in range(self.count()):
            self.skip(*fields)

    def blob(self) -> bytes:
        return self.take(self.count())

    def end_struct(self) -> None:
        for _ in range(self.varint() if self.flexible else 0):
            self.varint()
            self.take(self.varint())


class Encoder:
    def __init__(self, *, flexible: bool = False) -> None:
        self.data = bytearray()
        self.flexible = flexible

    def row(self, layout: str, *values: int) -> Self:
        self.data += struct.pack(">" + layout, *values)
        return self

    def count(self, length: int) -> Self:
        """Write the length of an array, or -1 for a null array."""
        if not self.flexible:
            return self.row("i", length)
        length += 1
        while length > 0x7F:
            self.data.append(length & 0x7F | 0x80)
            length >>= 7
        self.data.append(length)
        return self

    def text(self, text: str) -> Self:
        encoded = text.encode(errors="replace")
        if self.flexible:
            self.count(len(encoded))
        else:
            self.row("h", len(encoded))
        self.data += encoded
        return self

    def texts(self, texts: Collection[str]) -> Self:
        self.count(len(texts))
        for text in texts:
            self.text(text)
        return self

    def end_struct(self) -> Self:
        if self.flexible:
            self.data.append(0)
        return self


class KafkaRequest(ABC, Generic[Answer]):
    """A request that an aiokafka connection can send, with the code that decodes its reply."""

    KEY: ClassVar[int]
    VERSIONS: ClassVar[Sequence[int]]
    FLEXIBLE_FROM: ClassVar[int]

    @abstractmethod
    def encode(self, out: Encoder, version: int) -> None: ...

    @abstractmethod
    def decode(self, reply: WireDecoder, version: int) -> Answer: ...

    def prepare(self, offered: Mapping[int, tuple[int, int]]) -> PreparedRequest:
        """Encode the request in the newest version that both sides support. aiokafka calls this."""
        oldest, newest = offered.get(self.KEY, (0, -1))
        version = max((known for known in self.VERSIONS if oldest <= known <= newest), default=None)
        if version is None:
            raise NotImplementedError(type(self).__name__)
        out = Encoder(flexible=version >= self.FLEXIBLE_FROM)
        self.encode(out, version)
        return PreparedRequest(self.KEY, version, out.flexible, bytes(out.end_struct().data))

    def parse(self, response: UndecodedReply) -> Answer:
        reply = WireDecoder(response.data, flexible=response.version >= self.FLEXIBLE_FROM)
        return self.decode(reply, response.version)
