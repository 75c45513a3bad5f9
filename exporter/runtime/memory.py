"""Keeps the C allocator from holding the daemon's freed arrays once for each thread."""

import ctypes

_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Make all threads share one heap, on systems that have glibc's `mallopt`. Call it before they start.

    By default each thread gets its own, and keeps tens of megabytes after it has worked on a large sample.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
