"""The models for the validator's state."""

from typing import Literal

from geowatch.api.handover import Handover
from geowatch.api.model import Reply, Request


class Worker(Reply):
    number: int
    pid: int | None
    state: str
    """`starting`, `running`, `waiting` (for the broker or a topic), `paused` or `restarting`."""
    restarts: int = 0
    rate: float | None = None
    error: str | None = None
    salted_version: int | None = None
    """The version of the salted set that the worker uses. Null without `rekey`."""


class RuleCount(Reply):
    rule: str
    mode: Literal["reject", "warn", "off"]
    total: int
    """The number of events that failed the rule, including those that only got a warning."""
    rate: float | None


class Layer(Reply):
    source: str
    areas: int
    age_seconds: float
    """The time since the areas in use were read."""
    error: str | None = None
    """Why the last refresh failed or was refused."""
    refused: bool = False


class ValidatorState(Reply):
    """The validator's state. Counts are since the exporter started; rates are events per second."""

    input_topic: str
    output_topic: str
    dlq_topic: str
    group: str
    shadow: bool = False
    rekey: bool = False
    key_resolution: int | None = None
    """The resolution of the H3 cells by which the output is keyed. Null if events keep their keys."""
    handover: Handover | None = None
    """Null without `rekey`, and until the broker has answered."""
    paused: bool = False
    """True if the breaker is open, or if the guard has refused the first areas layer."""
    pause_reason: str | None = None
    valid: int = 0
    rejected: int = 0
    rekeyed: int = 0
    rate: float | None = None
    rejected_share: float | None = None
    latency_p50: float | None = None
    latency_p99: float | None = None
    delivery_errors: int = 0
    rate_history: list[float] = []
    rejected_rate_history: list[float] = []
    """The recent rates of rejected events, oldest first."""
    rules: list[RuleCount] = []
    workers: list[Worker] = []
    layer: Layer | None = None


class Refresh(Request):
    """Reloads the areas. With `force`, they are accepted even if they would reject many more events."""

    force: bool = False
