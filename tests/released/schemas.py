"""Describes a JSON Schema by field paths, so that the names of its models do not matter."""

import json

from tests.released.facts import words

LIMITS = {
    "min": ("minimum", "exclusiveMinimum", "minLength", "minItems"),
    "max": ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"),
}


def alternatives(schema, document):
    """The members of a union, with references resolved."""
    if "$ref" in schema:
        target = document
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        return alternatives(target, document)
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return [found for member in members for found in alternatives(member, document)]
    return [schema]


def describe(subject, schema, document, *, is_input):
    """An input may accept more types later. An output keeps its types, because clients parse them."""
    members = alternatives(schema, document)
    types = {member.get("type", "any") for member in members}
    facts = {(subject, "has" if is_input else "is"): words(types)}
    if is_input and "default" in schema and not any("properties" in member for member in members):
        facts[subject, "default"] = json.dumps(schema["default"])
    for member in members:
        if values := member.get("enum") or ("const" in member and [member["const"]]):
            facts[f"{subject} values", "has"] = words(values)
        if is_input:
            for kind, names in LIMITS.items():
                for name in member.keys() & names:
                    facts[subject, kind] = str(member[name])
            if "properties" in member:
                facts[subject, "requires"] = words(member.get("required", ()))
        children = {f".{name}": child for name, child in member.get("properties", {}).items()}
        children |= {f"[{index}]": child for index, child in enumerate(member.get("prefixItems", ()))}
        children |= {"[]": member.get("items"), ".*": member.get("additionalProperties")}
        for step, child in children.items():
            if isinstance(child, dict):
                facts |= describe(subject + step, child, document, is_input=is_input)
    return facts
