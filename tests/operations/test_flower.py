import re
import socket
from contextlib import closing

import httpx2
import pytest
from playwright.sync_api import expect

from evalq_scheduler.app import App
from evalq_scheduler.redis_broker import RedisBroker
from tests.support.browser import chromium
from tests.support.provider import API_KEY, error
from tests.support.servers import RedisServer, wait_until


def start_flower(site, **env):
    process = site.spawn("flower", "--port", 0, env=env)

    def address():
        assert process.poll() is None, process.log.read_text()
        return re.search(r"Flower is at (http://[\d.:]+)", process.log.read_text())

    return process, wait_until(address, 60, "Flower")[1]


@pytest.mark.timeout(600)
def test_tasks_show_their_ids_and_retries_and_nothing_else(
    cluster, provider, postgres, redis_server, tmp_path
):
    def refuse_one_verdict(request):
        if request.schema and "ferry 1 " in request.text and request.attempt <= 2:
            return error(500, f"Cannot judge {request.text} with {API_KEY}")
        return None

    provider.script = refuse_one_verdict
    worker = cluster.worker()
    flower, url = start_flower(cluster)
    assert url.startswith("http://127.0.0.1:")
    file = cluster.benchmark(3, target={"model": "gpt-5-mini"}, metrics=["relevance"], cache=False)

    def tasks():
        query = {"draw": 1, "start": 0, "length": 500, "search[value]": ""}
        order = {"order[0][column]": 0, "columns[0][data]": "name", "order[0][dir]": "asc"}
        return httpx2.get(f"{url}/tasks/datatable", params=query | order, timeout=60).json()["data"]

    run_id = cluster.evalq("run", file, "--json").json["id"]
    wait_until(lambda: sum(t["state"] == "SUCCESS" for t in tasks()) >= 7, 60, "every task")

    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 700})
        page.set_default_timeout(90_000)
        page.goto(f"{url}/tasks")
        row = page.locator("tr", has_text=f"run {run_id}, case case-1").filter(has_text="relevance")
        expect(row).to_have_count(1, timeout=60_000)
        page.screenshot(path=tmp_path / "tasks.png")
        headings = page.locator("thead").first.locator("th").all_text_contents()
        texts = map(str.strip, row.locator("td").all_text_contents())
        cells = dict(zip(map(str.strip, headings), texts, strict=True))
        assert (cells["Name"], cells["State"], cells["Retries"]) == (
            "evalq.score relevance",
            "SUCCESS",
            "2",
        )
        cut_off = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText)"
        assert not re.search("case|relev", str(row.locator("td, td *").evaluate_all(cut_off)))
        page.get_by_role("searchbox").fill(f"{run_id} case-1")
        expect(page.locator("tbody tr")).to_have_count(2, timeout=60_000)
        seen = [page.content(), str(tasks())]
        row.locator("a[href^='/task/']").first.click()
        page.wait_for_url("**/task/*")
        seen.append(page.content())
        for path in (f"/worker/{tasks()[0]['worker']}", "/broker"):
            wait_until(lambda path=path: page.goto(url + path).ok, 90, path)
            seen.append(page.content())
            assert "evalq.judge" in seen[-1]
    for private in ("ferry", API_KEY, redis_server.password, postgres.password):
        assert not any(private.lower() in text.lower() for text in [*seen, flower.log.read_text()])

    assert '"level": "error"' not in worker.log.read_text()
    assert httpx2.get(url, timeout=60, headers={"Host": "rebound.example"}).status_code == 403
    flower.terminate()
    assert flower.wait(60) == 0
    with closing(RedisBroker(redis_server.url)) as broker, closing(App(broker)) as app:
        assert "already disabled" in str(
            app.control.disable_events(reply=True, limit=1, timeout=60)
        )


def test_a_login_guards_it_and_queues_are_read_over_tls(laptop):
    with RedisServer(tls=True) as redis:
        redis.client().lpush("evalq.judge", *range(417))
        _, url = start_flower(laptop, EVALQ_BROKER_URL=redis.url, EVALQ_FLOWER_AUTH="ops:a,b:c")
        with httpx2.Client(base_url=url, timeout=60) as client:
            for login in (None, ("ops", "a")):
                assert client.get("/tasks", auth=login).status_code == 401
            client.auth = ("ops", "a,b:c")
            queues = client.get("/broker").text
            assert re.search(r">\s*417\s*<", queues)
            assert "evalq.embed" in queues
            assert redis.password not in queues
            assert client.post("/api/task/revoke/any").status_code == 403


@pytest.mark.parametrize(
    ("host", "login", "advice"),
    [
        ("0.0.0.0", "", "needs a login"),
        ("", "", "needs a login"),
        ("127.0.0.1", "hunter2", "USER:PASSWORD"),
        ("localhost", "", "EVALQ_BROKER_URL"),
    ],
)
def test_it_does_not_start(evalq, monkeypatch, host, login, advice):
    monkeypatch.setenv("EVALQ_FLOWER_AUTH", login)
    message = evalq("flower", "--host", host, expect=2).err
    assert advice in " ".join(message.split())
    assert "hunter2" not in message


def test_a_port_that_is_taken(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in cluster.evalq("flower", "--port", taken.getsockname()[1], expect=2).err
