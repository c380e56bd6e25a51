"""The deploy hooks: check the proof, write the deploy down, answer."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from fastapi import APIRouter, HTTPException, Request

from evalq.web import deploy_events, signatures
from evalq.web.access import access_of
from evalq.web.bodies import RawBody
from evalq.web.rejections import Rejections
from evalq.web.responses import Json, Problem
from evalq.web.service import Service
from evalq_core.errors import InputError, NotFound
from evalq_core.record import Figures
from evalq_core.store.runs import list_runs
from evalq_core.store.service.benchmarks import spec_of
from evalq_core.store.service.deploys import SUPERSEDED, DeployEvent, accept_deploy, get_deploy

log = logging.getLogger(__name__)

# A small run is stored within this time, so the answer can name it. A large one follows.
_PATIENCE_SECONDS = 1.0
_POLL_SECONDS = 0.02
_SHARED = "EVALQ_WEBHOOK_SECRET"

_EVENT = {
    "description": "The sender's deploy event, byte for byte as it was signed.",
    "required": True,
    "content": {"application/json": {"schema": {"type": "object"}}},
}

_Proof = Callable[[str, Mapping[str, str], bytes], bool]
_Reader = Callable[[Mapping[str, str], bytes], DeployEvent]
_SENDERS: dict[str, tuple[_Proof, _Reader, str]] = {
    "github": (signatures.proves_github, deploy_events.from_github, "X-Hub-Signature-256"),
    "gitlab": (signatures.proves_gitlab, deploy_events.from_gitlab, "X-Gitlab-Token"),
    "standard": (signatures.proves_standard, deploy_events.from_standard, "webhook-signature"),
}


class Receipt(Figures):
    """The reply to a hook. `runs` holds the ids of the deploy's runs, once they are stored."""

    status: Literal["accepted", "duplicate", "superseded", "refused", "ignored"]
    reason: str | None = None
    runs: list[str]


def hook_routes(service: Service, wake: Callable[[], None]) -> APIRouter:
    """The routes under /hooks. `wake` has the deploys that are waiting launched at once."""
    router = APIRouter(prefix="/hooks", tags=["hooks"])
    rejections = Rejections()

    def add(sender: str, proves: _Proof, read: _Reader, header: str) -> None:
        @router.post(
            f"/{sender}/{{name}}",
            operation_id=f"{sender}_hook",
            summary=f"Report a deploy, proven by {header}",
            status_code=202,
            response_model=Receipt,
            responses={200: {"model": Receipt}, "default": {"model": Problem}},
            openapi_extra={
                "parameters": [{"name": header, "in": "header", "schema": {"type": "string"}}],
                "requestBody": _EVENT,
            },
        )
        def hook(name: str, request: Request, body: RawBody) -> Json:
            variable, secret = _secret_for(service, name)
            if not secret and variable == _SHARED:
                rejections.note(sender, f"{_SHARED} is not set, so hooks are off.")
                raise HTTPException(404, f"Hooks are off. Set {_SHARED} on the server.")
            if not (secret and proves(secret, request.headers, body)):
                fault = f"{header} is missing, out of date, or not made with"
                rejections.note(
                    sender, f"{fault} {variable}." if secret else f"{variable} is not set."
                )
                # The same for every benchmark, so that a stranger learns nothing of them.
                detail = f"{fault} {_SHARED}, or with the benchmark's own secret if it has one."
                raise access_of(request).refusal(request, detail)
            try:
                spec = spec_of(service.benchmark(name))
                event = read(request.headers, body)
                environment = spec.listed_environment(event.environment)
                if environment is None:
                    raise deploy_events.Ignored("The benchmark does not list that environment.")
            except deploy_events.Ignored as why:
                receipt = Receipt(status="ignored", reason=str(why), runs=[])
            except NotFound:
                rejections.note(sender, "its address names no benchmark that `evalq add` stored.")
                raise
            except InputError:
                rejections.note(sender, "its body or its benchmark is unreadable. See the reply.")
                raise
            else:
                receipt = _accept(service, name, replace(event, environment=environment), wake)
            outcome = receipt.reason or f"Runs: {', '.join(receipt.runs) or 'none yet'}."
            log.info(
                "A %s hook: %s. %s", sender, receipt.status, outcome, extra={"benchmark": name}
            )
            status = {"accepted": 202, "refused": 409}.get(receipt.status, 200)
            return Json(receipt.to_dict(), status)

    for sender, parts in _SENDERS.items():
        add(sender, *parts)
    return router


def _secret_for(service: Service, name: str) -> tuple[str, str]:
    """The one variable whose secret starts this benchmark, and that secret, which may be empty."""
    # A benchmark that is missing or unreadable is refused later, once the sender is proven.
    with suppress(InputError):
        if own := spec_of(service.benchmark(name)).hook_secret_env:
            return own, os.environ.get(own, "").strip()
    shared = service.settings.webhook_secret
    return _SHARED, shared.get_secret_value() if shared else ""


def _accept(service: Service, name: str, event: DeployEvent, wake: Callable[[], None]) -> Receipt:
    deploy, is_new = accept_deploy(service.database, name, event)
    if is_new and deploy.superseded:
        return Receipt(status="superseded", reason=SUPERSEDED, runs=[])
    wake()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while deploy.waiting and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        deploy = get_deploy(service.database, deploy.number)
    runs = [run.id for run in reversed(list_runs(service.database, group=deploy.group_id))]
    if deploy.problem is not None:
        return Receipt(status="refused", reason=deploy.problem, runs=runs)
    return Receipt(status="accepted" if is_new else "duplicate", runs=runs)
