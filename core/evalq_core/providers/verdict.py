"""Finds a judge's final verdict in its reply, and holds it to the schema. Nothing is repaired."""

import json
import math
import re
from typing import Any

from evalq_core.cases.reasoning import CLOSING_TAG, OPENING_TAG

Schema = dict[str, Any]

_LANDMARK = re.compile(rf'\{{\s*"|(?P<opening>{OPENING_TAG})|{CLOSING_TAG}', re.IGNORECASE)
_MOST_BROKEN_OBJECTS = 100
_decode_at = json.JSONDecoder().raw_decode
_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}
_KEYWORDS = frozenset(
    {"type", "enum", "minimum", "maximum", "items", "properties", "required"}
    | {"additionalProperties", "description", "title", "$defs"}
)


class Unusable(Exception):
    """A reply with no valid verdict. It says why, in words for both the judge and the user."""


def read_verdict(text: str, schema: Schema) -> dict[str, Any]:
    verdict: dict[str, Any] = _conform(_last_object(text, schema), schema, schema, "the verdict")
    return verdict


def _last_object(text: str, schema: Schema) -> dict[str, Any]:
    """A draft never counts: not one among thoughts, nor one before a verdict that breaks off."""
    found: dict[str, Any] | None = None
    thinking, position, broken = False, 0, 0
    while landmark := _LANDMARK.search(text, position):
        position = landmark.end()
        if not landmark[0].startswith("{"):
            found, thinking = None, bool(landmark["opening"])
        elif not thinking:
            try:
                value, position = _decode_at(text, landmark.start())
            except (ValueError, RecursionError):
                found, broken = None, broken + 1
                if broken > _MOST_BROKEN_OBJECTS:
                    break
                continue
            if not value.keys().isdisjoint(schema.get("properties", value)):
                found = value
    if found is None:
        raise Unusable("it holds no whole JSON verdict")
    return found


def _conform(value: Any, schema: Schema, root: Schema, place: str) -> Any:
    """The value with its labels in the schema's letter case. Far cheaper than jsonschema."""
    if type(value) is float:
        if not math.isfinite(value):
            raise Unusable(f"{place} is not a finite number")
        if schema.get("type") == "integer" and value.is_integer():
            value = int(value)
    if (kinds := schema.get("type")) is not None:
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if not any(type(value) in _TYPES[kind] for kind in kinds):
            raise Unusable(f"{place} is not of type {' or '.join(kinds)}")
    if "enum" in schema:
        value = _label(value, schema["enum"], place)
    if isinstance(value, dict):
        value = _conform_object(value, schema, root, place)
    elif isinstance(value, list):
        item = schema.get("items", {})
        value = [_conform(each, item, root, f"an item of {place}") for each in value]
    elif type(value) in (int, float):
        _check_range(value, schema, place)
    if not schema.keys() <= _KEYWORDS:
        _check_rare_keywords(value, schema, root, place)
    return value


def _conform_object(value: dict[str, Any], schema: Schema, root: Schema, place: str) -> Any:
    properties = schema.get("properties", {})
    for name in schema.get("required", ()):
        if name not in value:
            raise Unusable(f"{place} lacks `{name}`")
    if schema.get("additionalProperties") is False and not value.keys() <= properties.keys():
        raise Unusable(f"{place} has a property that the schema does not")
    return {
        name: _conform(member, properties[name], root, f"`{name}`")
        if name in properties
        else member
        for name, member in value.items()
    }


def _label(value: Any, labels: list[Any], place: str) -> Any:
    if any(
        value == label and isinstance(value, bool) is isinstance(label, bool) for label in labels
    ):
        return value
    if isinstance(value, str):
        alike = [x for x in labels if isinstance(x, str) and x.casefold() == value.casefold()]
        if len(alike) == 1:
            return alike[0]
    raise Unusable(f"{place} is not one of {', '.join(map(str, labels))}")


def _check_range(number: float, schema: Schema, place: str) -> None:
    if number < schema.get("minimum", number):
        raise Unusable(f"{place} is below {schema['minimum']}")
    if number > schema.get("maximum", number):
        raise Unusable(f"{place} is above {schema['maximum']}")


def _check_rare_keywords(value: Any, schema: Schema, root: Schema, place: str) -> None:
    from jsonschema import Draft202012Validator

    if not Draft202012Validator(root).evolve(schema=schema).is_valid(value):
        raise Unusable(f"{place} is not valid under the schema")
