"""The one check that every request passes. A path is closed unless it is named here as open."""

import asyncio
import logging
import re
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalq.web import access
from evalq.web.responses import problem
from evalq_core.errors import Unavailable

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 2**20
TRACES_PATH = "/v1/traces"
# What OTLP advises, both as sent and unpacked.
MAX_TRACE_BYTES = 64 * 2**20
_BODY_SECONDS = 30
_OPEN_PATHS = ("/healthz", "/metrics", "/openapi.json", access.LOGIN_PATH)
_OPEN_FOLDERS = ("/hooks/", "/static/")
_READS = ("GET", "HEAD", "OPTIONS")
_HOST = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::\d+)?")
_HEADERS = {"x-content-type-options": "nosniff", "cache-control": "no-store"}


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def reply(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope, receive)
        try:
            if redirect := await _admit(request):
                await redirect(scope, receive, reply)
            else:
                await self._app(scope, _replaying(await _read_body(request), receive), reply)
        except ClientDisconnect:
            return
        except HTTPException as error:
            await problem(error.status_code, error.detail, error.headers)(scope, receive, reply)
        except Exception:
            if started:
                raise
            log.exception("A request failed.")
            await problem(500, "The server failed. Its log says more.")(scope, receive, reply)


async def _admit(request: Request) -> Response | None:
    """Raises a refusal, or gives the way to the login page, or lets the request through."""
    path = request.scope["path"]
    if not access.needs_login(request) and not _names_this_machine(request):
        # Otherwise a web page could point its own name at 127.0.0.1, and read everything.
        raise HTTPException(
            403, "This server answers to localhost only. Set EVALQ_API_TOKEN to use another name."
        )
    is_open = path in _OPEN_PATHS or path.startswith(_OPEN_FOLDERS)
    has_bearer = access.needs_login(request) and access.bearer_of(request) is not None
    if (
        has_bearer
        and not access.is_signed_in(request)
        and not path.startswith(("/hooks/", "/healthz"))
    ):
        raise access.access_of(request).refusal(request, "The Bearer token is wrong.")
    if request.method not in _READS and not has_bearer and _is_cross_site(request):
        raise HTTPException(403, "Another site's page cannot make changes here.")
    if is_open or await _is_signed_in(request):
        return None
    if request.method in _READS and not f"{path}/".startswith("/api/"):
        query = request.scope["query_string"].decode("latin-1")
        back = quote(path) + (f"?{query}" if query else "")
        return RedirectResponse(f"{access.LOGIN_PATH}?{urlencode({'next': back})}", 303)
    raise HTTPException(
        401, "Send `Authorization: Bearer` with EVALQ_API_TOKEN.", {"WWW-Authenticate": "Bearer"}
    )


async def _is_signed_in(request: Request) -> bool:
    if not access.has_login_cookie(request):
        return access.is_signed_in(request)
    try:
        return await run_in_threadpool(access.is_signed_in, request)
    except Unavailable as error:
        log.warning("%s", error)
        raise HTTPException(
            503, "The database cannot be reached. The server's log says more.", {"Retry-After": "5"}
        ) from None


def _names_this_machine(request: Request) -> bool:
    host = _HOST.fullmatch(request.headers.get("host", ""))
    return host is not None and access.is_this_machine(host[1] or host[2])


def _is_cross_site(request: Request) -> bool:
    """Browsers send one of these headers with every write. Other clients send neither."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


async def _read_body(request: Request) -> bytes:
    limit = MAX_TRACE_BYTES if request.scope["path"] == TRACES_PATH else MAX_BODY_BYTES
    too_large = HTTPException(413, f"The body is over the limit of {limit:,} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"The body took over {_BODY_SECONDS} s to arrive.") from None
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
