"""What producers import: spatial keys, the salted set, and a follower that keeps it current."""

from geowatch.keys.salted import Entry, SaltedSet
from geowatch.keys.spelling import window_key
from geowatch.routing.follower import Follower
from geowatch.routing.router import Router, Shards

__all__ = ["Entry", "Follower", "Router", "SaltedSet", "Shards", "window_key"]
