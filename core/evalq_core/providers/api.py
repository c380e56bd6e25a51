"""The provider interface. An adapter implements it, and `registry` picks the adapter."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from evalq_core.errors import EvalqError
from evalq_core.providers.call_context import AnnouncedLimits, Usage
from evalq_core.providers.endpoint import Endpoint
from evalq_core.providers.faults import Fault
from evalq_core.providers.prompt import Prompt
from evalq_core.providers.streams.fold import ApiFold
from evalq_core.spec.model import ModelSpec

if TYPE_CHECKING:
    from httpx2 import Response

Body = dict[str, Any]


class Request(NamedTuple):
    path: str
    body: Body


@dataclass(slots=True)
class Completion:
    """A language model's reply. `error` is raised, and `notes` kept, once it has been charged."""

    text: str | None = None
    refusal: str | None = None
    cut_off: bool = False
    filtered: bool = False
    reasoning: str | None = None  # Where the server sends it apart from the text.
    messages: list[Body] = field(default_factory=list)  # As the API wrote them, with tool calls.
    error: EvalqError | None = None
    usage: Usage | None = None
    service_tier: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_billed(self) -> bool:
        has_output = self.text is not None or self.refusal is not None
        return bool(has_output or self.usage or self.cut_off or self.filtered or self.error)


class Client(Protocol):
    """A provider's SDK. It returns a reply of any status, and raises TransientError for none."""

    def post(self, path: str, body: Body) -> "Response": ...

    def get(self, path: str) -> "Response": ...

    def reading(self, response: "Response") -> AbstractContextManager[None]:
        """For the body of a reply to a request that streams, which `post` leaves unread."""


class Api(Protocol):
    """One model at one endpoint. Only `client` loads the provider's SDK."""

    spec: ModelSpec
    endpoint: Endpoint

    @property
    def context_tokens(self) -> int | None:
        """The model's context window, where the adapter knows better than the price tables."""

    def client(self, timeout: float) -> Client: ...

    def fault(self, response: "Response", body: Body | None) -> Fault | None:
        """The error in a reply, if it has one. `body` is the JSON object of a 2xx."""

    def limits(self, headers: Mapping[str, str]) -> AnnouncedLimits:
        """The rate limits that a reply announces."""

    def adapt(self, request: Request, fault: Fault) -> bool:
        """Changes how a rejected request is encoded. False if no change would help."""


class ChatApi(Api, Protocol):
    """A language model's API. Each question gets its own, which knows what was tried for it."""

    def encode(self, prompt: Prompt) -> Request: ...

    def fold(self) -> ApiFold:
        """An empty fold for the reply to the request that was last encoded, should it stream."""

    def decode(self, prompt: Prompt, body: Body) -> Completion:
        """Reads the reply to the request that was last encoded."""

    def schema_missed(self, completion: Completion) -> None:
        """Hears that the reply did not fit the prompt's schema, and may ask another way next."""

    def schema_met(self, completion: Completion) -> tuple[str, ...]:
        """Hears that the reply fitted. Returns the notes on what it took to get one."""


@dataclass
class BatchLimits:
    """The most that one embeddings request may hold. They shrink as a server refuses."""

    inputs: int
    tokens: int


class EmbeddingApi(Api, Protocol):
    """An embedding model's API, shared by every thread."""

    batch_limits: BatchLimits

    def encode(self, texts: list[str]) -> Request: ...

    def decode(self, body: Body) -> tuple[list[Any], Usage | None]:
        """The vectors, in the order of the texts, and the usage. An unreadable vector is None."""
