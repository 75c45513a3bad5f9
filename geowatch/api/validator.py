"""What the validator's workers are doing."""

from typing import Literal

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
    """Of the set that it applies, with `rekey`."""


class RuleCount(Reply):
    rule: str
    mode: Literal["reject", "warn", "off"]
    total: int
    """Events that failed it, whether rejected or only warned of."""
    rate: float | None


class Layer(Reply):
    source: str
    areas: int
    age_seconds: float
    """Since the layer in use was read."""
    error: str | None = None
    """Why the last refresh failed or was refused."""
    refused: bool = False


class ValidatorState(Reply):
    input_topic: str
    output_topic: str
    dlq_topic: str
    group: str
    shadow: bool = False
    rekey: bool = False
    paused: bool = False
    """The breaker is open, or the guard has refused the first layer."""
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
    """Recent rates, oldest first."""
    rules: list[RuleCount] = []
    workers: list[Worker] = []
    layer: Layer | None = None


class Refresh(Request):
    force: bool = False
