"""An HTTP transport for hundreds of threads at once.

The stock transport walks its whole pool under a lock twice a request, and times each read rather
than the reply. This one keeps a stack of the standard library's connections, and a deadline.
"""

import http.client
import os
import select
import socket
import time
import urllib.request
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpx2

from evalq_core.spec.address import is_loopback

_LONGEST_IDLE = 15.0
_WAIT_FOR_THE_END = 0.02
_CHUNK = 1 << 18


class TooLarge(httpx2.TransportError):
    """The reply went past its size limit, and was dropped."""


def http_client(url: str, timeout: float, max_bytes: int) -> httpx2.Client:
    """A client for this address's origin alone. It follows no redirect."""
    return _Client(httpx2.URL(url), timeout, max_bytes)


class _Client(httpx2.Client):
    """Holds every reply to the limits, also after decompression and through a proxy."""

    def __init__(self, origin: httpx2.URL, timeout: float, max_bytes: int) -> None:
        self._seconds, self._max_bytes, self._proxied = timeout, max_bytes, _is_proxied(origin)
        super().__init__(
            timeout=timeout,
            limits=httpx2.Limits(max_connections=None),
            transport=None if self._proxied else _Transport(origin, timeout, max_bytes),
        )

    def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        deadline = time.monotonic() + self._seconds
        response = super().send(request, stream=True, **options)
        if self._proxied or "content-encoding" in response.headers:
            response.stream = _Decoded(response, self._max_bytes, deadline)
            response.headers.pop("content-encoding", None)
        if not stream:
            try:
                response.read()
            finally:
                response.close()
        return response


class _Decoded(httpx2.SyncByteStream):
    """A reply's body, decompressed a piece at a time."""

    def __init__(self, response: httpx2.Response, max_bytes: int, deadline: float) -> None:
        self._max_bytes, self._deadline = max_bytes, deadline
        self._raw = httpx2.Response(200, headers=response.headers.raw, stream=response.stream)

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        for chunk in self._raw.iter_bytes():
            size += len(chunk)
            _check_size(size, self._max_bytes)
            if time.monotonic() > self._deadline:
                raise httpx2.ReadTimeout("timed out")
            yield chunk

    def close(self) -> None:
        self._raw.close()


class _Body(httpx2.SyncByteStream):
    """A reply's body as it arrives. Only a connection that reached its end is `released`."""

    def __init__(
        self,
        reply: http.client.HTTPResponse,
        sock: socket.socket,
        max_bytes: int,
        deadline: float,
        release: Callable[[bool], None],
    ) -> None:
        self._reply, self._sock, self._release = reply, sock, release
        self._max_bytes, self._deadline = max_bytes, deadline
        self._is_sound = False

    def __iter__(self) -> Iterator[bytes]:
        reply, size = self._reply, 0
        with _as_httpx_errors():
            while not self._has_ended():
                _check_size(size + (reply.length or 0), self._max_bytes)
                self._sock.settimeout(_left(self._deadline))
                self._is_sound = False
                chunk = reply.read1(_CHUNK)
                size += len(chunk)
                _check_size(size, self._max_bytes)
                if not chunk and reply.length:
                    raise ConnectionError("the reply broke off")
                self._is_sound = True
                yield chunk

    def close(self) -> None:
        if self._is_sound and not self._has_ended():
            # A stream's reader stops at its last event, just before the end of the body.
            with suppress(OSError, http.client.HTTPException):
                self._is_sound = False
                self._sock.settimeout(_WAIT_FOR_THE_END)
                self._reply.read1(_CHUNK)
                self._is_sound = True
        is_reusable = self._reply.length == 0 or (self._is_sound and self._has_ended())
        self._reply.close()
        self._release(is_reusable)

    def _has_ended(self) -> bool:
        return self._reply.length == 0 or self._reply.isclosed()


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLarge(f"the reply is larger than {max_bytes:,} bytes")


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise httpx2.ReadTimeout("timed out") from None
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        raise httpx2.NetworkError(str(error) or type(error).__name__) from None


def _is_proxied(url: httpx2.URL) -> bool:
    if is_loopback(str(url)) or urllib.request.getproxies().keys().isdisjoint((url.scheme, "all")):
        return False
    return not urllib.request.proxy_bypass(url.host)


class _Transport(httpx2.BaseTransport):
    def __init__(self, origin: httpx2.URL, timeout: float, max_bytes: int) -> None:
        self._origin, self._timeout, self._max_bytes = origin, timeout, max_bytes
        self._idle: deque[tuple[http.client.HTTPConnection, float, int]] = deque()
        self._tls = httpx2.create_ssl_context() if origin.scheme == "https" else None

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        deadline = time.monotonic() + self._timeout
        connection = self._idle_connection() or self._new_connection()
        try:
            with _as_httpx_errors():
                return self._exchange(connection, request, deadline)
        except BaseException:
            connection.close()
            raise

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def __del__(self) -> None:
        self.close()

    def _exchange(
        self, connection: http.client.HTTPConnection, request: httpx2.Request, deadline: float
    ) -> httpx2.Response:
        if connection.sock is None:
            _connect(connection)
        sock = connection.sock
        sock.settimeout(_left(deadline))
        target = request.url.raw_path.decode()
        connection.putrequest(request.method, target, skip_host=True, skip_accept_encoding=True)
        for name, value in request.headers.raw:
            connection.putheader(name, value)
        connection.endheaders(request.read() or None)
        reply = connection.getresponse()
        headers = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in reply.headers.raw_items()]
        body = _Body(reply, sock, self._max_bytes, deadline, partial(self._release, connection))
        return httpx2.Response(reply.status, headers=headers, stream=body)

    def _release(self, connection: http.client.HTTPConnection, is_reusable: bool) -> None:
        if is_reusable and connection.sock is not None:
            self._idle.append((connection, time.monotonic(), os.getpid()))
        else:
            connection.close()

    def _idle_connection(self) -> http.client.HTTPConnection | None:
        while True:
            try:
                connection, since, process = self._idle.pop()
            except IndexError:
                return None
            # After a fork, two processes on one socket would read each other's replies.
            fresh = time.monotonic() - since < _LONGEST_IDLE and process == os.getpid()
            if fresh and not _was_closed(connection.sock):
                return connection
            connection.close()

    def _new_connection(self) -> http.client.HTTPConnection:
        host, port = self._origin.raw_host.decode(), self._origin.port
        if self._tls is not None:
            return http.client.HTTPSConnection(
                host, port or 443, timeout=self._timeout, context=self._tls
            )
        return http.client.HTTPConnection(host, port or 80, timeout=self._timeout)


def _connect(connection: http.client.HTTPConnection) -> None:
    try:
        connection.connect()
    except TimeoutError:
        raise httpx2.ConnectTimeout("timed out") from None
    except OSError as error:
        raise httpx2.ConnectError(str(error) or type(error).__name__) from None


def _left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _was_closed(sock: socket.socket) -> bool:
    """An idle connection has something to read only when the server has hung up."""
    if not hasattr(select, "poll"):  # Windows
        return bool(select.select([sock], [], [], 0)[0])
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(0))
