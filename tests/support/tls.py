"""A proxy that ends TLS in front of a server, as nginx or a load balancer would."""

import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support.servers import LOOPBACK


@contextmanager
def tls_proxy(upstream, folder):
    """Gives the https address. It keeps `Host` and sets `X-Forwarded-Proto`, as the manual asks."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            server = HTTPConnection(urlsplit(upstream).netloc)
            server.request(
                self.command, self.path, body, {**self.headers, "X-Forwarded-Proto": "https"}
            )
            reply = server.getresponse()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.read())
            server.close()

        do_GET = do_POST = relay

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as proxy:
        proxy.socket = context.wrap_socket(
            proxy.socket, server_side=True, do_handshake_on_connect=False
        )
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"https://{LOOPBACK}:{proxy.server_port}"
        finally:
            proxy.shutdown()
