"""Installs evalq into .venv, then runs the linters and the tests. Arguments go to pytest."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
# Many tests wait for other processes, so the cores can carry more than one each.
TEST_PROCESSES = min(2 * (os.cpu_count() or 1), 8)


def passes(program: str, *arguments: str) -> bool:
    print(f"\n$ {program} {' '.join(arguments)}", flush=True)
    # The tests start hundreds of processes, which would each compile evalq again.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT, env=env) == 0


def main() -> str | None:
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    if not passes("python", "-m", "pip", "install", "-qc", "requirements.lock", "-e", ".[test]"):
        return "evalq could not be installed."
    checks = [
        ("ruff", "check", "."),
        ("ruff", "format", "--check", "."),
        ("mypy",),
        ("lint-imports",),
        ("pytest", "-n", str(TEST_PROCESSES), "--dist", "worksteal", *sys.argv[1:]),
    ]
    failed = [check[0] for check in checks if not passes(*check)]
    return f"\nFailed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
