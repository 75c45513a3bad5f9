"""Limits how much freed memory the C allocator keeps in the daemon."""

import ctypes

_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Make all threads share one heap, on systems that have glibc's `mallopt`. Call it before any starts.

    By default each thread has its own heap, which keeps tens of megabytes after a large sample.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
