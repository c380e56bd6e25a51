"""Installs evalq into .venv, fetches what the tests need, and runs the linters and the tests.

Other arguments go to pytest.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import programs

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
COMMANDS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
CORES = os.cpu_count() or 1
QUICK_LINTERS = [("ruff", "check", "."), ("ruff", "format", "--check", "."), ("lint-imports",)]
LINTERS = [*QUICK_LINTERS, ("mypy",)]


def run(command: str, *arguments: str, capture: bool = False) -> subprocess.CompletedProcess[str]:
    # The tests start hundreds of processes, which would each compile their imports again.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return subprocess.run(
        [COMMANDS / command, *arguments],
        cwd=ROOT,
        env=env,
        stdout=subprocess.PIPE if capture else None,
        stderr=subprocess.STDOUT,
        text=True,
    )


def create_environment(may_fetch: bool) -> None:
    if any(COMMANDS.glob("pip*")):
        return
    if may_fetch and not find_spec("ensurepip"):  # Debian packages it apart from Python.
        programs.apt_install(["python3-venv"])
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")


def install() -> bool:
    print("Installing evalq and its test tools into .venv", flush=True)
    # Most of the installed modules are never imported, so each is compiled at its first use.
    options = ("-q", "--no-compile", "-c", "requirements.lock")
    return run("python", "-m", "pip", "install", *options, "-e", ".[test]").returncode == 0


def lint(linters: list[tuple[str, ...]]) -> dict[str, str]:
    """The output of each linter that failed."""
    done = {" ".join(linter): run(*linter, capture=True) for linter in linters}
    return {name: result.stdout for name, result in done.items() if result.returncode}


def test(arguments: list[str], quick: bool) -> tuple[bool, Counter[str]]:
    """Whether the tests passed, and how many were skipped for each reason."""
    # Many of the slow tests wait for other processes, so a core can carry more than one.
    processes = min(CORES if quick else 2 * CORES, 8)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        options = ["-n", str(processes), "--dist", "worksteal", f"--junitxml={report}"]
        done = run("pytest", *options, *(["--quick"] if quick else []), *arguments)
        skips = ElementTree.parse(report).iter("skipped") if report.exists() else ()
        return done.returncode == 0, Counter(skip.get("message", "") for skip in skips)


def untested(skips: Counter[str], quick: bool) -> list[str]:
    lines = [f"{count} skipped: {reason}" for reason, count in skips.most_common()]
    if quick:
        return [*lines, "--quick leaves out mypy, servers, the browser and whole runs."]
    for program in programs.missing():
        ways = [f"apt-get install {' '.join(program.apt)}"] if program.apt else []
        ways += ["install micromamba and run this again"] if program.conda else []
        lines.append(f"{program.name} is missing. To get it: {', or '.join(ways)}")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="run a subset, in under a minute")
    parser.add_argument("--no-fetch", action="store_true", help="install nothing outside .venv")
    options, for_pytest = parser.parse_known_args()

    create_environment(may_fetch=not options.no_fetch)
    with ThreadPoolExecutor() as pool:
        fetching = None if options.quick or options.no_fetch else pool.submit(programs.fetch)
        if not install():
            sys.exit("evalq could not be installed, so nothing was tested.")
        linting = pool.submit(lint, QUICK_LINTERS if options.quick else LINTERS)
        if fetching:
            fetching.result()
        passed, skips = test(for_pytest, options.quick)
        complaints = linting.result()

    for linter, output in complaints.items():
        print(f"\n$ {linter}\n{output}")
    if gaps := untested(skips, options.quick):
        print("\nNot tested:", *gaps, sep="\n  ")
    failed = [*complaints, *([] if passed else ["pytest"])]
    if failed:
        print(f"\nFailed: {', '.join(failed)}")
    else:
        print("\nThe other checks passed." if gaps else "\nAll checks passed, with no skip.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
