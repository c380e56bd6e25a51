"""The routes under /api."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field, ValidationError

from evalq.web.access import came_by_tls
from evalq.web.bodies import Name, RawBody, read_object
from evalq.web.gates import GateAnswer, gate_of_deploy, gate_of_run
from evalq.web.responses import Json, Problem
from evalq.web.service import Service
from evalq_core.analysis.records import record_of, records_of
from evalq_core.record import Figures, RunRecord, RunStatus
from evalq_core.spec.base import Spec
from evalq_core.store.datasets import get_dataset
from evalq_core.store.runs import list_runs
from evalq_core.store.schema.tables import StoredBenchmark
from evalq_core.store.service.benchmarks import list_benchmarks, spec_of

PAGE_SIZE = 50
MAX_PAGE_SIZE = 200

Body = TypeVar("Body", bound=BaseModel)
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]
Offset = Annotated[int, Query(ge=0, le=10**9)]


class RunRequest(Spec):
    """Names a benchmark that `evalq add` stored. `environment` picks its address and baseline."""

    benchmark: Name
    commit: Name | None = None
    environment: Name | None = None


class ResumeRequest(Spec):
    max_cost: float | None = Field(default=None, gt=0)
    retry_errors: bool = False


class BenchmarkSummary(Figures):
    name: str
    cases: int
    targets: list[str]
    environments: list[str]
    schedule: str | None
    updated: datetime


def api_routes(service: Service) -> APIRouter:
    # The guard checks the token. This only tells OpenAPI about it.
    bearer = Depends(HTTPBearer(auto_error=False, description="EVALQ_API_TOKEN"))
    router = APIRouter(
        prefix="/api",
        dependencies=[bearer] if service.settings.api_token else [],
        responses={"default": {"model": Problem}},
        generate_unique_id_function=lambda route: route.name,
    )
    _add_run_routes(router, service)
    _add_benchmark_routes(router, service)
    return router


def _add_run_routes(router: APIRouter, service: Service) -> None:
    database = service.database

    @router.post(
        "/runs", status_code=202, response_model=RunRecord, openapi_extra=_takes(RunRequest, True)
    )
    def start_run(body: RawBody, idempotency_key: Annotated[Name | None, Header()] = None) -> Json:
        """Starts a run. With several targets, the answer is the first run of the `group`."""
        asked = _parse(RunRequest, body)
        run, *_ = service.start(
            asked.benchmark,
            commit=asked.commit,
            environment=asked.environment,
            idempotency_key=idempotency_key,
        )
        (record,) = records_of(database, [run])
        return Json(record.to_dict(), 202, {"Location": f"/api/runs/{run.id}"})

    @router.get("/runs", response_model=list[RunRecord])
    def get_runs(
        request: Request,
        benchmark: str | None = None,
        group: str | None = None,
        commit: str | None = None,
        environment: str | None = None,
        status: RunStatus | None = None,
        limit: Limit = PAGE_SIZE,
        offset: Offset = 0,
    ) -> Json:
        """Lists runs, newest first. A `Link` header leads to the next page."""
        runs = list_runs(
            database,
            benchmark=benchmark,
            group=group,
            commit=commit,
            environment=environment,
            status=status,
            limit=limit + 1,
            offset=offset,
        )
        return _page(request, records_of(database, runs), limit, offset)

    @router.get("/runs/{run}", response_model=RunRecord)
    def get_run(run: str) -> Json:
        """Finds a run by its id, a unique prefix, `latest`, or `latest~1` for the one before."""
        return Json(record_of(database, service.find(run)).to_dict())

    @router.get("/runs/{run}/gate", response_model=GateAnswer)
    def get_run_gate(run: str) -> Json:
        """Gates a run. The status is 200, whatever the verdict."""
        return Json(gate_of_run(service, service.find(run)).to_dict())

    @router.post("/runs/{run}/cancel", response_model=RunRecord)
    def cancel_run(run: str) -> Json:
        return Json(record_of(database, service.engine.cancel(service.find(run))).to_dict())

    @router.post(
        "/runs/{run}/resume",
        status_code=202,
        response_model=RunRecord,
        openapi_extra=_takes(ResumeRequest, False),
    )
    def resume_run(run: str, body: RawBody) -> Json:
        asked = _parse(ResumeRequest, body or b"{}")
        resumed = service.resume(service.find(run), asked.max_cost, asked.retry_errors)
        return Json(record_of(database, resumed).to_dict(), 202)


def _add_benchmark_routes(router: APIRouter, service: Service) -> None:
    def summary(stored: StoredBenchmark) -> BenchmarkSummary:
        spec = spec_of(stored)
        return BenchmarkSummary(
            name=stored.name,
            cases=get_dataset(service.database, stored.dataset_id).size,
            targets=[target.label for target in spec.targets],
            environments=list(spec.environments),
            schedule=spec.schedule,
            updated=datetime.fromtimestamp(int(stored.updated_at), UTC),
        )

    @router.get("/benchmarks", response_model=list[BenchmarkSummary])
    def get_benchmarks(request: Request, limit: Limit = PAGE_SIZE, offset: Offset = 0) -> Json:
        stored = list_benchmarks(service.database, limit=limit + 1, offset=offset)
        return _page(request, [summary(each) for each in stored], limit, offset)

    @router.get("/benchmarks/{name}/gate", response_model=GateAnswer)
    def get_deploy_gate(name: str, commit: Name, environment: str | None = None) -> Json:
        """Gates a deploy. The status is 200 for any verdict, even before it is reported."""
        return Json(gate_of_deploy(service, name, commit, environment).to_dict())


def _parse(model: type[Body], body: bytes) -> Body:
    """Whatever the Content-Type, which `curl -d` gets wrong."""
    try:
        return model.model_validate(read_object(body), strict=True)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


def _takes(model: type[BaseModel], required: bool) -> dict[str, Any]:
    content = {"application/json": {"schema": model.model_json_schema()}}
    return {"requestBody": {"required": required, "content": content}}


def _page(request: Request, items: Sequence[Figures], limit: int, offset: int) -> Json:
    """`items` has one more than `limit` if there is a next page."""
    headers = {}
    if len(items) > limit:
        following = request.url.include_query_params(offset=offset + limit)
        # Behind a TLS proxy, a plain link would have the client send its token in the clear.
        following = following.replace(scheme="https" if came_by_tls(request) else "http")
        headers["Link"] = f'<{following}>; rel="next"'
    return Json([item.to_dict() for item in items[:limit]], headers=headers)
