"""An answer's conversation as people read it, with the calls that a metric found at fault."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from evalq_core.cases.transcript import ToolCall, count_turns, tool_calls_of
from evalq_core.store.queries.results import CaseResult
from evalq_core.wording import count


@dataclass(frozen=True, slots=True)
class CallFinding:
    """What a metric says of one call: missing, differs, out of order, extra or allowed."""

    verdict: str
    lines: list[str]

    @property
    def is_fault(self) -> bool:
        return self.verdict != "allowed"


@dataclass(frozen=True, slots=True)
class ShownCall:
    """`number` is None for a call in the target's input. Each mark is a metric and its verdict."""

    call: ToolCall
    number: int | None
    marks: list[tuple[str, str]]


@dataclass(frozen=True, slots=True)
class ShownMessage:
    role: str
    text: str
    reasoning: str | None
    calls: list[ShownCall]


@dataclass(frozen=True, slots=True)
class ShownConversation:
    """`missing` holds a metric's name and a call that it expected."""

    size: str
    messages: list[ShownMessage]
    missing: list[tuple[str, str]]


class _Strict(BaseModel):
    """Texts are typed Any, as pydantic refuses a lone surrogate."""

    model_config = ConfigDict(extra="forbid")


class _Missing(_Strict):
    name: Any
    arguments: Any = None

    def __str__(self) -> str:
        return f"{self.name} {'' if self.arguments is None else _json(self.arguments)}".strip()


class _Made(_Strict):
    call: int
    name: Any
    differences: list[Any] = []
    more_differences: bool = False


class _Faults(_Strict):
    matched: int
    missing: list[_Missing] = []
    differing: list[_Made] = []
    out_of_order: list[_Made] = []
    extra: list[_Made] = []
    extras_allowed: bool = False

    def made(self) -> Iterator[tuple[str, _Made]]:
        yield from (("differs", call) for call in self.differing)
        yield from (("out of order", call) for call in self.out_of_order)
        yield from (("allowed" if self.extras_allowed else "extra", call) for call in self.extra)


def conversation_of(result: CaseResult) -> ShownConversation | None:
    """None when the answer is only its text."""
    if not (answer := result.answer) or not answer.messages:
        return None
    marks: dict[int, list[tuple[str, str]]] = defaultdict(list)
    missing = []
    for metric, score in result.scores.items():
        if faults := _faults(score.details):
            missing += [(metric, str(call)) for call in faults.missing]
            for verdict, made in faults.made():
                marks[made.call] += [] if verdict == "allowed" else [(metric, verdict)]
    calls, number = tool_calls_of(answer.messages), 0
    asked = defaultdict(list)
    for call in calls:
        number += call.asked_at >= answer.added_from
        asked[call.asked_at].append(ShownCall(call, number or None, marks[number]))
    results = {call.answered_at for call in calls}
    messages = [
        ShownMessage(each["role"], each["content"], each.get("reasoning_content"), asked[at])
        for at, each in enumerate(answer.messages)
        if at not in results
    ]
    turns = count_turns(answer.messages, answer.added_from)
    size = f"{count(turns, 'turn')}, {count(number, 'tool call')}"
    return ShownConversation(size, messages, missing)


def call_findings(details: Mapping[str, Any] | None) -> list[CallFinding] | None:
    """The details of `tool_calls` in words, or None for details of another shape."""
    if (faults := _faults(details)) is None:
        return None
    findings = [CallFinding("missing", [str(call)]) for call in faults.missing]
    for verdict, made in faults.made():
        lines = [f"call {made.call}, {made.name}", *map(_difference, made.differences)]
        findings.append(CallFinding(verdict, lines + ["and more"] * made.more_differences))
    return findings


def _faults(details: Mapping[str, Any] | None) -> _Faults | None:
    try:
        return _Faults.model_validate(details)
    except ValidationError:
        return None


def _difference(found: Any) -> str:
    if not isinstance(found, dict):
        return _json(found)
    if "invalid_json" in found:
        return f"its arguments are not a JSON object; expected {_json(found.get('expected'))}"
    expected, actual = (_json(found[k]) if k in found else "none" for k in ("expected", "actual"))
    return f"{found.get('argument')}: expected {expected}, got {actual}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
