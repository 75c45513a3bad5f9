"""Keeps the earlier names of renamed classes and methods, so that existing programs keep working."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

from geowatch.brokers.types import FetchResult, HeadRecord, ProducerRecord, RequiredAccess, Watermarks

Log = Watermarks
Need = RequiredAccess
Outgoing = ProducerRecord
Run = FetchResult
Waiting = HeadRecord

BROKER_METHODS = {"logs": "watermarks", "relay": "group_consumer", "waiting": "head_records"}
CONSUMER_METHODS = {
    "hold": "heartbeat",
    "offer": "produce",
    "release": "rewind",
    "settle": "produce_and_commit",
    "take": "poll",
}


class RenamedMethods:
    """Gives every subclass both names of each renamed method, whichever name it defines."""

    _renamed: ClassVar[dict[str, str]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        defined = dict(vars(cls))
        for old, new in cls._renamed.items():
            if old in defined and new not in defined:
                setattr(cls, new, defined[old])
            elif new in defined and old not in defined:
                setattr(cls, old, _alias(old, defined[new]))


def _alias(old: str, method: Callable[..., Any]) -> Callable[..., Any]:
    # `updated=()` keeps the alias of an abstract method from being abstract too.
    @functools.wraps(method, updated=())
    def alias(*arguments: Any, **options: Any) -> Any:
        warnings.warn(f"{old}() is now {method.__name__}().", DeprecationWarning, stacklevel=2)
        return method(*arguments, **options)

    return alias
