"""A gate with `max_preference_drop`, on the runs that a server starts."""

import json
import re

import pytest

from evalq_core.store.baselines import pin_baseline
from evalq_core.store.queries.totals import unsent_notices
from evalq_core.store.runs import get_run, list_runs
from evalq_core.store.service.outbox import untold_endings
from tests.support.deploys import Endpoint, github, github_body
from tests.support.provider import Raw, Say, no_credit
from tests.support.servers import wait_until

GATE = "/api/benchmarks/support/gate?commit=abcd"


def judge(request):
    second = re.findall(r"<second-answer-\w+>\n(.*)", request.user)[0]
    choice = "second" if "good" in second else "first"
    return Say(json.dumps({"reason": "It is good.", "choice": choice}), delay=0.05)


@pytest.fixture
def deploy(serving, provider, monkeypatch):
    """Pins one answer and deploys another. Gives the gate, the preference runs and the notices."""
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)

    def deploy(before, after, script=judge, **settings):
        with Endpoint() as slack:
            server = serving(worker=True, notify_url=slack.url)
            serving(worker=True, notify_url=slack.url)
            gate = {"max_preference_drop": 0}
            server.add(cases=6, target={"url": f"{provider.url}/ask"}, gate=gate, **settings)
            provider.script = lambda request: Raw({"output": before})
            (first,) = server.service.start("support")
            wait_until(lambda: slack.seen)
            pin_baseline(server.database, get_run(server.database, first.id), None)

            provider.script = lambda r: script(r) if r.schema else Raw({"output": after})
            github(server, github_body(1, "abcd"))
            answer = server.until("complete", GATE)
            wait_until(lambda: not untold_endings(server.database))
            wait_until(lambda: not unsent_notices(server.database))
        notices = [json.loads(body) for _, body in slack.seen[1:]]
        told = sorted((notice["type"], notice["data"]["verdict"]) for notice in notices)
        return answer, list_runs(server.database, benchmark="support-preference"), told

    return deploy


@pytest.mark.parametrize(
    ("before", "after", "verdict"), [("bad", "good", "pass"), ("good", "bad", "fail")]
)
def test_the_verdict_waits_for_one_preference_within_the_cap(deploy, before, after, verdict):
    answer, (judged,), told = deploy(before, after, max_cost=5)
    assert (answer["verdict"], told) == (verdict, [("run.verdict", verdict)])
    assert (judged.calls, judged.max_cost) == (12, 5)


def test_a_preference_that_pauses_leaves_the_gate_incomplete(deploy):
    answer, (judged,), told = deploy("bad", "good", lambda request: no_credit())
    assert (answer["verdict"], judged.status) == ("incomplete", "paused")
    assert f"evalq resume {judged.id}" in answer["reasons"][0]
    assert told == [("run.paused", "incomplete"), ("run.verdict", "incomplete")]


def test_a_preference_that_cannot_start_leaves_the_gate_incomplete(deploy):
    answer, judged, told = deploy("bad", "good", max_cost=5, judge="unpriced")
    assert (answer["verdict"], judged) == ("incomplete", [])
    assert told == [("run.refused", "incomplete"), ("run.verdict", "incomplete")]
