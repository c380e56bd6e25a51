"""A run as JSON Lines: one line for each case and repeat."""

from typing import Any, BinaryIO

from evalq_core.jsontext import to_json_bytes
from evalq_core.store.database import Database
from evalq_core.store.queries.results import CaseResult, MetricResult, case_results
from evalq_core.store.schema.tables import Run


def write_jsonl(database: Database, run: Run, out: BinaryIO) -> None:
    for result in case_results(database, run, transcripts=True):
        out.write(to_json_bytes(line_of(result)) + b"\n")


def line_of(result: CaseResult) -> dict[str, Any]:
    case = result.case
    line = {
        "id": case.id,
        "repeat": result.repeat,
        "input": case.input,
        "context": result.context,
        "expected": case.expected,
        "output": result.output,
        "scores": {name: _score(score) for name, score in result.scores.items()},
        "metadata": case.metadata,
        "latency": result.answer and result.answer.latency,
        "error": result.error,
    }
    if result.answer and result.answer.messages:
        line["messages"] = result.answer.messages
    if result.answer and result.answer.documents:
        line["documents"] = result.answer.documents
    if result.answer and result.answer.first_token is not None:
        line["first_token"] = result.answer.first_token
    if result.tokens is not None:
        line["tokens"] = result.tokens
    if result.error_details:
        line["error_details"] = result.error_details
    if result.answer and result.answer.raw is not None:
        line["raw_output"] = result.answer.raw
    if result.answer and result.answer.cut_off:
        line["cut_off"] = True
    return line


def _score(score: MetricResult) -> dict[str, Any]:
    entry: dict[str, Any] = {"status": score.status, "value": score.value}
    if score.reason is not None:
        entry["reason"] = score.reason
    if score.details or score.status == "scored":
        entry["details"] = score.details or {}
    return entry
