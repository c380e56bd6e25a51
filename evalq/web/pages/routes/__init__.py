"""The addresses of the pages, and of the forms on them."""

from fastapi import APIRouter, FastAPI

from evalq.web.pages.routes import login, static
from evalq.web.pages.routes.benchmarks import benchmark_routes
from evalq.web.pages.routes.cases import case_routes
from evalq.web.pages.routes.comparisons import comparison_routes
from evalq.web.pages.routes.groups import group_routes
from evalq.web.pages.routes.labelling import labelling_routes
from evalq.web.pages.routes.problems import ProblemPages
from evalq.web.pages.routes.rankings import ranking_routes
from evalq.web.pages.routes.runs import run_routes
from evalq.web.service import Service


def add_pages(app: FastAPI, service: Service) -> None:
    """Adds the pages. Call it after adding the guard, so that its refusals are pages too."""
    routers: list[APIRouter] = [
        static.router,
        login.router,
        benchmark_routes(service),
        run_routes(service),
        group_routes(service),
        case_routes(service.database),
        labelling_routes(service.database),
        comparison_routes(service),
        ranking_routes(service.database),
    ]
    for router in routers:
        app.include_router(router, include_in_schema=False)
    app.add_middleware(ProblemPages)
