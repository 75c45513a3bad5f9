"""Works out who writes a topic's keys: its producers, or the validator under `rekey`."""

from typing import NamedTuple, Protocol


class ValidatorTopics(Protocol):
    """Both the validator's settings and its state in the API have these fields."""

    @property
    def input_topic(self) -> str: ...
    @property
    def output_topic(self) -> str: ...
    @property
    def rekey(self) -> bool: ...
    @property
    def shadow(self) -> bool: ...
    @property
    def key_resolution(self) -> int | None: ...


class KeySource(NamedTuple):
    salted_sets: tuple[str, ...]
    """The topics whose sets decide this topic's keys. For each cell, the first set that lists it wins."""
    rekeyed: bool = False
    """Whether the validator applies this topic's set, so that no producer has to."""
    copied_to: str | None = None
    """The validator's output, if it gets this topic's keys unchanged."""
    rekeyed_to: str | None = None
    """The validator's output, if it gets this topic's records under keys that the validator chooses."""


def key_source(topic: str, validator: ValidatorTopics | None) -> KeySource:
    """A validator in shadow mode writes nothing, so it decides no keys."""
    if validator is None or validator.shadow or topic not in (validator.input_topic, validator.output_topic):
        return KeySource((topic,))
    keeps_keys, output = validator.key_resolution is None, validator.output_topic
    if topic == validator.input_topic:
        copies = keeps_keys and not validator.rekey
        return KeySource((topic,), copied_to=output) if copies else KeySource((topic,), rekeyed_to=output)
    inherited = (validator.input_topic,) if keeps_keys else ()
    return KeySource((topic, *inherited), rekeyed=True) if validator.rekey else KeySource(inherited)
