"""`evalq serve` as a process."""

import json
import re
import signal
import threading
from contextlib import contextmanager

import httpx2
from standardwebhooks import Webhook

from evalq.web.guard import MAX_BODY_BYTES
from evalq_core.store.database import Database
from evalq_core.store.runs import find_run
from tests.support.deploys import SECRET, TOKEN, Endpoint, github, github_body
from tests.support.servers import free_port, wait_until

BROKEN = {f"case-{n}" for n in range(0, 100, 11)}


@contextmanager
def serving(site, **env):
    process = site.spawn("serve", "--port", free_port(), env=env)

    def address():
        assert process.poll() is None, process.log.read_text()
        return re.search(r"Listening on (http://[\d.:]+)", process.log.read_text())

    headers = {"Authorization": f"Bearer {TOKEN}"}
    with httpx2.Client(base_url=wait_until(address, 60)[1], headers=headers, timeout=60) as client:
        yield process, client


def finished(client, path):
    def answer():
        found = client.get(path).json()
        return found["status"] == "complete" and found

    return wait_until(answer, 90, f"{path} to be complete")


def good(request):
    return 200, {"output": f"Ferry {re.search(r'[0-9]+', request['input'])[0]} leaves at noon."}


def subtly_worse(request):
    status, reply = good(request)
    if int(reply["output"].split()[1]) % 11 == 0:
        reply["output"] = reply["output"].replace("noon", "midnight")
    return status, reply


def test_a_good_deploy_passes_and_a_subtly_worse_one_fails(cluster, redis_server):
    cluster.worker(wait=False)
    with Endpoint(good) as application, Endpoint() as slack:
        file = cluster.benchmark(
            100,
            target={"url": f"http://127.0.0.1:{free_port()}/"},
            environments={"staging": {"url": application.url}},
            metrics=["exact_match"],
            gate={"exact_match": {"min": 0.8}},
        )
        cluster.evalq("add", file)
        secrets = {
            "EVALQ_API_TOKEN": TOKEN,
            "EVALQ_WEBHOOK_SECRET": SECRET,
            "EVALQ_NOTIFY_URL": f"{slack.url}s3cret",
        }
        with serving(cluster, **secrets) as (server, client):
            assert github(client, github_body(1, "a" * 40)).status_code == 202
            first = finished(client, "/api/benchmarks/support/gate?commit=aaaaaaa")
            assert first["verdict"] == "pass"
            cluster.evalq("baseline", first["run"]["id"])

            application.reply = subtly_worse
            redis_server.stop()
            assert github(client, github_body(2, "b" * 40)).status_code == 202
            path = "/api/benchmarks/support/gate?commit=bbbbbbb&environment=staging"
            assert client.get(path).json()["verdict"] == "incomplete"
            redis_server.start()
            second = finished(client, path)
            wait_until(lambda: len(slack.seen) == 2)

    assert second["verdict"] == "fail"
    assert second["metrics"]["exact_match"]["mean"] > 0.8
    assert {case["id"] for case in second["broken"]} == BROKEN
    assert all("midnight" in case["answer_after"] for case in second["broken"])
    assert len(application.seen) == 200
    told = [Webhook(SECRET).verify(body, headers)["data"] for headers, body in slack.seen]
    assert [(m["verdict"], set(m["broken"])) for m in told] == [("pass", set()), ("fail", BROKEN)]
    log = server.log.read_text()
    assert all(json.loads(line)["event"] for line in log.splitlines())
    assert not any(secret in log for secret in (TOKEN, SECRET, "s3cret"))


def test_a_stopped_server_keeps_its_calls_and_the_next_finishes_the_run(laptop):
    released = threading.Event()

    def slowly(request):
        released.wait(60)
        threading.Event().wait(0.05)
        return good(request)

    with Endpoint(slowly) as application:
        target = {"url": application.url, "concurrency": 2}
        laptop.evalq("add", laptop.benchmark(60, target=target, metrics=["exact_match"]))
        with serving(laptop) as (server, client):
            chunks = (b" " * 2**16 for _ in range(MAX_BODY_BYTES // 2**16 + 1))
            assert client.post("/api/runs", content=chunks).status_code == 413
            client.post("/api/runs", json={"benchmark": "support"})
            wait_until(lambda: len(application.seen) == 2)
            server.send_signal(signal.SIGTERM)
            wait_until(lambda: "Finishing" in server.log.read_text())
            released.set()
            assert server.wait(60) == 0
        with Database(laptop.database_url) as database:
            run = find_run(database, "latest")
        assert run.is_active
        assert 2 <= len(application.seen) <= run.tasks_done < run.tasks_total
        with serving(laptop) as (_, client):
            assert finished(client, "/api/runs/latest")["scores"]["exact_match"]["mean"] == 1
    assert len(application.seen) == 60
