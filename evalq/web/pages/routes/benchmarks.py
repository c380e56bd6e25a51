"""The list of benchmarks, and one benchmark."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from evalq.web.pages import links
from evalq.web.pages.routes.replies import Ordinal, go_to, show
from evalq.web.pages.views.benchmark import benchmark_card, benchmark_view
from evalq.web.pages.views.paging import Paging
from evalq.web.pages.views.standing import had_nothing_to_test, standings
from evalq.web.service import Service
from evalq_core.store.creation import new_id
from evalq_core.store.queries.overview import known_benchmarks
from evalq_core.store.service.benchmarks import spec_of

BENCHMARKS_A_PAGE = 20


def benchmark_routes(service: Service) -> APIRouter:
    router = APIRouter()
    database = service.database

    @router.get("/")
    def benchmarks_page(request: Request, page: Ordinal = 1) -> Response:
        known = known_benchmarks(database, calibrations=False)
        paging = Paging.nearest(page, BENCHMARKS_A_PAGE, len(known))
        cards = [benchmark_card(database, each) for each in known[paging.offset : paging.end]]
        names = [card.benchmark.name for card in cards]
        by_name = {name: standings(database, name, service.gate) for name in names}
        return show(request, "benchmarks.html", cards=cards, standings=by_name, paging=paging)

    @router.get("/benchmark")
    def benchmark_page(
        request: Request, name: str, metric: str = "", page: Ordinal = 1
    ) -> Response:
        view = benchmark_view(database, name, metric, page)
        is_added = view.benchmark.is_added
        verdicts = service.verdicts(view.stored)
        undecided = [run for run in view.stored if verdicts.get(run.id) == "incomplete"]
        return show(
            request,
            "benchmark.html",
            view=view,
            verdicts=verdicts,
            untested={run.id for run in undecided if had_nothing_to_test(service.gate(run))},
            environments=list(spec_of(service.benchmark(name)).environments) if is_added else [],
            start_key=new_id(),
        )

    @router.post("/benchmark/start")
    def start_run(name: str, key: str, environment: Annotated[str, Form()] = "") -> Response:
        """Starts a benchmark. `key` is one showing of the page, so a double click pays once."""
        first, *others = service.start(
            name, environment=environment or None, idempotency_key=f"{key}:{environment}"
        )
        return go_to(f"{links.benchmark(name)}#runs" if others else links.run(first.id))

    return router
