"""Reading a pipe without waiting on it."""

import os
import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from geowatch.feed.lines import STANDARD_INPUT

_Item = TypeVar("_Item")

_READ_AHEAD = 128
_PATIENCE = 0.05


def is_pipe(path: Path) -> bool:
    """Also a terminal, or whatever else can be read only once."""
    # Unlike `Path`'s, these tests never raise: opening the file explains what is wrong with it.
    return path == STANDARD_INPUT or (
        os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    )


def as_they_come(items: Iterator[_Item]) -> Iterator[_Item | None]:
    """The items, with None whenever the next is not yet there. `items` itself must give no None.

    A read cannot be interrupted, so a daemon thread does it: `tail -f` may stay silent for hours.
    """
    arrivals: queue.Queue[_Item | Exception | None] = queue.Queue(_READ_AHEAD)

    def read() -> None:
        try:
            for item in items:
                arrivals.put(item)
        except Exception as error:  # raised again in the caller's thread
            arrivals.put(error)
        else:
            arrivals.put(None)

    threading.Thread(target=read, name="pipe", daemon=True).start()
    while True:
        try:
            arrival = arrivals.get(timeout=_PATIENCE)
        except queue.Empty:
            yield None
            continue
        if isinstance(arrival, Exception):
            raise arrival
        if arrival is None:
            return
        yield arrival
