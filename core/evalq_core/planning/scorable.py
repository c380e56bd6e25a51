"""Refuses a run that can score nothing, before it spends."""

import re
from collections.abc import Iterable, Iterator, Sequence

from evalq_core.cases.columns import plain_name
from evalq_core.cases.dataset import Dataset
from evalq_core.cases.source import quoted
from evalq_core.errors import CaseFailed, InputError
from evalq_core.metrics.base import Metric, Skip
from evalq_core.metrics.expected import ReferenceMetric, acceptable
from evalq_core.metrics.registry import build_metric
from evalq_core.spec.run_config import RunConfig
from evalq_core.spec.target import ApplicationTarget, TargetSpec

_SHOWN_COLUMNS = 12
# What the name of a column that holds a field tends to contain, the likeliest first.
_CLUES = {
    "expected": "expect gold truth correct ideal ref answer solution target label output",
    "context": "context passage document chunk evidence source",
    "input": "question input prompt query problem instruction text",
    "expected_context": "context passage document",
}
_OPPOSITE = re.compile("incorrect|wrong|false")


def require_scorable(
    config: RunConfig, cases: Dataset, targets: Sequence[TargetSpec], calibrating: bool
) -> None:
    """When `calibrating`, the `label` column holds people's verdicts, and so no field."""
    if not config.metrics:
        if targets:
            return
        raise InputError(
            "With no metric and no target, there is nothing to do. Name a metric to score the "
            "recorded answers, or a target whose answers are to be collected."
        )
    if targets and (held := [each.name for each in config.metrics if each.spec.kind == "column"]):
        raise InputError(
            f"Metric {held[0]!r} reads a score of the dataset's recorded answers, which says "
            "nothing of a target's. Remove the metric or the target."
        )
    brings_context = any(isinstance(target, ApplicationTarget) for target in targets)
    columns = cases.columns | ({"context"} if brings_context else set())
    reasons, lacking = [], []
    for frozen in config.metrics:
        metric = build_metric(frozen.spec, config)
        if lacks := metric.lacks(columns, cases.metadata_columns):
            lacking += lacks
            reasons.append(f"{frozen.name} needs {' and '.join(f'`{c}`' for c in lacks)}")
        elif targets and (reason := _skips_every_case(metric, cases)):
            reasons.append(f"{frozen.name} skips every case, as {reason}")
        else:
            return
    found = ", which the dataset lacks" if lacking else ""
    spare = [
        c for c in sorted(cases.metadata_columns) if not (calibrating and c.lower() == "label")
    ]
    advice = list(_advice(dict.fromkeys(lacking), spare))
    if calibrating:
        advice += ["Or calibrate a metric that does not need it."] * bool(lacking)
    else:
        advice.append("To collect a target's answers without scoring them, give --metric none.")
    raise InputError(
        f"This run could score nothing: {'; '.join(reasons)}{found}. {' '.join(advice)}"
    )


def _skips_every_case(metric: Metric, cases: Dataset) -> str | None:
    """Why a free metric can use none of the expected answers, whatever the target says."""
    if not isinstance(metric, ReferenceMetric):
        return None
    reason = None
    for expected in (text for case in cases for text in acceptable(case)):
        try:
            outcome = metric.compare("", expected)
        except CaseFailed:
            return None
        if not isinstance(outcome, Skip) or outcome.applies:
            return None
        reason = outcome.reason
    return reason


def _advice(lacking: Iterable[str], columns: list[str]) -> Iterator[str]:
    fields = [field for field in lacking if field in _CLUES]
    for field in fields:
        target = f"metadata.{field}" if field == "expected_context" else field
        likely = [
            column
            for clue in _CLUES[field].split()
            for column in columns
            if clue in plain_name(column) and not _OPPOSITE.search(plain_name(column))
        ]
        if likely:
            option = quoted(f"{target}={likely[0]}")
            yield f"If {quoted(likely[0])} holds it, give --column {option}."
        elif columns:
            names = ", ".join(map(quoted, columns[:_SHOWN_COLUMNS]))
            yield f"If another column holds it ({names}), give --column {target}=NAME."
        else:
            yield f"Add a column named {field}."
    if not fields:
        yield "Choose another metric, or another column with --column."
