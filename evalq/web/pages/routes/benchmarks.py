"""The list of benchmarks, and one benchmark."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from evalq.web.pages import links
from evalq.web.pages.routes.replies import Ordinal, go_to, show
from evalq.web.pages.views.benchmark import RUNS_A_PAGE, benchmark_view
from evalq.web.pages.views.paging import Paging
from evalq.web.pages.views.progress import activity_of
from evalq.web.pages.views.standing import standings
from evalq.web.service import Service
from evalq_core.store.creation import new_id
from evalq_core.store.datasets import get_dataset
from evalq_core.store.queries.overview import known_benchmarks
from evalq_core.store.runs import list_runs
from evalq_core.store.service.benchmarks import spec_of

BENCHMARKS_A_PAGE = 20


def benchmark_routes(service: Service) -> APIRouter:
    router = APIRouter()
    database = service.database

    @router.get("/")
    def benchmarks_page(request: Request, page: Ordinal = 1) -> Response:
        known = known_benchmarks(database, calibrations=False)
        paging = Paging.nearest(page, BENCHMARKS_A_PAGE, len(known))
        shown = known[paging.offset : paging.end]
        return show(
            request,
            "benchmarks.html",
            benchmarks=shown,
            standings={each.name: standings(service, each.name) for each in shown},
            paging=paging,
            database_address=database.address,
        )

    @router.get("/benchmark")
    def benchmark_page(
        request: Request, name: str, metric: str = "", page: Ordinal = 1
    ) -> Response:
        view = benchmark_view(service, name, metric, page)
        stored = service.benchmark(name) if view.benchmark.is_added else None
        return show(
            request,
            "benchmark.html",
            view=view,
            spec=stored and spec_of(stored),
            cases=stored and get_dataset(database, stored.dataset_id).size,
            start_key=new_id(),
        )

    @router.get("/benchmark/progress")
    def progress_panel(request: Request, name: str, page: Ordinal = 1) -> Response:
        runs = list_runs(
            database, benchmark=name, limit=RUNS_A_PAGE, offset=(page - 1) * RUNS_A_PAGE
        )
        return show(request, "benchmark_progress.html", activity=activity_of(database, runs))

    @router.post("/benchmark/start")
    def start_run(name: str, key: str, environment: Annotated[str, Form()] = "") -> Response:
        """Starts a benchmark. `key` is one showing of the page, so a double click pays once."""
        first, *others = service.start(
            name, environment=environment or None, idempotency_key=f"{key}:{environment}"
        )
        return go_to(links.group(first.id) if others else links.run(first.id))

    return router
