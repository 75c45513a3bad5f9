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

from geowatch.config.daemon import Config
from geowatch.config.section import check, read_toml, section_in
from geowatch.errors import BadInput

PREFIX = "GEOWATCH_"
# Kubernetes sets such variables for every service, `geowatch-monitor` among them.
_KUBERNETES = re.compile(r"_SERVICE_(HOST|PORT)|_PORT(_\d|$)")


@dataclass(frozen=True)
class Sources:
    file: Path | None = None
    bootstrap: str | None = None
    redis: str | None = None
    topics: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    listen: str | None = None

    def load(self, environment: Mapping[str, str] = os.environ) -> Config:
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
        return check(Config, values, self.file)


def _overrides(environment: Mapping[str, str]) -> Iterator[tuple[str, str, Any]]:
    """`GEOWATCH_MONITOR_INTERVAL` sets `monitor.interval`. Names outside every section are the clients'."""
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
    """Lists and tables are written as in TOML; the model converts anything else from text."""
    if text.startswith(("[", "{")):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"value = {text}")["value"]
    return text
