"""Generates docs/reference/ from the code: `python -m tests.manual.reference`.

Settings come from the config models and their attribute docstrings, and routes from the services' route
tables. Metrics come from every public function of the daemon that returns them. Each is called with example
data in which nothing is unknown, because an unknown figure has no series. No broker is contacted.
"""

import ast
import asyncio
import collections.abc
import dataclasses
import datetime
import enum
import importlib
import inspect
import itertools
import json
import pkgutil
import tempfile
import types
import typing
from pathlib import Path

import numpy as np
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import exporter
from exporter.assembly import Assembly
from exporter.http.api import Api
from exporter.http.route import PREFIX
from exporter.runtime.exposition import GaugeTable
from geowatch.brokers import BrokerSettings
from geowatch.config.daemon import Config
from geowatch.config.section import section_in
from tests.support.machine import ROOT

FOLDER = ROOT / "docs" / "reference"
NOTICE = "<!-- Generated from the code by `make reference`. Do not edit. -->"

INTRODUCTIONS = {
    "config": """# Config reference

Every key of the exporter's TOML file. [Configuration](../configuration.md) explains paths, overrides and
reloading.""",
    "routes": f"""# Route reference

Every path starts with `{PREFIX}`. [The API](../api.md) explains tokens, scopes and errors.
`GET {PREFIX}/openapi.json` describes each body and reply in full.""",
    "metrics": """# Metric reference

Every metric on `/metrics`. `spatial_*` describes streams, and `geowatch_*` and `process_*` describe the
daemon without its workers. `kafka_*` needs `monitor.kafka_exporter_metrics`.
[Monitoring](../monitoring.md#metrics) explains when a series is absent.""",
}


def table_row(cells):
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def table(columns, rows):
    return "\n".join([table_row(columns), "|---" * len(columns) + "|", *map(table_row, rows)])


def code(names):
    return ", ".join(f"`{name}`" for name in names)


# Types and defaults, for settings and for the fields of requests.

_TYPES = {"string": "text", "path": "path", "date-time": "time", "boolean": "true or false"}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "maxLength": "at most {} characters",
    "maxItems": "at most {} items",
}


def number(value):
    return f"{value:,}".removesuffix(".0")


def type_in_words(schema, definitions):
    """A JSON schema's type and range."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema:
        options = [option for option in schema["anyOf"] if option.get("type") != "null"]
        return " or ".join(type_in_words(option, definitions) for option in options)
    if "enum" in schema or "const" in schema:
        return " / ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
    kind = schema.get("type", "any")
    if "items" in schema:
        words = f"list of {type_in_words(schema['items'], definitions)}"
    elif isinstance(schema.get("additionalProperties"), dict):
        words = f"table of {type_in_words(schema['additionalProperties'], definitions)}"
    elif "properties" in schema:
        words = f"{{{code(schema['properties'])}}}"
    else:
        words = _TYPES.get(schema.get("format")) or _TYPES.get(kind, kind)
    bounds = [text.format(number(schema[key])) for key, text in _BOUNDS.items() if key in schema]
    return ", ".join([words, *bounds])


def fields(model):
    """`(name, field, type, default)` for each field, with the last two in words."""
    schema = model.model_json_schema()
    for name, field in model.model_fields.items():
        own = schema["properties"][field.alias or name]
        default = own.get("default")
        shown = "" if default in (None, [], {}) else f"`{json.dumps(default, ensure_ascii=False)}`"
        kind = type_in_words(own, schema.get("$defs"))
        yield field.alias or name, field, kind, "required" if field.is_required() else shown


# Settings


def descriptions(model):
    """The docstring under each attribute, inherited attributes included."""
    found = {}
    for base in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        [definition] = ast.parse(inspect.getsource(base)).body
        for statement, following in itertools.pairwise(definition.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                found[statement.target.id] = " ".join(following.value.value.split())
    return found


def config_sections(model, path=""):
    """The table of a model's keys, then a section for each model inside it."""
    described = descriptions(model)
    if missing := [name for name in model.model_fields if name not in described]:
        raise ValueError(f"Write a docstring under these fields of {model.__name__}: {', '.join(missing)}")
    keys, sections = [], []
    for name, field, kind, default in fields(model):
        if (section := section_in(field.annotation)) is None:
            keys.append((f"`{name}`", kind, default, described[name]))
            continue
        container = typing.get_origin(field.annotation)
        inner = f"{path}{name}.NAME" if container is dict else f"{path}{name}"
        heading = f"[[{inner}]]" if container is tuple else f"[{inner}]"
        sections += [f"## `{heading}`", described[name], *config_sections(section, f"{inner}.")]
    return ([table(("Key", "Type and range", "Default", "Meaning"), keys)] if keys else []) + sections


# Routes


def route_sections(services, config):
    api = Api(config.http, [route for service in services for route in service.routes()])
    for route in api._routes:
        yield f"## `{route.method} {route.path}`"
        reply = f" Reply: `{route.reply.__name__}`." if route.reply else ""
        costly = " It counts against `http.max_scans`." if route.costly else ""
        yield f"{route.summary}. Scope: `{route.scope}`.{reply}{costly}"
        rows = [
            (f"`{name}`", place, kind, default)
            for place, model in (("query", route.query), ("body", route.body))
            for name, _, kind, default in fields(model)
        ]
        if rows:
            yield table(("Field", "In", "Type and range", "Default"), rows)


# Metrics

_SCALARS = {
    bool: True,
    int: 1,
    float: 1.0,
    str: "x",
    bytes: b"x",
    Path: Path("x"),
    datetime.datetime: datetime.datetime.now(datetime.UTC),
}


def parts(root, depth=2):
    """The daemon's own objects that can be reached from `root`."""
    yield root
    for value in getattr(root, "__dict__", {}).values() if depth else ():
        if type(value).__module__.startswith("exporter."):
            yield from parts(value, depth - 1)


def example(hint, real):
    """A value of this type with every optional part present. Objects that are not data come from `real`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return arguments[0]
    if origin is np.ndarray:
        return np.ones((1, 1))
    if origin in (typing.Union, types.UnionType, typing.Annotated):
        return example(arguments[0], real)
    if origin is tuple and arguments[-1] is not ...:
        return tuple(example(argument, real) for argument in arguments)
    if origin is collections.Counter:
        return collections.Counter([example(arguments[0], real)])
    if origin and issubclass(origin, collections.abc.Mapping):
        return {example(arguments[0], real): example(arguments[-1], real)}
    if origin:
        return (example(arguments[0], real),)
    if hint in _SCALARS:
        return _SCALARS[hint]
    if issubclass(hint, enum.Enum):
        return next(iter(hint))
    if issubclass(hint, BaseModel):
        values = {name: example(field.annotation, real) for name, field in hint.model_fields.items()}
        return hint.model_construct(**values)
    if dataclasses.is_dataclass(hint) or issubclass(hint, tuple):
        return hint(**examples_for(hint, real))
    if existing := [part for part in real if isinstance(part, hint)]:
        return existing[0]
    raise TypeError(f"No example of {hint}: make it a data class, or an attribute of a service.")


def examples_for(function, real):
    hints = typing.get_type_hints(function)
    return {name: example(hints[name], real) for name in inspect.signature(function).parameters}


def metric_functions():
    for found in pkgutil.walk_packages(exporter.__path__, "exporter."):
        if found.name.endswith("__main__"):
            continue
        for name, function in inspect.getmembers(importlib.import_module(found.name), inspect.isfunction):
            returns_metrics = typing.get_args(function.__annotations__.get("return")) == (Metric,)
            if returns_metrics and function.__module__ == found.name and not name.startswith("_"):
                yield function


def metric_row(family):
    """A family's name, type, labels and help, as a scrape shows them."""
    if isinstance(family, GaugeTable):
        [family] = text_string_to_metric_families(b"".join(family.text(family.rows)).decode())
    labels = {label for sample in family.samples for label in sample.labels}
    labels.update(getattr(family, "_labelnames", ()))
    labels.update(["le"] * (family.type == "histogram"))
    name = family.name + "_total" * (family.type == "counter")
    return f"`{name}`", family.type.replace("unknown", "untyped"), code(sorted(labels)), family.documentation


def metric_table(assembly):
    real = [part for service in assembly.services for part in parts(service)]
    sources = [service.metrics() for service in assembly.services]
    sources += [function(**examples_for(function, real)) for function in metric_functions()]
    rows = {row[0]: row for row in map(metric_row, itertools.chain(*sources))}
    return table(
        ("Metric", "Type", "Labels", "Meaning"), sorted(rows.values(), key=lambda row: row[0].strip("`"))
    )


def config_with_every_feature(folder):
    square = {"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]]}
    areas = folder / "areas.geojson"
    features = [{"type": "Feature", "id": "a", "properties": {}, "geometry": square}]
    areas.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    topics = {"input_topic": "raw", "output_topic": "valid", "dlq_topic": "dlq"}
    validator = {**topics, "workers": 0, "areas": areas, "area_id": "id"}
    return Config.model_validate({"kafka": {"bootstrap": "localhost"}, "validator": validator})


async def pages():
    """The text of each page, by its path."""
    with tempfile.TemporaryDirectory() as folder:
        config = config_with_every_feature(Path(folder))
        # A broker connects at its first request. Services only load local files when they start.
        assembly = Assembly(config, BrokerSettings.of(config).connect())
        for service in assembly.services:
            await service.start()
        bodies = {
            "config": config_sections(Config),
            "routes": list(route_sections(assembly.services, config)),
            "metrics": [metric_table(assembly)],
        }
        for service in reversed(assembly.services):
            await service.stop()
    return {
        FOLDER / f"{name}.md": "\n\n".join([NOTICE, INTRODUCTIONS[name], *body]) + "\n"
        for name, body in bodies.items()
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for page, text in asyncio.run(pages()).items():
        page.write_text(text)
        print(page.relative_to(ROOT))
