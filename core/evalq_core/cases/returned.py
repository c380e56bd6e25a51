"""The transcript in what a target returned: a function's mapping, or an endpoint's JSON."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from evalq_core.cases.answers import parse_answer
from evalq_core.cases.case import Answer, Case, Timing
from evalq_core.cases.documents import identified_documents
from evalq_core.cases.limits import MAX_CASE_CHARACTERS
from evalq_core.cases.messages import Conversation, NotMessages, parse_messages, parse_tool_calls
from evalq_core.cases.reasoning import without_reasoning
from evalq_core.cases.transcript import (
    Message,
    as_messages,
    count_tool_calls,
    split_at_answer,
    whole_conversation,
)
from evalq_core.errors import UserFault
from evalq_core.jsontext import to_json

USED_KEYS = ("output", "context", "usage", "messages", "tool_calls", "documents")
_KEYS_NAMED = 8


class Returned:
    """What a target returned for a case. A part that cannot be read gets a note, not an error."""

    def __init__(self, fields: Mapping[Any, Any], case: Case, note: Callable[[str], None]) -> None:
        self._fields = fields
        self._note = note
        self._given = as_messages(case.history or case.input)
        self._added = _without(self._given, self._read("messages", parse_messages))
        self._calls = self._read("tool_calls", parse_tool_calls)

    @property
    def last_text(self) -> str | None:
        """The answer of a target that gives no `output`. It is empty if it only called tools."""
        return split_at_answer([*self._calls, *self._added])[1]

    def note_unused(self, also_used: Collection[str] = ()) -> None:
        unused = sorted(
            f"`{str(key)[:40]}`"
            for key in self._fields
            if key not in USED_KEYS and key not in also_used
        )
        if unused:
            named = ", ".join(unused[:_KEYS_NAMED]) + (" and more" * (len(unused) > _KEYS_NAMED))
            self._note(
                f"The target returns {named}, which evalq does not use. It reads "
                f"{', '.join(USED_KEYS)}."
            )

    def answer(
        self,
        output: Any,
        context: Any = None,
        *,
        timing: Timing,
        cut_off: bool = False,
        metered: bool = True,
    ) -> Answer:
        """The answer with its documents, and with the whole conversation if it added to one."""
        added = self._added
        has_calls = self._calls or count_tool_calls(added)
        if has_calls and isinstance(output, str) and output and not without_reasoning(output):
            # The calls are the answer. The reasoning before them stays in the transcript.
            added, output = added or [{"role": "assistant", "content": output}], ""
        answer = parse_answer(output, context, timing=timing, cut_off=cut_off, metered=metered)
        given = self._fields.get("documents")
        if isinstance(given, list | tuple) and not given:  # Retrieval found nothing.
            answer = replace(answer, documents=answer.documents or [])
        elif given:
            if (documents := identified_documents(given)) is None:
                self._note("The target's `documents` are left out: give each an `id` and a `text`.")
            else:
                answer = replace(answer, documents=documents)
        if not (self._added or self._calls):
            return answer
        messages = whole_conversation(self._given, added, self._calls, answer.text)
        if len(to_json(messages)) > MAX_CASE_CHARACTERS:
            raise UserFault(f"A transcript may hold {MAX_CASE_CHARACTERS:,} characters at most.")
        return replace(answer, messages=messages, added_from=len(self._given))

    def _read(self, key: str, parse: Callable[[Any], Conversation]) -> list[Message]:
        if self._fields.get(key) is None:
            return []
        try:
            conversation = parse(self._fields[key])
        except NotMessages as problem:
            # Without its number, so that a run gets one note and not one for each case.
            self._note(f"The target's `{key}` cannot be read, and are left out: {problem.kind}.")
            return []
        for kind in sorted(conversation.unsupported):
            self._note(f"The target's `{key}` hold an unsupported part ({kind}), which is marked.")
        return conversation.messages


def _without(given: list[Message], returned: list[Message]) -> list[Message]:
    """What the target added. Many return the whole conversation, after a system prompt."""
    asked = [_gist(message) for message in given]
    starts = (0, 1) if returned and returned[0]["role"] in ("system", "developer") else (0,)
    for start in starts:
        if [_gist(message) for message in returned[start : start + len(asked)]] == asked:
            return returned[:start] + returned[start + len(asked) :]
    return returned


def _gist(message: Message) -> tuple[str, str]:
    return message["role"], message["content"]
