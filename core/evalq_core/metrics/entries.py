"""The ways in which an entry of a benchmark's `metrics` may be written."""

import re
from collections.abc import Mapping
from typing import Any

from evalq_core.errors import InputError
from evalq_core.metrics.options import naming, validated
from evalq_core.spec.metric import MetricSpec

_IDENTIFYING_KEYS = {"name", "kind", "python"}
_FORMS = (
    "Write a metric as `relevance`, `{relevance: {sample: 0.2}}`, "
    "`{name: tone, kind: rubric, criteria: ...}` or `{name: short, python: module:function}`."
)


def read_entry(entry: object) -> MetricSpec:
    fields = _fields(entry)
    kind = _kind(fields)
    name = fields.pop("name", None) or _default_name(kind)
    sample = fields.pop("sample", None)
    if isinstance(fields.get("options"), Mapping):
        fields = {**fields.pop("options"), **fields}
    given = {"name": name, "kind": kind, "options": fields, "sample": sample}
    with naming(str(name)):
        if sample == 1:
            raise InputError(
                "`sample: 1` could mean one case or all. Give a share below 1 or a count above 1, "
                "or leave it out to score every case."
            )
        return validated(MetricSpec, given)


def _fields(entry: object) -> dict[str, Any]:
    if isinstance(entry, str):
        return {"kind": entry.strip()}
    if callable(entry):
        return {"python": entry}
    if isinstance(entry, Mapping):
        if _IDENTIFYING_KEYS & entry.keys():
            return dict(entry)
        if len(entry) == 1:
            [(label, options)] = entry.items()
            if options is None:
                return {"kind": label}
            if isinstance(options, Mapping):
                names_its_code = "kind" in options or "python" in options
                return {"name" if names_its_code else "kind": label, **options}
    raise InputError(f"{repr(entry)[:80]} is not a metric. {_FORMS}")


def _kind(fields: dict[str, Any]) -> str:
    kind, python = fields.pop("kind", None), fields.pop("python", None)
    if callable(python):
        from evalq_core.usercode import reference_to

        python = reference_to(python)
    if python is not None and kind is not None:
        raise InputError(f"A metric has either a `kind` or `python`, not both. {_FORMS}")
    if python is not None and ":" not in str(python):
        raise InputError(f"`python: {python}` must be written package.module:function.")
    kind = python or kind or fields.get("name")
    if not isinstance(kind, str):
        raise InputError(f"A metric has no name. {_FORMS}")
    return kind


def _default_name(kind: str) -> str:
    """A function that was defined again in a notebook has a reference that ends in #2."""
    return re.split("[:.]", kind)[-1].partition("#")[0].strip("<>").lstrip("_")
