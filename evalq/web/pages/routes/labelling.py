"""The page that deals a run's answers at random, for a person to label."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response

from evalq.web.pages.routes.replies import Ordinal, show
from evalq.web.pages.views.case import CaseView, case_view
from evalq.web.pages.views.paging import Paging
from evalq_core.analysis.random_labels import random_sample
from evalq_core.analysis.records import records_of
from evalq_core.errors import InputError
from evalq_core.statistics.correction import FEWEST_LABELS
from evalq_core.store.baselines import baseline_for
from evalq_core.store.database import Database
from evalq_core.store.queries.results import CaseResult, results_at
from evalq_core.store.runs import Run, find_run, require_benchmark_run

LABELS_A_PAGE = 20


def labelling_routes(database: Database) -> APIRouter:
    router = APIRouter(prefix="/runs/{reference}")

    @router.get("/labelling")
    def labelling_page(
        request: Request, reference: str, metric: str = "", page: Ordinal = 1
    ) -> Response:
        run = find_run(database, reference)
        require_benchmark_run(run, "labelled")
        if run.status != "complete":
            raise InputError(f"Run {run.id} is {run.status}. Label it once it is complete.")
        metric = _metric(run, metric)
        sample = random_sample(database, run, metric)
        paging = Paging.nearest(page, LABELS_A_PAGE, len(sample.drawn))
        return show(
            request,
            "labelling.html",
            record=records_of(database, [run])[0],
            baseline=baseline_for(database, run),
            metric=metric,
            sample=sample,
            dealt=sample.next and _without_verdicts(database, run, sample.next),
            fewest=FEWEST_LABELS,
            labelled=sample.drawn[::-1][paging.offset : paging.end],
            paging=paging,
        )

    return router


def _metric(run: Run, name: str) -> str:
    """The metric named, or else the first that a judge scores."""
    names = run.config.metric_names
    judged = (metric.name for metric in run.config.metrics if metric.queue == "judge")
    name = name or next(judged, next(iter(names), ""))
    if name not in names:
        raise InputError(
            f"Run {run.id} was not scored for {name!r}. It has {', '.join(names) or 'no metric'}."
        )
    return name


def _without_verdicts(database: Database, run: Run, drawn: CaseResult) -> CaseView:
    """The dataset's other columns are hidden too, as one may hold a score or a label."""
    result = results_at(database, run, [drawn.position], transcripts=True)[drawn.repeat]
    return case_view(replace(result, scores={}, case=replace(result.case, metadata={})))
