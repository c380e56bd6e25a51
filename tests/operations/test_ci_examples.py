"""The examples' own shell steps, in a fresh folder for each job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree.ElementTree import parse

import pytest
import yaml

from tests.support.site import Site

EXAMPLES = Path(__file__).parents[2] / "examples" / "ci"
CACHED = "baseline.evalq"


def shell(script, folder, env):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | env | {"PATH": path}
    return subprocess.run(["bash", "-e", "-c", script], cwd=folder, env=env).returncode


def github_job(folder, cache, on_main):
    workflow = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())
    env = workflow["env"] | {"GITHUB_STEP_SUMMARY": str(folder / "evalq-report.md")}
    conditions = {None: True, "github.event_name == 'push'": on_main, "${{ !cancelled() }}": True}
    for step in workflow["jobs"]["benchmark"]["steps"]:
        action, script = step.get("uses", ""), step.get("run", "")
        if not conditions[step.get("if")] or script.startswith("pip install"):
            continue
        if action.startswith("actions/cache/restore"):
            shutil.copytree(cache, folder, dirs_exist_ok=True)
        elif action.startswith("actions/cache/save"):
            shutil.copy(folder / step["with"]["path"], cache)
        elif script and (status := shell(script, folder, env)):
            return status
    return 0


def gitlab_job(folder, cache, on_main):
    job = yaml.safe_load((EXAMPLES / "gitlab-ci.yml").read_text())["evalq"]
    env = job["variables"] | job["rules"][0 if on_main else 1]["variables"]
    shutil.copytree(cache, folder, dirs_exist_ok=True)
    status = shell("\n".join(job["script"]), folder, env)
    if env[job["cache"]["policy"].removeprefix("$")] == "pull-push":
        shutil.copy(folder / job["cache"]["paths"][0], cache)
    return status


@pytest.mark.timeout(600)
@pytest.mark.parametrize("job", [github_job, gitlab_job])
def test_a_worse_change_fails_against_the_baseline_that_main_saved(job, tmp_path):
    def checkout(name, broken):
        (tmp_path / name / "evals").mkdir(parents=True)
        rows = [
            {"id": f"case-{n}", "input": f"{n}?", "expected": "Yes", "output": output}
            for n, output in enumerate(["No"] * broken + ["Yes"] * (30 - broken))
        ]
        site = Site(tmp_path / name / "evals", {})
        site.benchmark(rows, metrics=["exact_match"], gate={"exact_match": {"min": 0.5}})
        return tmp_path / name

    cache = tmp_path / "cache"
    cache.mkdir()
    assert job(checkout("main", broken=0), cache, on_main=True) == 0
    saved = (cache / CACHED).read_bytes()

    # It is above the floor, so only the baseline can fail it.
    change = checkout("change", broken=10)
    assert job(change, cache, on_main=False) == 1
    assert (cache / CACHED).read_bytes() == saved
    summary = (change / "evalq-report.md").read_text()
    assert "failed" in summary.splitlines()[0]
    assert "went from 1.000 to 0.000" in summary
    assert parse(change / "evalq-junit.xml").find(".//testcase[@name='case-3']/failure") is not None
    assert "case-3" in (change / "evalq-report.html").read_text()


def test_actionlint_accepts_the_workflow(program):
    workflow = EXAMPLES / "github-actions.yml"
    done = subprocess.run([program("actionlint"), workflow], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
