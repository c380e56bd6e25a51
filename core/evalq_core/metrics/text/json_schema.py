"""A JSON Schema validator that fetches nothing, and whose `pattern` cannot run for ever."""

from collections.abc import Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.protocols import Validator
from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from evalq_core.errors import CaseFailed, InputError
from evalq_core.metrics.text.pattern_size import check_size

_PATTERN_SECONDS = 1


def validator_for(schema: dict[str, Any], check_formats: bool) -> Validator:
    try:
        draft = validators.validator_for(schema, default=Draft202012Validator)
        draft.check_schema(schema)
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
        _resolve_every_reference(root, REGISTRY.resolver_with_root(root))
    except SchemaError as error:
        raise InputError(f"schema: at {error.json_path}, {error.message[:300]}") from None
    except Unresolvable as error:
        raise InputError(
            f"schema: the $ref {error.ref!r} leads nowhere. Nothing is fetched, "
            "so put what it refers to under $defs."
        ) from None
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise InputError(f"schema: not a JSON Schema ({error})") from None
    bounded = validators.extend(draft, {"pattern": _pattern})  # type: ignore[no-untyped-call]
    # A reference to a root that names its draft would bring the library's own `pattern` back.
    unnamed = {key: value for key, value in schema.items() if key != "$schema"}
    formats = draft.FORMAT_CHECKER if check_formats else None
    validator: Validator = bounded(unnamed, registry=Registry(), format_checker=formats)
    return validator


def _resolve_every_reference(resource: Resource[Any], resolver: Any) -> None:
    if isinstance(resource.contents, dict):
        for keyword in ("$ref", "$dynamicRef"):
            if keyword in resource.contents:
                resolver.lookup(resource.contents[keyword])
    for part in resource.subresources():
        _resolve_every_reference(part, resolver.in_subresource(part))


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    try:
        check_size(pattern)
    except ValueError as error:
        raise CaseFailed(f"The schema's pattern {pattern!r} is too large: {error}") from None
    try:
        if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
            yield ValidationError(f"{value!r} does not match {pattern!r}")
    except TimeoutError:
        raise CaseFailed(
            f"The schema's pattern {pattern!r} ran for over {_PATTERN_SECONDS} s. Simplify it."
        ) from None
