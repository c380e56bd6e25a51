"""Wall time, CPU and peak memory of whole processes, on Linux."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

STOPWATCH = Path(__file__).with_name("stopwatch.py")
_KEPT_VARIABLES = {"PATH", "HOME", "LANG", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONPATH"}


@dataclass(frozen=True)
class Measured:
    """`output` holds the standard output, until the next command in the same folder."""

    wall: float
    cpu: float
    peak_mb: float
    output: Path

    def json(self):
        return json.loads(self.output.read_text())


def clear_environment():
    """Keeps keys, proxies and settings from what is measured, and lets it save its bytecode."""
    for name in os.environ.keys() - _KEPT_VARIABLES:
        del os.environ[name]


def measure(command, folder, env, statuses=(0,)):
    """Runs a command from start-up to exit. Any other exit status ends the benchmark."""
    output, log, figures = folder / "stdout", folder / "stderr", folder / "figures.json"
    with output.open("wb") as stdout, log.open("wb") as stderr:
        status = subprocess.call(
            [sys.executable, "-I", "-S", STOPWATCH, figures, *map(str, command)],
            cwd=folder,
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )
    said = log.read_text(errors="replace")
    if status not in statuses or (status and "Traceback" in said):
        sys.exit(f"{' '.join(map(str, command))} exited with {status}:\n{said[-4000:]}")
    return Measured(**json.loads(figures.read_text()), output=output)


def cpu_so_far(pid):
    """CPU seconds of a running process and of its descendants, living or ended."""
    root, total = psutil.Process(pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            used = process.cpu_times()
            total += used.user + used.system + used.children_user + used.children_system
    return total


def peak_mb_so_far(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
