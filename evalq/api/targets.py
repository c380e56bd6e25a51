"""Targets as Python gives them, in the form that a benchmark file would."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evalq_core.usercode import reference_to

Target = str | Mapping[str, Any] | Callable[..., Any]


def target_entries(given: Target | Sequence[Target]) -> Any:
    if isinstance(given, list | tuple):
        return [target_entries(target) for target in given]
    if callable(given):
        given = {"python": given}
    if isinstance(given, Mapping) and callable(function := given.get("python")):
        name = getattr(function, "__name__", type(function).__name__)
        return {"name": name, **given, "python": reference_to(function)}
    return given
