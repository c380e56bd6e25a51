"""Many runs, ranked."""

from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from evalq.web.pages.routes.replies import show
from evalq.web.pages.standalone import render_standalone
from evalq.web.pages.views.edition import Edition
from evalq.web.pages.views.ranking import RankingView, ranking_view
from evalq_core.analysis.ranking import MOST_RUNS, rank_runs, runs_to_rank
from evalq_core.store.database import Database
from evalq_core.store.runs import find_run


def ranking_routes(database: Database) -> APIRouter:
    router = APIRouter()

    @lru_cache(maxsize=8)
    def ranked(editions: tuple[Edition, ...], metric: str) -> RankingView:
        return ranking_view(rank_runs(database, [edition.run for edition in editions], metric))

    @router.get("/rank")
    def ranking_page(
        request: Request,
        run: Annotated[list[str] | None, Query(max_length=MOST_RUNS)] = None,
        benchmark: str = "",
        metric: str = "",
        download: bool = False,
    ) -> Response:
        named = [find_run(database, reference) for reference in run or ()]
        view = ranked(tuple(map(Edition.of, runs_to_rank(database, named, benchmark))), metric)
        if not download:
            return show(request, "ranking.html", view=view)
        return Response(
            render_standalone("standalone_ranking.html", view=view),
            headers={"Content-Disposition": 'attachment; filename="evalq-ranking.html"'},
            media_type="text/html",
        )

    return router
