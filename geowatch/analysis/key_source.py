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


class KeySource(NamedTuple):
    salted_sets: tuple[str, ...]
    """The topics whose sets decide this topic's keys. For each cell, the first set that lists it wins."""
    rekeyed: bool = False
    """Whether the validator applies this topic's set, so that no producer has to."""
    copied_to: str | None = None
    """The validator's output, if it gets this topic's keys unchanged."""
    rekeyed_to: str | None = None
    """The validator's output, if it gets this topic's records and has a set of its own applied."""


def key_source(topic: str, validator: ValidatorTopics | None) -> KeySource:
    if validator is None or topic not in (validator.input_topic, validator.output_topic):
        return KeySource((topic,))
    if topic == validator.input_topic:
        output = validator.output_topic
        return (
            KeySource((topic,), rekeyed_to=output)
            if validator.rekey
            else KeySource((topic,), copied_to=output)
        )
    if validator.rekey:
        return KeySource((topic, validator.input_topic), rekeyed=True)
    return KeySource((validator.input_topic,))
