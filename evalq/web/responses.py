"""JSON replies, and the status that each kind of error gets."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from evalq.web.service import Conflict
from evalq_core.errors import InputError, NotFound, Unavailable
from evalq_core.jsontext import to_json
from evalq_core.record import Figures
from evalq_core.wording import validation_message

log = logging.getLogger(__name__)


class Problem(Figures):
    """What went wrong, and the fix."""

    detail: str


class Json(JSONResponse):
    """A JSON response that carries any stored text, lone surrogates included."""

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Json:
    return Json({"detail": detail}, status, headers)


def explain_errors(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, InputError, Unavailable):
        app.add_exception_handler(kind, _explain)


async def _explain(_: Request, error: Exception) -> Json:
    match error:
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            return problem(422, f"{validation_message(error.errors()[0])}.")
        case Unavailable():
            # The message names hosts, which are for the operator and not for whoever asks.
            log.warning("%s", error)
            away = "The database or the broker cannot be reached. The server's log says more."
            return problem(503, away, {"Retry-After": "5"})
        case NotFound():
            return problem(404, str(error))
        case Conflict():
            return problem(409, str(error))
        case _:
            return problem(400, str(error))
