"""Merges the config file, `GEOWATCH_*` variables and flags; each overrides those before it."""

import contextlib
import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from geowatch.config.broker import BrokerSections
from geowatch.config.daemon import Config
from geowatch.config.fields import FieldPaths
from geowatch.config.monitor import StreamSettings
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import RuleSettings
from geowatch.config.salting import SaltingSettings
from geowatch.config.section import ConfigPath, Model, Section, check, read_toml, section_in
from geowatch.errors import BadInput

PREFIX = "GEOWATCH_"
# Kubernetes sets such variables for every service, `geowatch-monitor` among them.
_KUBERNETES = re.compile(r"_SERVICE_(HOST|PORT)|_PORT(_\d|$)")


@dataclass(frozen=True)
class Sources:
    """The config file and the flags that override it."""

    file: Path | None = None
    bootstrap: str | None = None
    redis: str | None = None
    topics: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    listen: str | None = None
    watch: bool = False
    """Reload when the file, or a token or certificate that it names, changes."""

    def load(self, environment: Mapping[str, str] = os.environ) -> Config:
        return check(Config, self.merge(environment), self.file)

    def merge(self, environment: Mapping[str, str]) -> dict[str, Any]:
        values = read_toml(self.file) if self.file else {}
        flags = (
            ("kafka", "bootstrap", self.bootstrap),
            ("redis", "url", self.redis),
            ("http", "listen", self.listen),
        )
        for section, key, value in (*_overrides(environment), *flags):
            if value is not None and isinstance(table := values.setdefault(section, {}), dict):
                table[key] = value
        if self.groups and not self.topics:
            raise BadInput("--group needs a --topic to watch it on.")
        if self.topics:
            values["streams"] = [{"topic": topic, "groups": self.groups or None} for topic in self.topics]
        return values


class _ValidatorKeys(Section, coerce_numbers_to_str=True):
    """Keys of `ValidatorSettings`, without its need for three topics."""

    input_topic: str | None = None
    areas: ConfigPath | None = None
    area_id: str | None = None


class _RegistrySection(Section):
    registry: RegistrySettings | None = None


class PartialConfig:
    """An exporter's config for a CLI command. It ignores variables, and checks only the keys that are used.

    So a file with only the rules is enough to validate, and a dry run needs no broker's secrets.
    """

    def __init__(self, sources: Sources) -> None:
        self._file = sources.file
        self._values = sources.merge({})

    def rules(self) -> RuleSettings:
        return self._section("validator", RuleSettings, *RuleSettings.model_fields)

    def has(self, section: str) -> bool:
        return bool(self._values.get(section))

    def registry(self) -> RegistrySettings | None:
        return self._check(self._values, _RegistrySection, "registry").registry

    def input_topic(self) -> str | None:
        return self._section("validator", _ValidatorKeys, "input_topic").input_topic

    def areas_file(self) -> Path | None:
        return self._section("validator", _ValidatorKeys, "areas").areas

    def area_id(self) -> str | None:
        return self._section("validator", _ValidatorKeys, "area_id").area_id

    def salted_topic(self) -> str:
        return self._section("salting", SaltingSettings, "topic").topic

    def entity_field(self, topic: str) -> str | None:
        return self._check(self._stream(topic), StreamSettings, "topic", "entity_field").entity_field

    def field_paths(self, topic: str) -> FieldPaths:
        return self._check(self._stream(topic), FieldPaths, *FieldPaths.model_fields)

    def _stream(self, topic: str) -> dict[str, Any]:
        """Merge the entries that name the topic. The first one that sets a key wins."""
        streams = self._values.get("streams")
        merged = {"topic": topic}
        for stream in streams if isinstance(streams, list) else ():
            if isinstance(stream, dict) and stream.get("topic") == topic:
                merged = stream | merged
        return merged

    def broker(self) -> BrokerSections:
        if len(self._values.keys() & BrokerSections.model_fields) != 1:
            raise BadInput("Name one broker: --bootstrap HOST:PORT, --redis URL, or --config FILE.")
        return self._check(self._values, BrokerSections, *BrokerSections.model_fields)

    def _section(self, name: str, model: type[Model], *keys: str) -> Model:
        table = self._values.get(name, {})
        if not isinstance(table, dict):
            raise BadInput(f"{name} in the config file must be a section: write [{name}].")
        return self._check(table, model, *keys)

    def _check(self, table: dict[str, Any], model: type[Model], *keys: str) -> Model:
        return check(model, {key: table[key] for key in keys if key in table}, self._file)


def _overrides(environment: Mapping[str, str]) -> Iterator[tuple[str, str, Any]]:
    """Yield the overrides: `GEOWATCH_MONITOR_INTERVAL` sets `monitor.interval`. Skip clients' variables."""
    for section, field in Config.model_fields.items():
        model = section_in(field.annotation)
        if model is None or section == "streams":
            continue
        prefix = f"{PREFIX}{section.upper()}_"
        known = {prefix + key.upper(): key for key in model.model_fields}
        for name in environment:
            if name in known:
                yield section, known[name], _value(environment[name])
            elif name.startswith(prefix) and not _KUBERNETES.search(name):
                nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
                raise BadInput(f"Unknown variable {name} (did you mean {nearest}?).")


def _value(text: str) -> Any:
    """Parse a list or a table as TOML. The model converts any other value from text."""
    if text.startswith(("[", "{")):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"value = {text}")["value"]
    return text
