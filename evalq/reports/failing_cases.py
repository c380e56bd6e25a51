"""A run's cases as a dataset's lines, so that failures can be added to a benchmark."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, BinaryIO

from evalq_core.analysis.case_scores import metric_scores
from evalq_core.cases import promptfoo
from evalq_core.errors import InputError
from evalq_core.jsontext import to_json_bytes
from evalq_core.store.database import Database
from evalq_core.store.queries.results import CaseResult, results_at
from evalq_core.store.schema.tables import Run

_PAGE = 200


def read_limits(run: Run, given: Sequence[str]) -> dict[str, float]:
    """Each METRIC=SCORE of `--below`."""
    limits = {}
    for text in given:
        name, _, written = text.partition("=")
        try:
            score = float(written)
        except ValueError:
            score = math.nan
        if not 0 <= score <= 1:
            raise InputError(
                f"--below {text[:60]!r}: write a metric and a score from 0 to 1, such as "
                "relevance=0.5."
            )
        if (name := name.strip()) not in run.config.metric_names:
            names = ", ".join(run.config.metric_names) or "none"
            raise InputError(f"Run {run.id} has no metric {name[:60]!r}. It has: {names}.")
        limits[name] = score
    return limits


def cases_below(database: Database, run: Run, limits: Mapping[str, float]) -> tuple[list[int], int]:
    """The positions of the cases below any limit, and how many others have an error instead."""
    below: set[int] = set()
    erred: set[int] = set()
    for name, limit in limits.items():
        scores = metric_scores(database, run, name)
        below.update((scores.scored & (scores.value.round(12) < limit)).nonzero()[0].tolist())
        errors = scores.scoring_errors + scores.target_errors
        erred.update((~scores.scored & (errors > 0)).nonzero()[0].tolist())
    return sorted(below), len(erred - below)


def write_cases(database: Database, run: Run, positions: Sequence[int], out: BinaryIO) -> None:
    """One line for each case, with the answer of its lowest-scoring repeat."""
    for start in range(0, len(positions), _PAGE):
        results = results_at(database, run, list(positions[start : start + _PAGE]))
        for _, repeats in groupby(results, attrgetter("position")):
            out.write(case_line(min(repeats, key=_total)))


def case_line(result: CaseResult) -> bytes:
    """The answer that failed is the line's `output`, and never its expected one."""
    case = result.case
    line: dict[str, Any] = {
        "id": case.id,
        "input": case.input,
        "context": case.context,
        "expected": None if case.assertion else case.expected,
        promptfoo.EXPECTED: case.assertion,
        "output": result.output,
        "scores": {
            name: {"status": score.status, "value": score.value}
            for name, score in result.scores.items()
        },
        "metadata": {key: value for key, value in case.metadata.items() if key != "scores"} or None,
    }
    return to_json_bytes({key: value for key, value in line.items() if value is not None}) + b"\n"


def _total(result: CaseResult) -> float:
    return sum(1 if score.value is None else score.value for score in result.scores.values())
