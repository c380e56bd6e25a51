"""Many runs, ranked."""

from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from evalq.reports.wording import SHORT_ID
from evalq.web.pages.routes.replies import show
from evalq.web.pages.standalone import render_standalone
from evalq.web.pages.views.benchmark import tradeoff_view
from evalq.web.pages.views.edition import Edition
from evalq.web.pages.views.ranking import RankingView, ranking_view
from evalq_core.analysis.ranking import MOST_RUNS, rank_runs, runs_to_rank
from evalq_core.errors import InputError
from evalq_core.store.database import Database
from evalq_core.store.runs import Run, find_run, get_run


def ranking_routes(database: Database) -> APIRouter:
    router = APIRouter()

    @lru_cache(maxsize=8)
    def ranked(
        editions: tuple[Edition, ...], metric: str, left_out: tuple[str, ...]
    ) -> RankingView:
        runs = [edition.run for edition in editions]
        ranking = rank_runs(database, runs, metric)
        return ranking_view(ranking.model_copy(update={"notes": [*ranking.notes, *left_out]}), runs)

    @router.get("/rank")
    def ranking_page(
        request: Request,
        run: Annotated[list[str] | None, Query(max_length=MOST_RUNS)] = None,
        benchmark: str = "",
        metric: str = "",
        download: bool = False,
    ) -> Response:
        """Ranks the runs named, or else the versions that the benchmark's page charts."""
        left_out: tuple[str, ...] = ()
        if benchmark and not run:
            runs, metric, left_out = _versions(database, benchmark, metric)
            chosen: dict[str, str | list[str]] = {"benchmark": benchmark}
        else:
            runs = runs_to_rank(database, [find_run(database, each) for each in run or ()])
            chosen = {"run": [each.id for each in runs]}
        view = ranked(tuple(map(Edition.of, runs)), metric, left_out)
        if not download:
            return show(request, "ranking.html", view=view, chosen=chosen)
        return Response(
            render_standalone("standalone_ranking.html", view=view),
            headers={"Content-Disposition": 'attachment; filename="evalq-ranking.html"'},
            media_type="text/html",
        )

    return router


def _versions(
    database: Database, benchmark: str, metric: str
) -> tuple[list[Run], str, tuple[str, ...]]:
    """A run for each version, the metric, and a note on each version that is left out."""
    tradeoff = tradeoff_view(database, benchmark, metric)
    left_out = tuple(
        f"Left out: {version.name} ({run.id[:SHORT_ID]}). {why}"
        for version, run, why in tradeoff.left_out
    )
    if len(tradeoff.contenders) < 2:
        too_few = "Fewer than two versions have a trustworthy run on the same cases."
        raise InputError(" ".join((too_few, "Tick the runs to rank.", *left_out[:5])))
    return (
        [get_run(database, each.run.id) for each in tradeoff.contenders],
        tradeoff.metric,
        left_out,
    )
