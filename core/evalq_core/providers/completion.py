"""One billed reply of a language model: permit, send, charge and retry."""

from collections.abc import Iterator
from contextlib import contextmanager

from evalq_core.errors import CaseFailed
from evalq_core.providers.api import ChatApi, Completion
from evalq_core.providers.call_context import Call, CallContext
from evalq_core.providers.exchange import Reply, attempt, prepare
from evalq_core.providers.faults import Fault
from evalq_core.providers.prices import charge_for
from evalq_core.providers.prompt import Prompt


@contextmanager
def complete(
    api: ChatApi, prompt: Prompt, call_context: CallContext
) -> Iterator[tuple[Completion, Reply]]:
    """Gets a reply and charges it, then yields it, decoded and raw, inside its permit."""
    prepare(api)
    model, call = api.spec.model, Call(api.endpoint.base_url, api.spec, prompt.tokens)
    while True:
        with call_context.permit(call) as permit:
            # Encoded after the wait, to profit from what other calls found out meanwhile.
            reply = attempt(api, api.encode(prompt), permit, api.fold)
            if reply is None:
                continue
            if isinstance(reply, Fault):
                raise reply.error(model, api.endpoint)
            completion = api.decode(prompt, reply.body)
            for note in completion.notes:
                call_context.note(note)
            if completion.is_billed:
                charge = charge_for(
                    api.spec, completion.usage, completion.service_tier, reply.body.get("model")
                )
                if completion.usage is None and charge.cost is None:
                    call_context.note(f"{model} replied without its usage, so the cost is unknown.")
                call_context.charge(charge)
            if completion.filtered:
                raise CaseFailed(f"The content filter of {model} stopped its reply.")
            if completion.error:
                raise completion.error
            yield completion, reply
            return
