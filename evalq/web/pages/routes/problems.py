"""Shows a browser a page where a program would get a refusal in JSON."""

import json
import re

from fastapi import Request, Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalq.web.access import LOGIN_PATH
from evalq.web.pages.routes.replies import came_from, show

_FOR_PROGRAMS = ("/api/", "/hooks/", "/healthz", "/metrics")
_ORIGIN = re.compile(r"^https?://[^/]*")
_TITLES = {
    403: "That is not allowed",
    404: "There is nothing here",
    500: "Something went wrong",
    503: "Try again in a moment",
}


class ProblemPages:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not _wants_a_page(scope):
            await self._app(scope, receive, send)
            return
        refusal: Message | None = None

        async def reply(message: Message) -> None:
            nonlocal refusal
            if _starts_a_refusal(message):
                refusal = message
            elif refusal is None:
                await send(message)
            else:
                reason = json.loads(message["body"])["detail"]
                page = _page(Request(scope), refusal["status"], reason)
                MutableHeaders(scope=refusal).update(page.headers)
                await send(refusal)
                await send({**message, "body": page.body})

        await self._app(scope, receive, reply)


def _wants_a_page(scope: Scope) -> bool:
    accepted = Headers(scope=scope).get("accept", "")
    return "text/html" in accepted and not scope["path"].startswith(_FOR_PROGRAMS)


def _starts_a_refusal(message: Message) -> bool:
    if message["type"] != "http.response.start" or message["status"] < 400:
        return False
    return Headers(raw=message["headers"]).get("content-type") == "application/json"


def _page(request: Request, status: int, reason: str) -> Response:
    if status not in (401, 429):
        if reason in ("Not Found", "Method Not Allowed"):
            reason = "No page has this address."
        title = _TITLES.get(status, "That cannot be done")
        return show(request, "problem.html", title=title, reason=reason, back=came_from(request))
    if request.scope["path"] == LOGIN_PATH:
        back = request.query_params.get("next")
    else:
        back = _ORIGIN.sub("", request.headers.get("referer", ""))
        reason = "Your login has ended, so nothing was changed. Log in, and do it again."
    return show(request, "login.html", next=back, refusal=reason)
