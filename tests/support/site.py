"""Runs the real `evalq` command, on a laptop's set-up or on a cluster's."""

import io
import json
import os
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import yaml

from evalq.cli.app import execute
from evalq.cli.console import Console
from tests.support.servers import wait_until

EVALQ = [sys.executable, "-m", "evalq"]


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Site:
    """A working folder with its environment, and the processes that were started in it."""

    def __init__(self, folder: Path, env):
        self.folder = folder
        self.env = dict(env)
        self.processes = []

    @property
    def is_cluster(self):
        return "EVALQ_BROKER_URL" in self.env

    @property
    def database_url(self):
        return self.env.get("EVALQ_DATABASE_URL", f"sqlite:///{self.folder}/.evalq/evalq.db")

    def evalq(self, *arguments, expect=0, env=None, timeout=120):
        """Runs a command to its end. `expect=None` takes any exit status."""
        done = subprocess.run(
            [*EVALQ, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert expect in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return Outcome(done.returncode, done.stdout, done.stderr)

    def ask(self, *arguments, expect=0):
        """A command's JSON. It runs in this process, which saves a second or two of start-up."""
        out = io.StringIO()
        with mock.patch.dict(os.environ, self.env), chdir(self.folder), redirect_stdout(out):
            code = execute([*map(str, arguments), "--json"], Console())
        assert code == expect, (code, out.getvalue())
        return json.loads(out.getvalue())

    def spawn(self, *arguments, env=None, command=EVALQ):
        """Starts a command in the background. Its output goes to the files `.out` and `.log`."""
        stem = self.folder / f"process-{len(self.processes)}"
        out, log = stem.with_suffix(".out"), stem.with_suffix(".log")
        with out.open("w") as stdout, log.open("w") as stderr:
            process = subprocess.Popen(
                [*command, *map(str, arguments)],
                cwd=self.folder,
                env=os.environ | self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        process.out, process.log = out, log
        self.processes.append(process)
        return process

    def worker(self, *arguments, env=None, command=EVALQ, wait=True):
        process = self.spawn("worker", *arguments, env=env, command=command)
        if wait:
            self.await_ready(process)
        return process

    def await_ready(self, worker):
        def is_ready():
            assert worker.poll() is None, worker.log.read_text()
            return '"event": "ready"' in worker.log.read_text()

        wait_until(is_ready, 60, "the worker to be ready")

    def dataset(self, rows, name="cases.jsonl"):
        """`rows` is a list, or a number of ordinary cases."""
        if isinstance(rows, int):
            rows = [
                {
                    "id": f"case-{n}",
                    "input": f"When does ferry {n} leave?",
                    "context": f"Ferry {n} leaves at noon.",
                    "expected": f"Ferry {n} leaves at noon.",
                    "output": f"Ferry {n} goes at noon, I think.",
                }
                for n in range(rows)
            ]
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name

    def benchmark(self, rows, name="support", **settings):
        """Writes a benchmark file and its dataset, and gives the file's name."""
        settings = {"name": name, "dataset": self.dataset(rows, f"{name}.jsonl"), **settings}
        (self.folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
        return f"{name}.yaml"

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()
