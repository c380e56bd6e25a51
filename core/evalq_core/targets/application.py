"""What an application returns, whether over HTTP or from a function."""

import math
from collections.abc import Mapping
from typing import Any

from evalq_core.errors import CaseFailed
from evalq_core.providers.call_context import CallContext, Charge, Usage
from evalq_core.providers.prices import cost_at, cost_of
from evalq_core.providers.replies import read_usage
from evalq_core.spec.model import ModelSpec
from evalq_core.spec.target import PythonTarget, UrlTarget
from evalq_core.targets.base import Generation

_PASSAGE_KEYS = ("text", "content", "page_content")


def charge_usage(spec: UrlTarget | PythonTarget, reported: Any, call_context: CallContext) -> bool:
    """Returns False if there was none, which puts the answer outside the run's cost."""
    if not reported:
        return False
    fields = dict(reported) if isinstance(reported, Mapping) else {}
    usage = read_usage(fields)
    if usage is None and fields.get("input_tokens") == 0 == fields.get("output_tokens"):
        usage = Usage()  # It answered without a model.
    model, cost = fields.get("model"), fields.get("cost")
    model = model if isinstance(model, str) and model else None
    if usage is not None and spec.price is not None:
        cost = cost_at(spec.price, usage)
    elif not _is_an_amount(cost):
        cost = cost_of(ModelSpec(model=model), usage) if model and usage else None
    if cost is None and usage == Usage():
        cost = 0.0
    call_context.charge(Charge(model or spec.label, usage or Usage(), cost))
    return True


def generation(output: Any, context: Any, latency: float, metered: bool) -> Generation:
    if not isinstance(output, str):
        found = "nothing" if output is None else f"a value of type {type(output).__name__}"
        raise CaseFailed(f"The target's answer must be text, but it returned {found}.")
    return Generation(output, latency, _passages(context), metered=metered)


def _is_an_amount(cost: Any) -> bool:
    return type(cost) in (int, float) and 0 <= cost < 1e9 and math.isfinite(cost)


def _passages(context: Any) -> list[str] | None:
    if context is None:
        return None
    passages = map(_passage, context if isinstance(context, list | tuple) else [context])
    return [passage for passage in passages if passage.strip()]


def _passage(item: Any) -> str:
    """Text, or a retriever's document that holds it under one of the usual names."""
    if isinstance(item, str):
        return item
    for key in _PASSAGE_KEYS:
        text = item.get(key) if isinstance(item, Mapping) else getattr(item, key, None)
        if isinstance(text, str):
            return text
    raise CaseFailed(
        "The target's context must be text or a list of passages, but it holds a value of type "
        f"{type(item).__name__}."
    )
