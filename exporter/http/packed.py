"""A large reply that is kept compressed, and expanded piece by piece while it is sent."""

from collections.abc import AsyncIterator, Iterator

import cramjam
from aiohttp import web


class PackedBody:
    """A metrics page of 40 MB takes about 2 MB like this, and several can be in use at once."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._length = 0

    def append(self, piece: bytes) -> None:
        self._pieces.append(bytes(cramjam.zstd.compress(piece, level=1)))
        self._length += len(piece)

    def __len__(self) -> int:
        """Return the expanded length."""
        return self._length

    def __iter__(self) -> Iterator[bytes]:
        return (bytes(cramjam.zstd.decompress(piece)) for piece in self._pieces)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


class PackedResponse(web.Response):
    def __init__(self, packed: PackedBody, content_type: str) -> None:
        super().__init__(body=packed, headers={"Content-Type": content_type})
        self.packed = packed
