"""Runs a command and writes what it used to a file: stopwatch.py FILE COMMAND...

Linux starts a child's peak memory at its parent's, so the parent has to be this small.
"""

import json
import os
import sys
import time
from pathlib import Path

figures, *command = sys.argv[1:]
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
wall = time.perf_counter() - started
cpu = usage.ru_utime + usage.ru_stime
Path(figures).write_text(json.dumps({"wall": wall, "cpu": cpu, "peak_mb": usage.ru_maxrss / 1024}))
sys.exit(os.waitstatus_to_exitcode(status))
