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

import httpx2

from evalq_core.spec.address import is_loopback

_LONGEST_IDLE = 15.0
_CHUNK = 1 << 18


class TooLarge(httpx2.TransportError):
    """The reply went past its size limit, and was dropped."""


def http_client(url: str, timeout: float, max_bytes: int) -> httpx2.Client:
    """A client for this address's origin alone. It follows no redirect."""
    origin = httpx2.URL(url)
    if _is_proxied(origin):
        return httpx2.Client(timeout=timeout, limits=httpx2.Limits(max_connections=None))
    return httpx2.Client(timeout=timeout, transport=_Transport(origin, timeout, max_bytes))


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
            response = self._exchange(connection, request, deadline)
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise httpx2.ReadTimeout("timed out") from None
            if isinstance(error, OSError | http.client.HTTPException | UnicodeError):
                raise httpx2.NetworkError(str(error) or type(error).__name__) from None
            raise
        if connection.sock is not None:
            self._idle.append((connection, time.monotonic(), os.getpid()))
        return response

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
        with connection.getresponse() as reply:
            content = self._read(reply, sock, deadline)
        headers = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in reply.headers.raw_items()]
        return httpx2.Response(reply.status, headers=headers, stream=httpx2.ByteStream(content))

    def _read(self, reply: http.client.HTTPResponse, sock: socket.socket, deadline: float) -> bytes:
        chunks, size = [], 0
        while reply.length != 0 and (chunk := reply.read1(_CHUNK)):
            chunks.append(chunk)
            size += len(chunk)
            if size + (reply.length or 0) > self._max_bytes:
                raise TooLarge(f"the reply is larger than {self._max_bytes:,} bytes")
            if reply.length != 0 and not reply.isclosed():
                sock.settimeout(_left(deadline))
        if reply.length:
            raise ConnectionError("the reply broke off")
        return b"".join(chunks)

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
