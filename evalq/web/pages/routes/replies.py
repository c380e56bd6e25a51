"""What every route of the pages takes and gives."""

import re
from typing import Annotated, Any

from fastapi import Query, Request
from fastapi.responses import HTMLResponse, RedirectResponse

from evalq.web import access
from evalq.web.pages.rendering import render

Ordinal = Annotated[int, Query(ge=1, le=10**9)]

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    # With no-referrer, a form would send `Origin: null`, which the guard refuses.
    "Referrer-Policy": "same-origin",
}
# A browser reads `//host` and `/\host` as another site, and drops tabs and newlines first.
_OWN_ADDRESS = re.compile(r"/(?![/\\])[!-~]*")


def show(request: Request, template: str, **context: Any) -> HTMLResponse:
    query = request.scope["query_string"].decode("latin-1")
    html = render(
        template,
        here=request.scope["path"] + (f"?{query}" if query else ""),
        can_log_out=template != "login.html" and access.has_login_cookie(request),
        **context,
    )
    return HTMLResponse(html, headers=_HEADERS)


def go_to(address: str, otherwise: str = "/") -> RedirectResponse:
    """A redirect to `address`, which may come from the request, within this server only."""
    return RedirectResponse(address if _OWN_ADDRESS.fullmatch(address) else otherwise, 303)


def came_from(request: Request) -> str | None:
    """The page of this server that led here."""
    _, found, address = request.headers.get("referer", "").partition(f"://{request.url.netloc}")
    return address if found and _OWN_ADDRESS.fullmatch(address) else None
