"""What a call costs, and how much a model can read, from the tables of genai-prices."""

from __future__ import annotations

import threading
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING

from evalq_core.providers.api import Api
from evalq_core.providers.call_context import Charge, Usage
from evalq_core.providers.registry import endpoint_of
from evalq_core.spec.model import ModelSpec, Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_MILLION = 1_000_000
_loading = threading.Lock()


def cost_of(
    spec: ModelSpec, usage: Usage, *, service_tier: str | None = None, when: datetime | None = None
) -> float | None:
    """US dollars for one call, or None when the model's price is unknown."""
    if spec.price is not None:
        return cost_at(spec.price, usage)
    if spec.is_local:
        return 0.0
    model = listing(spec)
    if model is None:
        return None
    tier = {"service_tier": service_tier} if service_tier else None
    return _listed_cost(model.get_prices(when or datetime.now(UTC), tier), usage)


def charge_for(spec: ModelSpec, usage: Usage | None, service_tier: str | None = None) -> Charge:
    """A reply's charge. With no usage its cost is unknown, unless the model was declared free."""
    if usage is not None:
        return Charge(spec.model, usage, cost_of(spec, usage, service_tier=service_tier))
    free = spec.price is not None and not any(spec.price.model_dump().values())
    return Charge(spec.model, Usage(), 0.0 if free else None)


def is_priced(spec: ModelSpec) -> bool:
    return cost_of(spec, Usage()) is not None


def cost_at(price: Price, usage: Usage) -> float:
    """US dollars at a price that the user gave."""
    return _token_cost(usage, price.input, price.output, price.cache_read, price.cache_write)


def listing(spec: ModelSpec) -> ModelInfo | None:
    """The model's entry in the price tables."""
    endpoint = endpoint_of(spec)
    with _loading:
        return _find(endpoint.provider, endpoint.base_url, spec.model)


def context_window(api: Api) -> int | None:
    """The tokens that a model holds: as its settings say, or its adapter, or the price tables."""
    if stated := api.spec.context_tokens or api.context_tokens:
        return stated
    model = listing(api.spec)
    return model.context_window if model else None


@lru_cache(maxsize=256)
def _find(provider: str, base_url: str, model: str) -> ModelInfo | None:
    from genai_prices.data_snapshot import get_snapshot

    # An address that is no known provider's is often a proxy in front of the adapter's own.
    for provider_id, address in ((None, base_url), (provider, None)):
        try:
            return get_snapshot().find_provider_model(model, None, provider_id, address)[1]
        except LookupError:
            continue
    return None


def _listed_cost(prices: ModelPrice, usage: Usage) -> float | None:
    """The library's own sum takes as long as a fifth of a call. A test holds the two equal."""
    listed = vars(prices)

    def rate(name: str) -> float | None:
        price = listed.get(name)
        if price is None:
            return None
        if not hasattr(price, "tiers"):
            return float(price)
        reached = [tier.price for tier in price.tiers if usage.input_tokens > tier.start]
        return float(reached[-1] if reached else price.base)

    input_rate, output_rate = rate("input_mtok"), rate("output_mtok") or 0
    if input_rate is None:
        return None
    cost = _token_cost(
        usage, input_rate, output_rate, rate("cache_read_mtok"), rate("cache_write_mtok")
    )
    if (reasoning_rate := rate("output_reasoning_mtok")) is not None:
        cost += usage.reasoning_tokens * (reasoning_rate - output_rate) / _MILLION
    return cost + (rate("requests_kcount") or 0) / 1000


def _token_cost(
    usage: Usage, fresh: float, output: float, read: float | None, write: float | None
) -> float:
    fresh_tokens = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
    return (
        fresh_tokens * fresh
        + usage.cache_read_tokens * (fresh if read is None else read)
        + usage.cache_write_tokens * (fresh if write is None else write)
        + usage.output_tokens * output
    ) / _MILLION
