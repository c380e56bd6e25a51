"""How well the free and local metrics agree with people. docs/agreement.md has the method.

python benchmarks/agreement.py DATA --embedder MODEL... --nli MODEL...

DATA is a folder of labelled JSON Lines files. MODEL is a folder, or a repository on the hub.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from evalq_core.cases.case import Answer, Case
from evalq_core.errors import EvalqError
from evalq_core.metrics.base import Metric, Score, Skip
from evalq_core.metrics.nli.consistency import Consistency
from evalq_core.metrics.nli.faithfulness import LocalFaithfulness
from evalq_core.metrics.registry import build_metric, parse_metric
from evalq_core.metrics.text.words import tokens
from evalq_core.providers.call_context import CallContext
from evalq_core.providers.direct import DirectCallContext
from evalq_core.providers.local.check import check_model
from evalq_core.spec.benchmark import RunSettings
from evalq_core.spec.model import ModelSpec
from evalq_core.statistics.agreement import (
    auroc,
    balanced_accuracy,
    bootstrap_interval,
    spearman,
)
from evalq_core.statistics.arrays import Floats, Indices

Row = dict[str, Any]

RATED = ("stsb-en", "stsb-fr")
GROUNDED = ("fever-symmetric", "rte3-fr", "wice")
ANSWERED = "nq301"
HEADINGS = (
    "Set",
    "Metric",
    "Scored",
    "Figure",
    "All rows (95% interval)",
    "First half",
    "Second half",
    "Balanced accuracy at 0.5",
)


class TokenOverlap(Metric):
    """The baseline for faithfulness: the share of the answer's words that the context has."""

    version = "1"

    def score(self, case: Case, answer: Answer, call_context: CallContext) -> Score | Skip:
        said, known = set(tokens(answer.text)), set(tokens(" ".join(answer.context or [])))
        return Score(len(said & known) / len(said)) if said else Skip("no words")


def contenders(
    name: str, embedders: list[ModelSpec], nli_models: list[ModelSpec]
) -> Iterator[tuple[str, Metric]]:
    if name in GROUNDED:
        yield "token overlap", TokenOverlap()
        yield from (
            (titled("faithfulness", model), LocalFaithfulness(model)) for model in nli_models
        )
        return
    if name == ANSWERED:
        yield from map(built, ("exact_match", "contains", "chrf"))
    yield built("token_f1")
    yield from (built("similarity", embedder=model) for model in embedders)
    if name == ANSWERED:
        yield from ((titled("consistency", model), Consistency(model)) for model in nli_models)


def built(kind: str, **models: ModelSpec) -> tuple[str, Metric]:
    settings = RunSettings.model_validate(models)
    return titled(kind, *models.values()), build_metric(parse_metric(kind), settings)


def titled(kind: str, *models: ModelSpec) -> str:
    return ", ".join([kind, *(Path(model.model).name for model in models)])


def value_of(metric: Metric, row: Row) -> float | None:
    context = [row["context"]] if "context" in row else None
    case = Case(row["id"], row.get("input"), context, row.get("expected"))
    result = metric.score(case, Answer(row["output"], context), DirectCallContext())
    return result.value if isinstance(result, Score) else None


def label_of(row: Row) -> float:
    label = row["label"]
    return float(label == "supported" if isinstance(label, str) else label)


def measure(metric: Metric, rows: list[Row], *, rated: bool) -> list[str]:
    values = [value_of(metric, row) for row in rows]
    scored = np.flatnonzero([value is not None for value in values])
    scores = np.array([values[at] for at in scored])
    labels = np.array([label_of(rows[at]) for at in scored])
    statistic: Callable[[Floats, Floats], float | None] = (
        spearman if rated else lambda scores, labels: auroc(scores, labels > 0.5)
    )

    def figure(chosen: Indices) -> float | None:
        return statistic(scores[chosen], labels[chosen])

    low, high = bootstrap_interval(figure, scores.size) or (None, None)
    in_first_half = scored < len(rows) // 2
    return [
        f"{scores.size}/{len(rows)}",
        "Spearman" if rated else "AUROC",
        f"{shown(statistic(scores, labels))} ({shown(low, 2)} to {shown(high, 2)})",
        shown(figure(np.flatnonzero(in_first_half)), 2),
        shown(figure(np.flatnonzero(~in_first_half)), 2),
        "" if rated else shown(balanced_accuracy(scores > 0.5, labels > 0.5), 2),
    ]


def shown(figure: float | None, digits: int = 3) -> str:
    return "unknown" if figure is None else f"{figure:.{digits}f}"


def local_model(name: str) -> ModelSpec:
    return ModelSpec(model=f"local/{name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--embedder", type=local_model, nargs="*", default=[])
    parser.add_argument("--nli", type=local_model, nargs="*", default=[])
    arguments = parser.parse_args()
    paths = [arguments.data / f"{name}.jsonl" for name in (*RATED, *GROUNDED, ANSWERED)]
    if absent := [path.name for path in paths if not path.is_file()]:
        parser.error(f"{arguments.data} lacks {', '.join(absent)}")
    for model in (*arguments.embedder, *arguments.nli):
        check_model(model)

    print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
    for path in paths:
        rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        for label, metric in contenders(path.stem, arguments.embedder, arguments.nli):
            cells = measure(metric, rows, rated=path.stem in RATED)
            print("|", " | ".join([path.stem, label, *cells]), "|", flush=True)


if __name__ == "__main__":
    try:
        main()
    except EvalqError as error:
        sys.exit(str(error))
