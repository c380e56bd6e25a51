"""Picks the adapter for a model. No other module imports one."""

from evalq_core.errors import InputError
from evalq_core.providers.api import ChatApi, EmbeddingApi
from evalq_core.providers.endpoint import Endpoint
from evalq_core.providers.openai.chat import OpenAIChat
from evalq_core.providers.openai.endpoint import openai_endpoint
from evalq_core.providers.openai.fields import read_usage
from evalq_core.providers.openai.limits import read_limits
from evalq_core.spec.model import ModelSpec

# A user's application passes on what its own provider told it, in that provider's form.
application_limits, application_usage = read_limits, read_usage


def endpoint_of(spec: ModelSpec) -> Endpoint:
    return openai_endpoint(spec)


def chat_api(spec: ModelSpec) -> ChatApi:
    return OpenAIChat(spec, endpoint_of(spec))


def embedding_api(spec: ModelSpec) -> EmbeddingApi:
    from evalq_core.providers.openai.embeddings import OpenAIEmbeddings  # It loads numpy.

    return OpenAIEmbeddings(spec, endpoint_of(spec))


def check_key(spec: ModelSpec) -> None:
    """Raises InputError if this process lacks the key that calls to the model need."""
    if not spec.is_local and (problem := endpoint_of(spec).problem()):
        raise InputError(f"Cannot call {spec.model}: {problem}")
