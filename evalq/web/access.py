"""Who may use the server: holders of EVALQ_API_TOKEN, and browsers that have signed in with it."""

import hashlib
import hmac
import ipaddress
import threading
import time
from collections import OrderedDict

from fastapi import HTTPException, Request, Response

from evalq_core.settings import Settings

LOGIN_PATH = "/login"
COOKIE = "evalq_session"
SESSION_SECONDS = 12 * 3600
FAILURES_A_MINUTE = 10
_ADDRESSES_REMEMBERED = 10_000


class Access:
    def __init__(self, settings: Settings) -> None:
        token = settings.api_token
        self.token = token.get_secret_value().strip() if token else None
        self._failures: OrderedDict[str, tuple[float, int]] = OrderedDict()
        self._lock = threading.Lock()

    def refusal(self, request: Request, detail: str) -> HTTPException:
        """Counts a wrong proof against its sender: 401, or 429 when there have been too many."""
        address = request.client.host if request.client else ""
        now = time.monotonic()
        with self._lock:
            since, count = self._failures.pop(address, (now, 0))
            if now - since > 60:
                since, count = now, 0
            self._failures[address] = since, count + 1
            if len(self._failures) > _ADDRESSES_REMEMBERED:
                self._failures.popitem(last=False)
        if count >= FAILURES_A_MINUTE:
            wait = str(int(since + 60 - now) + 1)
            return HTTPException(429, f"Too many failed attempts. {detail}", {"Retry-After": wait})
        return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def access_of(request: Request) -> Access:
    access: Access = request.app.state.access
    return access


def needs_login(request: Request) -> bool:
    """Whether the server has a token at all."""
    return access_of(request).token is not None


def is_signed_in(request: Request) -> bool:
    """Whether there is no token, or the request has the right one or a live login cookie."""
    token = access_of(request).token
    if token is None:
        return True
    if (given := bearer_of(request)) is not None:
        return same_secret(given, token)
    expires, _, seal = request.cookies.get(COOKIE, "").partition(".")
    return same_secret(seal, _seal(token, expires)) and int(expires) > time.time()


def sign_in(request: Request, response: Response, given: str) -> None:
    """Sets the login cookie. A wrong token raises HTTPException: 401, or 429 after many."""
    access = access_of(request)
    if access.token is None:
        return
    if not same_secret(given.strip(), access.token):
        raise access.refusal(request, "That is not the server's EVALQ_API_TOKEN.")
    expires = str(int(time.time()) + SESSION_SECONDS)
    response.set_cookie(
        COOKIE,
        f"{expires}.{_seal(access.token, expires)}",
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="lax",
        secure=came_by_tls(request),
    )


def sign_out(response: Response) -> None:
    response.delete_cookie(COOKIE, httponly=True, samesite="lax")


def bearer_of(request: Request) -> str | None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else None


def came_by_tls(request: Request) -> bool:
    return "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))


def same_secret(given: str, secret: str) -> bool:
    """Compares secrets, in a time that depends on neither their content nor their length."""
    first, second = (hashlib.sha256(_bytes(text)).digest() for text in (given, secret))
    return hmac.compare_digest(first, second)


def is_this_machine(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _seal(token: str, expires: str) -> str:
    return hmac.new(_bytes(token), _bytes(f"evalq session {expires}"), "sha256").hexdigest()


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
