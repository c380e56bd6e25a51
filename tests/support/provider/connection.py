"""Just enough HTTP/1.1, at a small fraction of the CPU that a client spends on a call."""

import asyncio
import json

from tests.support.provider.scripts import Request


class Connection(asyncio.Protocol):
    def __init__(self, provider):
        self.provider = provider
        self.buffer = bytearray()
        self.waiting = False

    def connection_made(self, transport):
        self.transport = transport
        self.provider.connections.add(self)
        self.provider.connections_made += 1

    def connection_lost(self, error):
        self.provider.connections.discard(self)
        self.land()

    def data_received(self, data):
        self.buffer += data
        end = self.buffer.find(b"\r\n\r\n")
        if end < 0:
            return
        start, *lines = self.buffer[:end].decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in map(_split, lines)}
        size = end + 4 + int(headers.get("content-length", 0))
        if len(self.buffer) < size:
            return
        content = bytes(self.buffer[end + 4 : size])
        del self.buffer[:size]
        try:
            body = json.loads(content) if content else None
        except ValueError:
            body = content
        method, path, _ = start.split(" ")
        self.provider.receive(Request(method, path, headers, body), self)

    def take_off(self):
        self.waiting = True
        self.provider.in_flight += 1
        self.provider.peak_in_flight = max(self.provider.peak_in_flight, self.provider.in_flight)

    def land(self):
        self.provider.in_flight -= self.waiting
        self.waiting = False

    def send(self, reply):
        self.land()
        body, kind = reply.body, "text/html"
        if not isinstance(body, str | bytes):
            body, kind = json.dumps(body), "application/json"
        content = body.encode() if isinstance(body, str) else body
        headers = {"content-type": kind, "content-length": len(content), **reply.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items() if value != "")
        head = f"HTTP/1.1 {reply.status} Reply\r\n{lines}\r\n".encode()
        whole = head + content
        self._write(whole, len(head) if reply.drip else len(whole), reply.drip)
        if headers.get("connection") == "close":
            self.transport.close()

    def _write(self, data, size, drip):
        if self.transport.is_closing():
            return
        self.transport.write(data[:size])
        if len(data) > size:
            asyncio.get_running_loop().call_later(drip, self._write, data[size:], 1, drip)


def _split(line):
    return line.partition(":")
