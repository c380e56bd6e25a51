"""A run as CSV that a spreadsheet opens without running any of it."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from evalq_core.cases import reasoning
from evalq_core.cases.columns import field_of
from evalq_core.jsontext import to_json_bytes, well_formed
from evalq_core.store.database import Database
from evalq_core.store.datasets import get_dataset
from evalq_core.store.queries.results import CaseResult, case_results, was_streamed
from evalq_core.store.schema.tables import Run

_CASE_COLUMNS = ("id", "repeat", "input", "context", "expected", "output")
_TARGET_COLUMNS = ("latency", "error", "cut_off")
_METRIC_SUFFIXES = ("", ".status", ".reason", ".details")

# Spreadsheets may trim a cell first, and East Asian ones take the full-width signs too.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]\s*\S")
_SIGNED_NUMBER = re.compile(r"\s*[+-][$€£]?[.,]?\d[\d.,\s]*+(?:[eE][+-]?\d+)?[%$€£]?")
# A semicolon or a tab is the separator in some countries' Excel.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def write_csv(database: Database, run: Run, out: BinaryIO) -> None:
    metadata = get_dataset(database, run.dataset_id).metadata_columns
    # Without the mark, Excel reads UTF-8 as the machine's legacy encoding.
    out.write(codecs.BOM_UTF8)
    streamed = was_streamed(database, run)
    headings = _headings([metric.name for metric in run.config.metrics], metadata, streamed)
    has_reasoning = reasoning.LEFT_OUT in run.notes
    out.write(_line([*headings, "raw_output"] if has_reasoning else headings))
    for result in case_results(database, run):
        out.write(
            _line(
                [*_values(result, metadata, streamed), *([_raw(result)] if has_reasoning else [])]
            )
        )


def _raw(result: CaseResult) -> str | None:
    return result.answer.raw if result.answer else (result.error_details or {}).get("raw_output")


def inert(text: str) -> str:
    """An apostrophe before whatever a spreadsheet would compute. Plain numbers are left alone."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def _headings(metrics: list[str], metadata: list[str], streamed: bool) -> list[str]:
    """A metric or metadata column whose name is taken gets a prefix."""
    headings = [*_CASE_COLUMNS, *_TARGET_COLUMNS, *(["first_token"] if streamed else [])]
    for name in metrics:
        stem = f"scores.{name}" if name in headings or field_of(name) else name
        headings += [stem + suffix for suffix in _METRIC_SUFFIXES]
    for name in metadata:
        heading = name
        while heading in headings or field_of(heading):
            heading = f"metadata.{heading}"
        headings.append(heading)
    return headings


def _values(result: CaseResult, metadata: list[str], streamed: bool) -> Iterator[Any]:
    case, answer, context = result.case, result.answer, result.context
    # A lone passage stays the text that it was, unless it would read back as a list.
    is_one_passage = context and len(context) == 1 and not context[0].lstrip().startswith("[")
    yield from (case.id, result.repeat, case.input)
    yield context[0] if context and is_one_passage else context
    yield from (case.expected, result.output, answer and answer.latency, result.error)
    yield (answer and answer.cut_off) or None
    if streamed:
        yield answer and answer.first_token
    for score in result.scores.values():
        yield from (score.value, score.status, score.reason, score.details or None)
    yield from map(case.metadata.get, metadata)


def _line(values: Iterable[Any]) -> bytes:
    line = ",".join(["" if value is None else _cell(value) for value in values])
    return f"{well_formed(line)}\r\n".replace("\0", "\ufffd").encode()


def _cell(value: Any) -> str:
    if type(value) in (int, float):
        return repr(value)
    text = inert(value) if isinstance(value, str) else to_json_bytes(value).decode()
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
