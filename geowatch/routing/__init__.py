"""What producers import: spatial keys, the salted set, and a follower that keeps it current.

Names load at first use, so that the brokers can import the partitioners and nothing else.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from geowatch.routing.follower import Follower
    from geowatch.routing.router import Router
    from geowatch.routing.salted import Entry, SaltedSet
    from geowatch.routing.shards import Shards
    from geowatch.routing.windows import window_key

__all__ = ["Entry", "Follower", "Router", "SaltedSet", "Shards", "window_key"]

_HOMES = {
    "Entry": "salted",
    "Follower": "follower",
    "Router": "router",
    "SaltedSet": "salted",
    "Shards": "shards",
    "window_key": "windows",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
