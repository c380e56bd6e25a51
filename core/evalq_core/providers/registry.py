"""Picks the adapter for a model. No other module imports one."""

from collections.abc import Mapping
from importlib.util import find_spec

from evalq_core.errors import InputError
from evalq_core.providers.anthropic import limits as anthropic_limits
from evalq_core.providers.anthropic.chat import NEEDS_THE_EXTRA, AnthropicChat
from evalq_core.providers.api import ChatApi, Completion, EmbeddingApi
from evalq_core.providers.call_context import AnnouncedLimits
from evalq_core.providers.catalog import ANTHROPIC
from evalq_core.providers.endpoint import endpoint_of
from evalq_core.providers.fields import read_usage
from evalq_core.providers.openai import chat_completions
from evalq_core.providers.openai.chat import OpenAIChat
from evalq_core.providers.openai.limits import read_limits
from evalq_core.spec.model import ModelSpec

# A user's application passes on what its own provider told it, in that provider's form.
application_usage = read_usage


def application_limits(headers: Mapping[str, str]) -> AnnouncedLimits:
    return read_limits(headers) or anthropic_limits.read_limits(headers)


def application_ending(finish_reason: object) -> tuple[Completion, bool]:
    """What the finish reason in an application's stream means, and whether it is a failure."""
    ending, failure = chat_completions.decode({"choices": [{"finish_reason": finish_reason}]})
    return ending, failure is not None


def chat_api(spec: ModelSpec) -> ChatApi:
    endpoint = endpoint_of(spec)
    if endpoint.provider is ANTHROPIC:
        return AnthropicChat(spec, endpoint)
    if endpoint.provider.prefers_chat and spec.api == "auto":
        spec = spec.model_copy(update={"api": "chat"})
    return OpenAIChat(spec, endpoint)


def embedding_api(spec: ModelSpec) -> EmbeddingApi:
    from evalq_core.providers.openai.embeddings import OpenAIEmbeddings  # It loads numpy.

    endpoint = endpoint_of(spec)
    if endpoint.provider is ANTHROPIC:
        raise InputError(f"{spec.model} cannot be the embedder: Anthropic has no embeddings API.")
    return OpenAIEmbeddings(spec, endpoint)


def check_key(spec: ModelSpec) -> None:
    """Raises InputError if this process lacks the key or the SDK that the model needs."""
    if spec.is_local:
        return
    endpoint = endpoint_of(spec)
    lacks_sdk = endpoint.provider is ANTHROPIC and find_spec("anthropic") is None
    if problem := NEEDS_THE_EXTRA if lacks_sdk else endpoint.problem():
        raise InputError(f"Cannot call {spec.model}: {problem}")
