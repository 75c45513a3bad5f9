"""A msgspec struct made to measure for a set of dotted field paths."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec


class Wanted(NamedTuple):
    path: str
    kind: Any
    required: bool
    blank: Any
    """The value where the field is absent, and in the struct that stands for an undecodable event."""


def build_struct(wanted: Mapping[str, Wanted]) -> tuple[type, Any, dict[str, str]]:
    """The type, its blank instance, and each label's dotted attribute. Clashing paths: ValueError."""
    branches: defaultdict[str, dict[str, Wanted]] = defaultdict(dict)
    for label, field in wanted.items():
        name, _, rest = field.path.partition(".")
        branches[name][label] = field._replace(path=rest)

    fields: list[Any] = []
    blanks: dict[str, Any] = {}
    attributes: dict[str, str] = {}
    for number, (name, inner) in enumerate(branches.items()):
        attribute = f"field{number}"
        if all(field.path for field in inner.values()):
            kind, blank, deeper = build_struct(inner)
            attributes |= {label: f"{attribute}.{dotted}" for label, dotted in deeper.items()}
        elif len(inner) == 1:
            ((label, (_, kind, _, blank)),) = inner.items()
            attributes[label] = attribute
        else:
            raise ValueError(f"{name} is wanted in two ways")
        required = any(field.required for field in inner.values())
        default = msgspec.NODEFAULT if required else blank
        fields.append((attribute, kind, msgspec.field(name=name, default=default)))
        blanks[attribute] = blank
    struct = msgspec.defstruct("Fields", fields, kw_only=True, frozen=True, gc=False)
    return struct, struct(**blanks), attributes
