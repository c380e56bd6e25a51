"""A run's summary, and what can be done to a run."""

import io
from dataclasses import replace
from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from evalq.web.pages import links
from evalq.web.pages.routes.replies import go_to, show
from evalq.web.pages.standalone import write_html
from evalq.web.pages.views.edition import Edition
from evalq.web.pages.views.run import RunView, progress_view, run_view
from evalq.web.service import Service
from evalq_core.analysis.random_labels import corrected_means
from evalq_core.store.baselines import baseline_for, pin_baseline
from evalq_core.store.runs import find_run, get_run


def run_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/runs/{reference}")
    database = service.database

    @lru_cache(maxsize=16)
    def figures(edition: Edition) -> RunView:
        return run_view(database, edition.run)

    @router.get("")
    def run_page(request: Request, reference: str) -> Response:
        run = find_run(database, reference)
        view = progress_view(database, run)
        if not view.is_live:
            view = figures(Edition.of(run))
            # Labels change without the run, so they are not kept with its figures.
            corrected = {"corrected": corrected_means(database, run)}
            view = replace(view, record=view.record.model_copy(update=corrected))
        return show(
            request,
            "run.html",
            view=view,
            record=view.record,
            gate=service.gate(run) if run.status == "complete" else None,
            baseline=baseline_for(database, run),
        )

    @router.get("/progress")
    def progress_panel(request: Request, reference: str) -> Response:
        view = progress_view(database, find_run(database, reference))
        return show(request, "progress.html", view=view)

    @router.get("/report")
    def report_file(reference: str) -> Response:
        run = find_run(database, reference)
        faced = service.gate(run).baseline
        out = io.BytesIO()
        write_html(database, run, out, get_run(database, faced.id) if faced else None)
        saved_as = {"Content-Disposition": f'attachment; filename="evalq-{run.id}.html"'}
        return Response(out.getvalue(), headers=saved_as, media_type="text/html")

    @router.post("/cancel")
    def cancel(reference: str) -> Response:
        return go_to(links.run(service.engine.cancel(find_run(database, reference)).id))

    @router.post("/resume")
    def resume(
        reference: str,
        max_cost: Annotated[float | None, Form(gt=0, allow_inf_nan=False)] = None,
        retry_errors: Annotated[bool, Form()] = False,
    ) -> Response:
        run = service.resume(find_run(database, reference), max_cost, retry_errors)
        return go_to(links.run(run.id))

    @router.post("/pin")
    def pin(reference: str, next: str = "") -> Response:
        run = find_run(database, reference)
        pin_baseline(database, run)
        return go_to(next, otherwise=links.run(run.id))

    return router
