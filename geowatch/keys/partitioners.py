"""The default partitioners of the common Kafka clients, as functions of a key's bytes."""

import struct
import zlib
from collections.abc import Callable
from functools import lru_cache

_WORD = 0xFFFFFFFF
_MURMUR_SEED = 0x9747B28C
_MURMUR_MIX = 0x5BD1E995
_FNV_BASIS = 0x811C9DC5
_FNV_PRIME = 0x01000193


def murmur2(data: bytes) -> int:
    """Kafka's variant of MurmurHash2, as an unsigned 32-bit number."""
    words, spare = divmod(len(data), 4)
    state = _MURMUR_SEED ^ len(data)
    for word in struct.unpack_from(f"<{words}I", data):
        word = word * _MURMUR_MIX & _WORD
        state = (state * _MURMUR_MIX ^ (word ^ word >> 24) * _MURMUR_MIX) & _WORD
    if spare:
        state = (state ^ int.from_bytes(data[-spare:], "little")) * _MURMUR_MIX & _WORD
    state = (state ^ state >> 13) * _MURMUR_MIX & _WORD
    return state ^ state >> 15


def murmur2_partition(key: bytes, count: int) -> int:
    """Java, aiokafka, kafka-python, franz-go and KafkaJS 2: murmur2 with the sign bit cleared."""
    return (murmur2(key) & 0x7FFFFFFF) % count


_remembered_partition = lru_cache(maxsize=1 << 16)(murmur2_partition)
_LONGEST_CACHED_KEY = 64


def cached_murmur2_partition(key: bytes, partitions: int) -> int:
    """Do `murmur2_partition`, and cache the result for a short key."""
    choose = _remembered_partition if len(key) <= _LONGEST_CACHED_KEY else murmur2_partition
    return choose(key, partitions)


def crc32_partition(key: bytes, count: int) -> int:
    """librdkafka and its bindings."""
    return zlib.crc32(key) % count


def fnv1a_partition(key: bytes, count: int) -> int:
    """Sarama: FNV-1a read as a signed number, and the absolute value of the remainder."""
    state = _FNV_BASIS
    for byte in key:
        state = (state ^ byte) * _FNV_PRIME & _WORD
    magnitude = (1 << 32) - state if state >> 31 else state
    return magnitude % count


PARTITIONERS: dict[str, Callable[[bytes, int], int]] = {
    "murmur2": murmur2_partition,
    "crc32": crc32_partition,
    "fnv1a": fnv1a_partition,
}
