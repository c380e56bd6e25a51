"""What a call costs, and how much a model can read, from the tables of genai-prices."""

from __future__ import annotations

import re
import threading
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING

from evalq_core.providers.api import Api
from evalq_core.providers.call_context import Charge, Usage
from evalq_core.providers.catalog import AZURE, OLLAMA, PROVIDERS, Provider
from evalq_core.providers.endpoint import Endpoint, endpoint_of
from evalq_core.providers.fields import HourCacheUsage
from evalq_core.spec.model import ModelSpec, Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_MILLION = 1_000_000
_MAKERS = {"claude": "anthropic", "gemini": "gemini", "mistral": "mistral"}
_SNAPSHOT = re.compile(r"-20\d\d-?\d\d-?\d\d$")
_loading = threading.Lock()


def cost_of(
    spec: ModelSpec,
    usage: Usage,
    *,
    service_tier: str | None = None,
    when: datetime | None = None,
    served: object = None,
) -> float | None:
    """US dollars for one call, or None if that is unknown. `served` is the reply's `model`."""
    if spec.price is not None:
        return cost_at(spec.price, usage)
    endpoint = endpoint_of(spec)
    if spec.is_local or _is_self_hosted(endpoint):
        return 0.0
    model = _priced_model(endpoint, served)
    if model is None:
        return None
    tier = {"service_tier": service_tier} if service_tier else None
    return _listed_cost(model.get_prices(when or datetime.now(UTC), tier), usage)


def charge_for(
    spec: ModelSpec, usage: Usage | None, service_tier: str | None = None, served: object = None
) -> Charge:
    """A reply's charge. With no usage its cost is unknown, unless the model is free."""
    if usage is not None:
        cost = cost_of(spec, usage, service_tier=service_tier, served=served)
        return Charge(spec.model, usage, cost)
    price = spec.price
    free = not any(price.model_dump().values()) if price else _is_self_hosted(endpoint_of(spec))
    return Charge(spec.model, Usage(), 0.0 if free else None)


def reported_cost(model: str, usage: Usage) -> float | None:
    """US dollars for the usage that an application reports, whose model's name is all we know."""
    maker = next((name for start, name in _MAKERS.items() if model.startswith(start)), None)
    prefix = model.partition("/")[0]
    named = prefix if prefix in PROVIDERS and PROVIDERS[prefix].priced_as else maker
    name = model.removeprefix(f"{named}/")
    return cost_of(ModelSpec.model_validate({"model": name or model, "provider": named}), usage)


def is_priced(spec: ModelSpec) -> bool:
    return cost_of(spec, Usage()) is not None


def cost_at(price: Price, usage: Usage) -> float:
    """US dollars at a price that the user gave."""
    return _token_cost(usage, price.input, price.output, price.cache_read, price.cache_write)


def listing(spec: ModelSpec) -> ModelInfo | None:
    """The model's entry in the price tables."""
    endpoint = endpoint_of(spec)
    return _listing(endpoint, endpoint.model)


def context_window(api: Api) -> int | None:
    """The tokens that a model holds: as its settings say, or its adapter, or the price tables."""
    if stated := api.spec.context_tokens or api.context_tokens:
        return stated
    model = listing(api.spec)
    return (model and model.context_window) or _owner(api.endpoint).window(api.endpoint.model)


def _is_self_hosted(endpoint: Endpoint) -> bool:
    is_cloud = endpoint.model.endswith("cloud") or "//ollama.com" in endpoint.base_url
    return endpoint.provider.priced_as is None and not (endpoint.provider is OLLAMA and is_cloud)


def _priced_model(endpoint: Endpoint, served: object) -> ModelInfo | None:
    """A deployment's name is its owner's choice, so there the reply knows better.

    Elsewhere only a dated name is believed: llama.cpp has called every model gpt-3.5-turbo.
    """
    named = _listing(endpoint, endpoint.model)
    if not isinstance(served, str) or len(served) > 200:
        return named
    if _owner(endpoint) is AZURE or (named is None and _SNAPSHOT.search(served)):
        return _listing(endpoint, served) or named
    return named


def _listing(endpoint: Endpoint, model: str) -> ModelInfo | None:
    if endpoint.provider.priced_as is None:
        return None
    with _loading:
        return _find(endpoint.provider.priced_as, endpoint.base_url, model)


def _owner(endpoint: Endpoint) -> Provider:
    """The provider whose address it is, also where a `base_url` alone led there."""
    with _loading:
        return _provider_at(endpoint.base_url) or endpoint.provider


@lru_cache(maxsize=256)
def _provider_at(base_url: str) -> Provider | None:
    from genai_prices.data_snapshot import get_snapshot

    try:
        found = get_snapshot().find_provider(None, None, base_url).id
    except LookupError:
        return None
    return next((row for row in PROVIDERS.values() if row.priced_as == found), None)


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
    if isinstance(usage, HourCacheUsage) and (hour_rate := rate("cache_write_1h_mtok")):
        dearer = hour_rate - (rate("cache_write_mtok") or input_rate)
        cost += usage.hour_write_tokens * dearer / _MILLION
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
