"""Keeps the sampler's sources in step with the watched topics."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from exporter.monitor.snapshot import WatchedTopic
from exporter.traffic.sampler import Sampler, Source
from exporter.traffic.window import Window
from geowatch.analysis.attribution.sample import Seen
from geowatch.brokers import Record
from geowatch.validation.document import parse
from geowatch.validation.fields import find, id_text
from geowatch.validation.position import position_of
from geowatch.validation.rules import Unfit
from geowatch.validation.settings import RuleSettings

USUAL_RESOLUTION = 7


class _Recipe(NamedTuple):
    """Samples taken under one recipe cannot be pooled with those of another."""

    epoch: int
    rules: RuleSettings
    entity_field: str | None
    resolution: int


def partition_count(watched: WatchedTopic) -> int:
    return max(watched.topic.partitions, default=0) + 1


class Roster:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._recipes: dict[str, _Recipe] = {}

    def update(self, topics: Mapping[str, WatchedTopic], rules: RuleSettings, *, afresh: bool) -> None:
        wanted = {name: _recipe(watched, rules) for name, watched in topics.items() if watched.stream.sample}
        for name, recipe in self._recipes.items():
            if afresh or wanted.get(name) != recipe:
                self._sampler.drop(name)
        for name in wanted.keys() - self._sampler.sources.keys():
            window, recipe = Window(partition_count(topics[name])), wanted[name]
            self._sampler.sources[name] = Source(window, partial(_read, recipe), recipe.resolution)
        self._recipes = wanted


def _recipe(watched: WatchedTopic, rules: RuleSettings) -> _Recipe:
    stream = watched.stream
    resolution = USUAL_RESOLUTION if stream.resolution is None else stream.resolution
    return _Recipe(watched.epoch, rules, stream.entity_field, resolution)


def _read(recipe: _Recipe, record: Record) -> Seen:
    """A value that is not JSON leaves only the key. Event ids are not read: they spread evenly."""
    try:
        event = parse(record.value, recipe.rules)
    except Unfit:
        return Seen(record.key)
    position = position_of(event, recipe.rules)
    entity = id_text(find(event, recipe.entity_field)) if recipe.entity_field else None
    return Seen(record.key, (position[1], position[0]) if position else None, entity)
