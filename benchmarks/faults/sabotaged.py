"""The `evalq` command, with the faults that only its own process can stage.

While the file ECHO_FILE exists, it publishes every message twice and adds a byte to that file.
With DIE_AT_MESSAGE, it is killed when it comes to that message.
With SKEW_HOURS, its time of day is that far ahead.
"""

import os
import signal
import time
from contextlib import suppress
from itertools import count

import time_machine
from kombu.transport.redis import Channel

from evalq.cli import main

_put = Channel._put
_numbers = count(1)


def put(*arguments, **options):
    if str(next(_numbers)) == os.environ.get("DIE_AT_MESSAGE"):
        os.kill(os.getpid(), signal.SIGKILL)
    _put(*arguments, **options)
    with suppress(FileNotFoundError):
        tally = os.open(os.environ["ECHO_FILE"], os.O_WRONLY | os.O_APPEND)
        os.write(tally, b".")
        os.close(tally)
        _put(*arguments, **options)


Channel._put = put
if hours := os.environ.get("SKEW_HOURS"):
    time_machine.travel(time.time() + 3600 * float(hours)).start()
main()
