"""Times each page of `evalq serve` on two large stored runs with three metrics.

    python -m benchmarks.pages [--cases N] [--postgresql]

A page is fetched over HTTP twice: the first time, and again. CPU is that of the server and of
PostgreSQL, for the first time.
"""

import argparse
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection

from sqlalchemy import text

from benchmarks.rig.processes import cpu_so_far, peak_mb_so_far
from benchmarks.rig.setups import scratch_folder
from evalq_core.analysis.summary import summarise
from evalq_core.cases.dataset import read_dataset
from evalq_core.spec.metric import MetricSpec
from evalq_core.spec.run_config import FrozenMetric, RunConfig
from evalq_core.store.baselines import pin_baseline
from evalq_core.store.creation import NewRun, create_run
from evalq_core.store.database import Database
from evalq_core.store.datasets import freeze_dataset
from evalq_core.store.records import store_record
from evalq_core.store.runs import get_run
from evalq_core.store.schema.tables import ANSWER, TASKS
from tests.support.servers import LOOPBACK, PostgresServer, free_port, wait_until
from tests.support.site import Site

METRICS = ("first", "second", "third")
SENTENCE = "A pass covers unlimited rides of 45 minutes on classic bikes, with no unlock fee. "


def store_runs(database, cases):
    """Gives the ids of the baseline and of a later run."""
    metrics = [
        FrozenMetric(
            spec=MetricSpec(name=name, kind=name),
            version="1",
            queue="judge",
            models=[],
            fingerprint=name,
        )
        for name in METRICS
    ]
    config = RunConfig(metrics=metrics, target={"model": "a"}, slices=["topic"])
    rows = [
        {"id": f"case-{n}", "input": f"What does ride {n} cost?", "context": SENTENCE * 6}
        | {"language": "en", "topic": f"topic-{n % 10}"}
        for n in range(cases)
    ]
    dataset = freeze_dataset(database, read_dataset(rows))
    runs = []
    for scale in (1000.0, 1050.0):
        run, _ = create_run(database, NewRun("scale", config), dataset, None)
        tasks = TASKS.update().where(TASKS.c.run_id == run.id)
        share = TASKS.c.id * 7919 % 997 / scale
        with database.write() as connection:
            connection.execute(
                tasks.where(TASKS.c.step == ANSWER).values(
                    status="answered", output=SENTENCE * 3, latency=share
                )
            )
            connection.execute(
                tasks.where(TASKS.c.step != ANSWER).values(
                    status="scored", value=share, details={"reason": SENTENCE * 3}
                )
            )
            if not database.is_sqlite:
                # As autovacuum would have, in the time that a real run takes.
                connection.execute(text("ANALYZE"))
        store_record(database, run, summarise(database, run))
        runs.append(run.id)
    pin_baseline(database, get_run(database, runs[0]))
    return runs


def pages(before, after, cases):
    run, compare = f"/runs/{after}", f"/compare?before={before}&after={after}"
    return {
        "benchmarks, with the gate": "/",
        "benchmark": "/benchmark?name=scale",
        "run": run,
        "progress": f"{run}/progress",
        "cases, worst first": f"{run}/cases",
        "cases, last page": f"{run}/cases?page={cases}",
        "cases, by one metric": f"{run}/cases?metric=first&sort=best",
        "cases, slowest first": f"{run}/cases?sort=slowest",
        "cases, with errors": f"{run}/cases?status=error",
        "cases, in a slice": f"{run}/cases?slice=topic%3Dtopic-3",
        "cases, rare search": f"{run}/cases?q=ride+777",
        "cases, common search": f"{run}/cases?q=unlock",
        "case": f"{run}/case?id=case-{cases - 1}",
        "comparison": compare,
        "comparison, second page": f"{compare}&page=2",
        "download": f"{run}/report",
    }


def fetch(port, address):
    started = time.perf_counter()
    with closing(HTTPConnection(LOOPBACK, port)) as connection:
        connection.request("GET", address)
        reply = connection.getresponse()
        body = reply.read()
    if reply.status != 200:
        raise SystemExit(f"{address}: {reply.status} {body.decode()}")
    return time.perf_counter() - started, len(body)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--postgresql", action="store_true", help="instead of SQLite")
    options = parser.parse_args()
    with ExitStack() as stack:
        site = stack.enter_context(closing(Site(stack.enter_context(scratch_folder()), {})))
        pids = []
        if options.postgresql:
            postgres = stack.enter_context(PostgresServer())
            site.env["EVALQ_DATABASE_URL"] = postgres.url
            pids.append(int((postgres.folder / "data/postmaster.pid").read_text().split()[0]))
        with Database(site.database_url) as database:
            before, after = store_runs(database, options.cases)
        port = free_port()
        server = site.spawn("serve", "--port", port)
        pids.append(server.pid)
        wait_until(lambda: "Listening" in server.log.read_text(), 60, "the server")
        fetch(port, "/healthz")
        print("| Page | First | CPU | Again | Size |\n|---|---|---|---|---|")
        for name, address in pages(before, after, options.cases).items():
            idle = sum(map(cpu_so_far, pids))
            first, size = fetch(port, address)
            cpu = sum(map(cpu_so_far, pids)) - idle
            again, _ = fetch(port, address)
            print(f"| {name} | {first:.2f} s | {cpu:.2f} s | {again:.2f} s | {size / 1e3:.0f} kB |")
        print(f"The server's peak memory: {peak_mb_so_far(server.pid):.0f} MB")


if __name__ == "__main__":
    main()
