"""Runs the fake provider until it is interrupted."""

import argparse
import contextlib
import threading

from tests.support.provider import FakeProvider

parser = argparse.ArgumentParser(prog="python -m tests.support.provider")
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--delay", type=float, default=0, help="seconds before each reply")
parser.add_argument("--slow-share", type=float, default=0, help="share of slow replies, 0 to 1")
parser.add_argument("--slow-factor", type=float, default=10)
parser.add_argument("--rate-limit", type=float, help="requests a second")
parser.add_argument("--burst", type=float, help="requests let through at once")
parser.add_argument("--no-rate-headers", dest="rate_headers", action="store_false")
parser.add_argument("--dimensions", type=int, default=256, help="length of an embedding")
parser.add_argument("--api-key", help="refuse any other key")

with FakeProvider(**vars(parser.parse_args()), keep_requests=False) as provider:
    print(provider.base_url, flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
