"""Free metrics of the retrieved passages against those that should have been found."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Set
from typing import Any, Literal

from pydantic import Field

from evalq_core.cases.case import Answer, Case
from evalq_core.cases.columns import plain_name
from evalq_core.cases.list_cells import parse_list
from evalq_core.cases.source import BadValue
from evalq_core.cases.text import folded
from evalq_core.errors import CaseFailed, InputError
from evalq_core.metrics.base import NO_CONTEXT, Score, Skip
from evalq_core.metrics.options import BuiltIn, Options, suggest
from evalq_core.metrics.text.words import holds_words
from evalq_core.providers.call_context import CallContext

_USUAL_COLUMNS = ("expected_context", "expected_contexts", "reference_contexts")
_LIST_OF_NUMBERS = re.compile(r"\s*\[[\d\s,]*\]\s*")


class RetrievalOptions(Options):
    column: str | None = Field(default=None, min_length=1)
    k: int | None = Field(default=None, ge=1, strict=True)
    match: Literal["contains", "exact"] = "contains"


class Retrieval(BuiltIn[RetrievalOptions]):
    needs = frozenset({"context"})

    @abstractmethod
    def measure(self, hits: list[set[str]], wanted: set[str]) -> float:
        """The score, given for each rank the expected passages that are found there."""

    def lacks(self, columns: Set[str], metadata_columns: Set[str]) -> list[str]:
        lacking = super().lacks(columns, metadata_columns)
        if self._column(metadata_columns) is not None:
            return lacking
        if self.options.column is None:
            return [*lacking, _USUAL_COLUMNS[0]]
        hint = suggest(self.options.column, sorted(metadata_columns)) if metadata_columns else ""
        raise InputError(f"the dataset has no metadata column {self.options.column!r}. {hint}")

    def score(self, case: Case, answer: Answer, call_context: CallContext) -> Score | Skip:
        column = self._column(case.metadata)
        passages = [] if column is None else _passages(case.metadata[column], column)
        wanted = {folded(passage) for passage in passages} - {""}
        if not wanted:
            return Skip("no expected context", applies=False)
        if answer.context is None:
            return NO_CONTEXT
        hits, seen = [], set()
        for passage in map(folded, answer.context[: self.options.k]):
            # A passage that is retrieved twice wastes a place.
            hits.append(set() if passage in seen else self._found_in(passage, wanted))
            seen.add(passage)
        ranks = [rank for rank, found in enumerate(hits, 1) if found]
        details = {"relevant_ranks": ranks, "retrieved": len(hits), "expected": len(wanted)}
        return Score(self.measure(hits, wanted), details)

    def _column(self, columns: Iterable[str]) -> str | None:
        present = {plain_name(column): column for column in columns}
        names = [self.options.column] if self.options.column else _USUAL_COLUMNS
        return next((present[name] for name in map(plain_name, names) if name in present), None)

    def _found_in(self, passage: str, wanted: set[str]) -> set[str]:
        if self.options.match == "exact":
            return wanted & {passage}
        return {text for text in wanted if holds_words(passage, text)}


class RetrievalPrecision(Retrieval):
    def measure(self, hits: list[set[str]], wanted: set[str]) -> float:
        # As in trec_eval, precision at k divides by k even when fewer came back.
        return sum(map(bool, hits)) / (self.options.k or len(hits) or 1)


class RetrievalRecall(Retrieval):
    def measure(self, hits: list[set[str]], wanted: set[str]) -> float:
        return len(set().union(*hits)) / len(wanted)


class RetrievalMrr(Retrieval):
    def measure(self, hits: list[set[str]], wanted: set[str]) -> float:
        return next((1 / rank for rank, found in enumerate(hits, 1) if found), 0.0)


def _passages(cell: Any, column: str) -> list[str]:
    if isinstance(cell, str):
        if _LIST_OF_NUMBERS.fullmatch(cell):
            return re.findall(r"\d+", cell)
        try:
            items = parse_list(cell)
        except BadValue as error:
            raise CaseFailed(f"Column {column!r}: {error}") from None
        cell = [cell] if items is None else items
    items = cell if isinstance(cell, list) else [cell]
    if any(isinstance(item, dict | list) for item in items):
        raise CaseFailed(f"Column {column!r} must hold a text or a list of texts.")
    return [
        item if isinstance(item, str) else json.dumps(item) for item in items if item is not None
    ]
