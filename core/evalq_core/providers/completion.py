"""One billed reply of a language model, in whatever dialect its server speaks."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from evalq_core.errors import CaseFailed, ContextTooLong
from evalq_core.providers.call_context import Call, CallContext, Charge, Usage
from evalq_core.providers.dialect import Quirk, Quirks, dialect_of, quirks_behind
from evalq_core.providers.endpoint import Endpoint, endpoint_of
from evalq_core.providers.exchange import attempt, prepare
from evalq_core.providers.faults import Fault
from evalq_core.providers.prices import charge_for
from evalq_core.providers.prompt import RESPONSES, Prompt, body_for, path_for, relevant
from evalq_core.providers.replies import Output, read_output, read_usage
from evalq_core.providers.tokens import fewest_tokens
from evalq_core.spec.model import ModelSpec

_OLLAMA_WINDOWS = [2**power for power in range(11, 19)]


@dataclass(frozen=True, slots=True)
class Completion:
    """`quirks` are those that shaped the request; `body` is the whole reply."""

    output: Output
    latency: float
    quirks: Quirks
    body: dict[str, Any]


@contextmanager
def complete(
    spec: ModelSpec, prompt: Prompt, call_context: CallContext, trying: Quirks = frozenset()
) -> Iterator[Completion]:
    """Charges the reply, and yields it while its permit is still held.

    `trying` are quirks to assume for this call, which it is for the caller to confirm.
    """
    endpoint = endpoint_of(spec)
    prepare(endpoint, spec.timeout)
    dialect = dialect_of(endpoint.base_url, spec.model)
    call = Call(endpoint.base_url, spec, prompt.tokens)
    suspected: Quirks = frozenset()
    while True:
        with call_context.permit(call) as permit:
            # Built after the wait, to profit from what other calls found out meanwhile.
            quirks = relevant(dialect.quirks | suspected | trying, spec, prompt)
            path, body = path_for(spec, quirks), body_for(spec, prompt, quirks)
            reply = attempt(endpoint, path, body, permit, spec.timeout)
            if reply is None:
                continue
            if isinstance(reply, Fault):
                if reply.is_no_route and Quirk.SCHEMA_NEEDS_CHAT in trying:
                    trying -= {Quirk.SCHEMA_NEEDS_CHAT}  # This server has only the Responses API.
                    continue
                found = quirks_behind(reply, body)
                if reply.is_no_route and path == RESPONSES and spec.api == "auto":
                    found = frozenset({Quirk.CHAT_ONLY})
                if found <= quirks:
                    raise reply.error(spec.model, endpoint)
                suspected |= found
                continue
            dialect.learn(suspected)
            for note in notes_on(spec, quirks - trying):
                call_context.note(note)
            output, usage = read_output(reply.body), read_usage(reply.body.get("usage"))
            if usage or output != Output():
                call_context.charge(_charge(spec, usage, reply.body, call_context))
            _check(spec, endpoint, output)
            _check_prompt_was_whole(spec, prompt, usage)
            yield Completion(output, reply.latency, quirks, reply.body)
            return


def notes_on(spec: ModelSpec, quirks: Quirks) -> list[str]:
    return sorted(f"{spec.model} {quirk.value}" for quirk in quirks)


def _charge(
    spec: ModelSpec, usage: Usage | None, body: dict[str, Any], call_context: CallContext
) -> Charge:
    tier = body.get("service_tier")
    charge = charge_for(spec, usage, tier if isinstance(tier, str) else spec.service_tier)
    if usage is None and charge.cost is None:
        call_context.note(f"{spec.model} replied without its usage, so the cost is unknown.")
    return charge


def _check(spec: ModelSpec, endpoint: Endpoint, output: Output) -> None:
    if output.filtered:
        raise CaseFailed(f"The content filter of {spec.model} stopped its reply.")
    if output.failure is not None:
        code = str(output.failure.get("code"))
        about_the_case = any(word in code for word in ("invalid", "context", "content", "policy"))
        fault = Fault.read(
            400 if about_the_case else 500, json.dumps(output.failure), {}, endpoint.secrets
        )
        raise fault.error(spec.model, endpoint)


def _check_prompt_was_whole(spec: ModelSpec, prompt: Prompt, usage: Usage | None) -> None:
    """Ollama cuts a prompt to its window, and says so only by a count that is too round and low."""
    if usage is None or all(abs(usage.input_tokens - size) > 8 for size in _OLLAMA_WINDOWS):
        return
    if usage.input_tokens < fewest_tokens(prompt.text):
        raise ContextTooLong(
            f"The server cut the prompt of {spec.model} to {usage.input_tokens} tokens. Raise its "
            "context length (OLLAMA_CONTEXT_LENGTH), or set `context_tokens` to match it."
        )
