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
    """Why the worker is not running. For a running worker, what slows it, such as a quota."""
    salted_version: int | None = None
    """The version of the salted set that the worker uses. Null without `rekey`."""


class RuleCount(Reply):
    rule: str
    mode: Literal["reject", "warn", "off"]
    total: int
    """The number of events that failed the rule, including those that only got a warning."""
    rate: float | None


class InputPartition(Reply):
    """The validator's work on one partition of its input. Latencies are recent, in seconds."""

    partition: int | None
    """Null for all partitions from number 128 on, which are counted together."""
    latency_p50: float | None = None
    latency_p99: float | None = None
    rejected: int = 0
    refused: int = 0
    """The rejected events that passed every rule, but that the output topic refused."""
    delivery_errors: int = 0
    lost: int = 0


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
    exactly_once: bool = False
    """Whether the setting of that name is on. On Redis, events are written once without it."""
    rekey: bool = False
    key_resolution: int | None = None
    """The resolution of the H3 cells by which the output is keyed. Null if events keep their keys."""
    handover: Handover | None = None
    """Null without `rekey`, and until the broker has answered."""
    paused: bool = False
    """True if the breaker is open, or if the guard has refused the first areas layer."""
    pause_reason: str | None = None
    pause_rule: str | None = None
    """The rule that most events failed, while the breaker is open."""
    valid: int = 0
    rejected: int = 0
    rekeyed: int = 0
    rate: float | None = None
    rejected_share: float | None = None
    latency_p50: float | None = None
    latency_p99: float | None = None
    delivery_errors: int = 0
    lost_records: int = 0
    """The input records that were deleted before a worker read them. They have no outcome."""
    input_resets: dict[str, int] = {}
    """How often reading could not go on at the commit: `expired`, `truncated`, `past_end` or `recreated`."""
    throttled_seconds: float = 0
    """How long Kafka has delayed the workers for a quota."""
    partitions: list[InputPartition] = []
    rate_history: list[float] = []
    rejected_rate_history: list[float] = []
    """The recent rates of rejected events, oldest first."""
    rules: list[RuleCount] = []
    workers: list[Worker] = []
    layer: Layer | None = None


class Refresh(Request):
    """Reloads the areas. With `force`, they are accepted even if they would reject many more events."""

    force: bool = False
