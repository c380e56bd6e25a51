"""The columns of agents and conversations.

They are read from a case's metadata, and stay there. A column whose values lack the shape is
metadata and no more, since a dataset may use these names for something else.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from evalq_core.cases.case import Case, Recording
from evalq_core.cases.columns import plain_name
from evalq_core.cases.documents import identified_documents
from evalq_core.cases.fields import read_id, refuse_unsupported
from evalq_core.cases.list_cells import parse_list
from evalq_core.cases.messages import Conversation, NotMessages, parse_messages, parse_tool_calls
from evalq_core.cases.source import BadValue, quoted
from evalq_core.cases.transcript import (
    ExpectedCall,
    Message,
    as_messages,
    split_at_answer,
    tool_calls_of,
    whole_conversation,
)
from evalq_core.cases.values import plain

AGENT_NAMES = {
    "messages": ("messages", "conversation", "trajectory"),
    "tool_calls": ("tool_calls", "tools_called"),
    "documents": ("documents",),
    "repeat": ("repeat", "trial", "epoch"),
    "task_id": ("task_id",),
    "expected_tool_calls": (
        "expected_tool_calls",
        "expected_tools",
        "expected_actions",
        "reference_tool_calls",
    ),
    "turns": ("turns",),
    "goal": ("goal",),
    "latency": ("latency_seconds",),
    "cost": ("cost_usd",),
}
_FIELDS = {
    name.replace("_", ""): (rank, field)
    for field, names in AGENT_NAMES.items()
    for rank, name in enumerate(names)
}
_ARGUMENT_KEYS = {"arguments", "args", "kwargs", "input", "input_parameters", "parameters"}

Warn = Callable[[str], None]


def with_agent_columns(case: Case, passages: Any, has_output: bool, warn: Warn) -> Case:
    """The case with what these columns give it. `passages` is the cell of its context.

    Raises BadValue for a conversation that cannot be read, when the row has nothing else.
    """
    columns = _columns(tuple(case.metadata))
    documents = identified_documents(_listed(passages)) if _holds_mappings(passages) else None
    if not (columns or documents):
        return case
    cells = {field: case.metadata[column] for field, column in columns.items()}
    turns, goal = _listed(cells.get("turns")), cells.get("goal")
    case = replace(
        case,
        expected_tool_calls=_expected_calls(columns, cells, warn),
        turns=turns if turns and all(isinstance(turn, str) for turn in turns) else None,
        goal=goal if isinstance(goal, str) and goal.strip() else None,
    )
    recording: Recording = {}
    is_all = not (case.input or case.output or case.expected or case.context)
    if messages := _read(columns, cells, "messages", None if is_all else warn, warn):
        case = _from_conversation(case, messages, columns, has_output, recording)
    calls = _read(columns, cells, "tool_calls", warn, warn)
    if calls and not tool_calls_of(messages):
        case = case if has_output or case.output else replace(case, output="")
        messages = whole_conversation(as_messages(case.input), [], calls, case.output or "")
    if messages:
        recording["messages"] = messages
    retrieved = _listed(cells.get("documents"))
    documents = identified_documents(retrieved or []) or documents
    if documents or retrieved == []:  # An empty list says that retrieval found nothing.
        recording["documents"] = documents or []
    if (latency := _amount(cells.get("latency"))) is not None:
        recording["latency"] = latency
    if (cost := _amount(cells.get("cost"))) is not None:
        recording["cost"] = cost
    return replace(case, recordings=[recording]) if recording else case


def repeat_of(case: Case) -> Any:
    """What the row gives as its repeat, or None."""
    column = _columns(tuple(case.metadata)).get("repeat")
    return None if column is None else case.metadata[column]


@lru_cache(maxsize=256)
def _columns(names: tuple[str, ...]) -> Mapping[str, str]:
    found = [(*_FIELDS[plain_name(name)], name) for name in names if plain_name(name) in _FIELDS]
    return {field: name for _, field, name in sorted(found, reverse=True)}


def _from_conversation(
    case: Case,
    messages: list[Message],
    columns: Mapping[str, str],
    has_output: bool,
    recording: Recording,
) -> Case:
    asked, said = split_at_answer(messages)
    if not has_output:
        case = replace(case, output=said)
    if case.input is not None:
        return case
    if has_output:
        # Such rows have always been told apart without their conversation, and keep their ids.
        return replace(case, input=asked or None, input_varies=True)
    refuse_unsupported(asked)
    recording["is_example"] = True
    repeated = "repeat" in columns
    task = read_id(case.metadata[columns["task_id"]]) if repeated and "task_id" in columns else ""
    id = case.id or task or ""
    metadata = {key: value for key, value in case.metadata.items() if key != columns["messages"]}
    varies = repeated and bool(id)
    return replace(case, id=id, input=asked or None, input_varies=varies, metadata=metadata)


def _read(
    columns: Mapping[str, str],
    cells: Mapping[str, Any],
    field: str,
    excuse: Warn | None,
    warn: Warn,
) -> list[Message]:
    """A column's messages. With no `excuse` to call, ones that cannot be read are refused."""
    items = _listed(cells.get(field))
    if not items:
        return []
    column = f"the column {quoted(columns[field])}"
    try:
        parsed: Conversation = (parse_messages if field == "messages" else parse_tool_calls)(items)
    except NotMessages as problem:
        if excuse is None:
            fix = "Give messages as OpenAI, Anthropic or Gemini write them."
            raise BadValue(f"in {column}, {problem}. {fix}") from None
        if any(isinstance(item, dict) for item in items):
            excuse(f"{column} is kept as metadata only: {problem.kind}.")
        return []
    for kind in sorted(parsed.unsupported):
        warn(f"{column} holds an unsupported part ({kind}). Metrics see a mark in its place.")
    return parsed.messages


def _expected_calls(
    columns: Mapping[str, str], cells: Mapping[str, Any], warn: Warn
) -> list[ExpectedCall] | None:
    items = _listed(cells.get("expected_tool_calls"))
    if items is None:
        return None
    calls = tool_calls_of(_read(columns, cells, "expected_tool_calls", warn, warn))
    if len(calls) != len(items):
        return None
    expected: list[ExpectedCall] = []
    for item, call in zip(items, calls, strict=True):
        if call.arguments is None:
            column = quoted(columns["expected_tool_calls"])
            warn(f"the column {column} is kept as metadata only: arguments must be a JSON object.")
            return None
        stated = isinstance(item, dict) and any(item.get(k) is not None for k in _ARGUMENT_KEYS)
        expected.append({"name": call.name})
        if stated or call.arguments:
            expected[-1]["arguments"] = call.arguments
    return expected


def _listed(value: Any) -> list[Any] | None:
    """A list, or a table's cell that spells one."""
    try:
        items = plain(parse_list(value)) if isinstance(value, str) else value
    except BadValue:
        return None
    return items if isinstance(items, list) else None


def _holds_mappings(passages: Any) -> bool:
    if isinstance(passages, str):
        return passages.startswith("[{")
    return isinstance(passages, list) and any(isinstance(item, dict) for item in passages)


def _amount(value: Any) -> float | None:
    try:
        return float(value) if value is not None and 0 <= float(value) < 1e9 else None
    except (TypeError, ValueError, OverflowError):
        return None
