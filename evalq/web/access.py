"""Who may use the server: holders of EVALQ_API_TOKEN, and browsers that have signed in with it."""

import hashlib
import hmac
import ipaddress
import secrets
import threading
import time
from collections import OrderedDict

from fastapi import HTTPException, Request, Response

from evalq_core.settings import Settings
from evalq_core.store.database import Database
from evalq_core.store.service.logouts import end_login, has_ended

LOGIN_PATH = "/login"
COOKIE = "evalq_session"
SESSION_SECONDS = 12 * 3600
FAILURES_A_MINUTE = 10
_ADDRESSES_REMEMBERED = 10_000


class Access:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.database = database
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
    login = _login_of(request)
    return login is not None and not has_ended(access_of(request).database, login)


def has_login_cookie(request: Request) -> bool:
    """Whether it has a sealed cookie that is in date. Only then is the database asked about it."""
    return _login_of(request) is not None


def sign_in(request: Request, response: Response, given: str) -> None:
    """Sets the login cookie. A wrong token raises HTTPException: 401, or 429 after many."""
    access = access_of(request)
    if access.token is None:
        return
    if not same_secret(given.strip(), access.token):
        raise access.refusal(request, "That is not the server's EVALQ_API_TOKEN.")
    login = f"{int(time.time()) + SESSION_SECONDS}-{secrets.token_hex(16)}"
    response.set_cookie(
        COOKIE,
        f"{login}.{_seal(access.token, login)}",
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="lax",
        secure=came_by_tls(request),
    )


def sign_out(request: Request, response: Response) -> None:
    """Ends this login, for any copy of its cookie too."""
    if login := _login_of(request):
        end_login(access_of(request).database, login, _expiry(login))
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


def _login_of(request: Request) -> str | None:
    token = access_of(request).token
    login, _, seal = request.cookies.get(COOKIE, "").partition(".")
    is_sealed = token is not None and same_secret(seal, _seal(token, login))
    return login if is_sealed and _expiry(login) > time.time() else None


def _expiry(login: str) -> int:
    return int(login.partition("-")[0])


def _seal(token: str, login: str) -> str:
    return hmac.new(_bytes(token), _bytes(f"evalq session {login}"), "sha256").hexdigest()


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
