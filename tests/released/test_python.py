"""The released Python names, with their members and signatures. An alias counts as the name itself."""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import typing
from pathlib import Path

import pydantic
import pytest

from geowatch.api.client import Client
from geowatch.api.endpoint import Endpoint
from geowatch.api.state import Verdict
from geowatch.routing import Follower, Router
from geowatch.validation.checker import Checker
from geowatch.validation.layers import load_areas
from geowatch.validation.position import read_position
from geowatch.validation.settings import RuleSettings
from tests.released import facts
from tests.released.facts import words
from tests.released.scenario import AREAS, EVENT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

API = ("client", "endpoint", "model", "cells", "deadletters", "plan", "salting", "state", "validator")
MODULES = ("routing", "brokers", "errors", *(f"api.{module}" for module in API))
SINGLE_NAMES = (
    "api.transport.Unreachable",
    "validation.checker.Checker",
    "validation.settings.RuleSettings",
    "validation.layers.load_areas",
    "validation.position.read_position",
)
PROTOCOLS = ("__len__", "__iter__", "__getitem__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def exported_names():
    """What this tree offers: each module's `__all__`, or else the public names that it defines."""
    for path in MODULES:
        module = importlib.import_module(f"geowatch.{path}")
        defined = []
        for node in ast.parse(inspect.getsource(module)).body:
            targets = getattr(node, "targets", [getattr(node, "target", node)])
            defined += [getattr(target, "id", getattr(target, "name", "_")) for target in targets]
        yield from (f"{path}.{name}" for name in getattr(module, "__all__", defined) if name[0] != "_")
    yield from SINGLE_NAMES


def resolve(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"geowatch.{module}"), name, None)


def spell(value):
    """A value as text that holds no class name."""
    if isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(value) or callable(value):
        return "an object"
    if isinstance(value, enum.Enum):
        return spell(value.value)
    if isinstance(value, set | frozenset):
        return words(value)
    return repr(str(value) if isinstance(value, Path) else value)


def describe_call(subject, function):
    """Parameters may be added if they are optional and move no released one."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    found = {
        (subject, "order"): " ".join(p.name for p in named if p.kind != p.KEYWORD_ONLY),
        (subject, "has"): words(p.name for p in named if p.kind != p.POSITIONAL_ONLY),
        (subject, "requires"): words(p.name for p in named if p.default is p.empty),
    }
    if facts.FREEZING and set(found[subject, "has"].split()) <= set(found[subject, "order"].split()):
        del found[subject, "has"]  # The order already names every parameter.
    return found | {
        (f"{subject} {p.name}", "default"): spell(p.default) for p in named if p.default is not p.empty
    }


def member_names(cls):
    """The public members and the protocols that geowatch defines, without those of library bases."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("geowatch")]
    names = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if name[0] != "_" or name in PROTOCOLS} - {
        "model_config",
        "model_post_init",
    }


def describe_members(subject, cls, names):
    found = {(subject, "has"): words(names)}
    for name in sorted(names):
        if name[0] != "_" and inspect.isroutine(member := getattr(cls, name, None)):
            found |= describe_call(f"{subject}.{name}()", member)
            if inspect.iscoroutinefunction(member) or inspect.iscoroutinefunction(inspect.unwrap(member)):
                found[f"{subject}.{name}()", "is"] = "async"
    if issubclass(cls, tuple):
        # Callers unpack a tuple, so a new field would break them.
        found[f"{subject} tuple", "is"] = " ".join(cls._fields)
    return found


def methods_to_implement(subject, cls):
    """The released abstract methods, and those that a subclass with only these would still lack."""
    if facts.FREEZING:
        return cls.__abstractmethods__
    released = facts.read("python").get((f"{subject} subclass", "requires"), "").split()
    subclass = type("UsersSubclass", (cls,), {name: lambda self: None for name in released})
    return {*released, *subclass.__abstractmethods__}


def describe_class(subject, cls, errors):
    found = describe_members(subject, cls, member_names(cls))
    if issubclass(cls, Exception):
        found[f"{subject} bases", "has"] = words(
            path for path, base in errors.items() if issubclass(cls, base)
        )
    elif issubclass(cls, pydantic.BaseModel):
        fields = cls.model_fields
        found[f"{subject}()", "requires"] = words(name for name in fields if fields[name].is_required())
        for name, field in fields.items():
            if not field.is_required():
                found[f"{subject}.{name}", "default"] = spell(field.get_default(call_default_factory=True))
    else:
        found |= describe_call(f"{subject}()", cls)
        if inspect.isabstract(cls):
            found[f"{subject} subclass", "requires"] = words(methods_to_implement(subject, cls))
    return found


def test_names_and_signatures():
    if facts.FREEZING:
        paths = list(exported_names())
    else:
        paths = [
            subject.removeprefix("import ") for subject, _ in facts.read("python") if "import " in subject
        ]
    values = {path: value for path in paths if (value := resolve(path)) is not None}
    classes = {path: value for path, value in values.items() if inspect.isclass(value)}
    errors = {path: cls for path, cls in classes.items() if issubclass(cls, Exception)}
    found = {}
    for path, value in values.items():
        if typing.get_origin(value) is not None:
            found[f"import {path}", "is"] = "a type"
            if typing.get_origin(value) is typing.Literal:
                found[path, "has"] = words(typing.get_args(value))
        elif path in classes:
            found[f"import {path}", "is"] = "a class"
            found |= describe_class(path, value, errors)
        elif callable(value):
            found[f"import {path}", "is"] = "a function"
            found |= describe_call(f"{path}()", value)
        else:
            found[f"import {path}", "is"] = "a constant"
            if isinstance(value, tuple):
                found[path, "has"] = words(value)
            else:
                found[path, "is"] = spell(value)
    facts.assert_compatible("python", found)


def test_returned_objects_and_instance_attributes():
    areas = load_areas(AREAS, "id")
    checker = Checker(RuleSettings(), areas)
    outcomes = checker.check([json.dumps(EVENT).encode(), b"not JSON"])
    position = read_position(json.dumps(EVENT).encode(), RuleSettings())
    assert (outcomes[0].failure, outcomes[0].area_id, outcomes[0].position) == (None, "a", (-73.98, 40.75))
    assert (outcomes[1].failure.rule, position) == ("STR_PARSE_001", (40.75, -73.98, "e1"))
    objects = {
        "areas": areas,
        "checker": checker,
        "outcomes": outcomes,
        "outcome": outcomes[0],
        "failure": outcomes[1].failure,
        "position": position,
        "client": Client(Endpoint()),
        "router": Router(7),
        "follower": Follower.http(Router(7), "rides", Endpoint().url),
    }
    found = {}
    for subject, value in objects.items():
        attributes = {name for name in getattr(value, "__dict__", ()) if name[0] != "_"}
        # python.txt already has the class members of what can be imported.
        members = (
            set() if subject in ("checker", "client", "router", "follower") else member_names(type(value))
        )
        found |= describe_members(subject, type(value), members | attributes)
    facts.assert_compatible("objects", found)


def test_the_verdicts_are_a_closed_list():
    assert set(typing.get_args(Verdict)) == set(facts.VERDICT_EXIT_CODES)


def test_rule_ids():
    """Each id still belongs to the same fault. test_running.py pins the validator's own STR_OUTPUT_001."""
    changes = {
        "STR_LIMIT_001": {"padding": "x" * (1 << 20)},
        "STR_SCHEMA_001": {"ts": None},
        "STR_CRS_001": {"crs": "EPSG:3857"},
        "STR_RANGE_001": {"geometry": "POINT (200 95)"},
        "STR_GEOM_001": {"geometry": "POINT (oops"},
        "STR_GEOM_002": {"geometry": "POLYGON EMPTY"},
        "STR_GEOM_003": {"geometry": "POLYGON ((0 0, 1 1, 1 0, 0 1, 0 0))"},
        "STR_AOI_001": {"geometry": "POINT (10 10)"},
    }
    values = {rule: json.dumps(EVENT | change).encode() for rule, change in changes.items()}
    values["STR_PARSE_001"] = b"not JSON"
    outcomes = Checker(RuleSettings(), load_areas(AREAS, "id")).check(list(values.values()))
    assert [failure.rule for failure in outcomes.failures] == list(values)
