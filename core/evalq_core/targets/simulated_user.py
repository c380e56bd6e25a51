"""A model that plays the user from a case's goal. Its messages are never cached."""

from collections.abc import Sequence

from evalq_core.cases.reasoning import without_reasoning
from evalq_core.cases.transcript import Message, said_in
from evalq_core.errors import CaseFailed, TransientError
from evalq_core.providers.call_context import CallContext
from evalq_core.providers.completion import complete
from evalq_core.providers.prompt import Prompt
from evalq_core.providers.registry import chat_api
from evalq_core.spec.user import UserSpec

STOP = "###STOP###"
_INSTRUCTIONS = f"""You play a person who is chatting with an assistant. Write only that person's \
next message, short and in their own words. Never write the assistant's part.

Give details as they are needed, not all at once. Use only the facts in your goal: if you are \
asked for something else, say that you do not know.

When the assistant has met the goal, or plainly cannot, reply with {STOP} and nothing else. Do \
not stop while the assistant is waiting for you to answer or confirm something.

Your goal:
"""


def next_message(
    user: UserSpec, goal: str, conversation: Sequence[Message], call_context: CallContext
) -> tuple[str | None, float]:
    """What the user says, or None once it is done, and the seconds that this took."""
    prompt = user_prompt(user, goal, conversation)
    with complete(chat_api(user), prompt, call_context) as (completion, reply):
        text = without_reasoning(completion.text or "").strip()
    if STOP in text:
        if not conversation:
            raise CaseFailed(f"{user.model} stopped before it said anything. Check the `goal`.")
        return None, reply.latency
    if completion.cut_off:
        raise CaseFailed(f"{user.model} ran out of tokens. Raise the user's max_output_tokens.")
    if completion.refusal:
        raise CaseFailed(f"{user.model} refused its part.", {"raw_reply": completion.refusal})
    if not text:
        raise TransientError(f"{user.model} replied without a message.")
    return text, reply.latency


def user_prompt(user: UserSpec, goal: str, conversation: Sequence[Message]) -> Prompt:
    """The conversation from the user's side: roles are swapped, with no tools or reasoning."""
    seen: list[Message] = [{"role": "user", "content": "(The chat is open.)"}]
    for message in conversation:
        role = {"user": "assistant", "assistant": "user"}.get(message["role"])
        if role is None or not (text := said_in(message)).strip():
            continue
        if role == seen[-1]["role"]:
            seen[-1]["content"] += f"\n\n{text}"
        else:
            seen.append({"role": role, "content": text})
    if seen[-1]["role"] != "user":
        seen.append({"role": "user", "content": "(The assistant said nothing.)"})
    return Prompt(_INSTRUCTIONS + goal, seen, user.temperature)
