"""A cluster's scaling, costs, fair turns, cancelling and money cap, against the fake provider.

python -m benchmarks.cluster [PART...]

Each part starts its own Redis, PostgreSQL and `evalq worker` processes. It needs Linux, and exits
with 1 if a target is missed.
"""

import argparse
import math
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import psycopg

from benchmarks.rig import work
from benchmarks.rig.processes import clear_environment, cpu_so_far
from benchmarks.rig.setups import cluster
from benchmarks.rig.targets import Figure, at_least, at_most, machine, print_figures
from evalq_core.settings import DEFAULT_CONCURRENCY
from evalq_core.store.database import Database
from evalq_core.store.runs import get_run
from tests.support.provider import FakeProvider, Say
from tests.support.provider.content import default_text
from tests.support.servers import wait_until

METRICS = work.GENERATED["metrics"]
TASKS_A_CASE = 1 + len(METRICS)
SCALING_DELAY, SCALING_CASES_A_WORKER = 1.0, 160
COST_CASES = 1500
LARGE_CASES, SMALL_CASES = 50_000, 20
QUIET_SECONDS = 10
CAP_CASES, CAP_SLOTS = 300, 256
CAPS = ((8, 0.1), (64, 0.1), (64, 0.5), (256, 0.1), (256, 0.5))  # Concurrency, share of the cost.
PAUSED = 3

_POSTGRES_COUNTERS = """
    SELECT
        (SELECT sum(calls) FROM pg_stat_statements) AS statements,
        pg_snapshot_xmax(pg_current_snapshot())::text::bigint AS commits,
        pg_current_wal_lsn() - '0/0' AS log,
        (SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables
            WHERE relname <> 'evalq_cache') AS stored,
        pg_total_relation_size('evalq_cache') AS cached
"""
_COSTS = {
    "worker": ("Worker CPU", "{:.2f} ms"),
    "postgres": ("PostgreSQL CPU", "{:.2f} ms"),
    "redis": ("Redis CPU", "{:.3f} ms"),
    "commands": ("Redis commands", "{:.1f}"),
    "traffic": ("Redis traffic", "{:,.0f} bytes"),
    "statements": ("SQL statements, with BEGIN and COMMIT", "{:.1f}"),
    "commits": ("Commits that write", "{:.2f}"),
    "log": ("Write-ahead log", "{:,.0f} bytes"),
    "stored": ("Tables and indexes, without the cache", "{:,.0f} bytes"),
    "cached": ("Cache", "{:,.0f} bytes"),
}


def start(setup, cases, *options, statuses=(0,)):
    file = work.write_benchmark(setup.folder, cases, work.GENERATED)
    return setup.evalq("run", file, "--json", *options, statuses=statuses)


def finish(setup, cases, *options):
    used = start(setup, cases, *options)
    work.require_all_scored("evalq", used.json()["scores"], METRICS, cases)
    return used


def warm_up(setup, provider):
    """Gives every worker tasks, so that it loads the client and finds the server's capacity."""
    finish(setup, 2 * DEFAULT_CONCURRENCY * len(setup.worker_pids), "--no-cache")
    provider.reset()


def require_no_repeats(provider, cases):
    if (made := len(work.model_calls(provider))) != 2 * cases:
        sys.exit(f"There were {made} language-model calls for {cases} cases, not two each.")


def scaling():
    """The work grows with the workers. It is timed from the first request to the last reply."""
    rates = {}
    for workers in (1, 2, 4):
        cases, slots = SCALING_CASES_A_WORKER * workers, DEFAULT_CONCURRENCY * workers
        with FakeProvider(SCALING_DELAY) as provider, cluster(provider.env, workers, slots) as up:
            warm_up(up, provider)
            finish(up, cases, "--no-cache")
        require_no_repeats(provider, cases)
        seconds = provider.ledger[-1].time + SCALING_DELAY - provider.ledger[0].time
        rates[workers] = cases / seconds
        busy = len(provider.ledger) * SCALING_DELAY / (slots * seconds)
        name = f"{workers} x {DEFAULT_CONCURRENCY} slots, calls of {SCALING_DELAY:g} s"
        yield Figure(name, f"{rates[workers]:.1f} cases a second, slots {busy:.0%} busy")
        if workers > 1:
            share = rates[workers] / (workers * rates[1])
            yield at_least(f"{workers} workers, share of linear", share, 0.9, "{:.0%}")


def counters(setup, database):
    redis = setup.redis.client().info()
    row = database.execute(_POSTGRES_COUNTERS)
    names = [column.name for column in row.description]
    return Counter(
        worker=1000 * sum(map(cpu_so_far, setup.worker_pids)),
        postgres=1000 * cpu_so_far(setup.postgres_pid),
        redis=1000 * cpu_so_far(setup.redis_pid),
        commands=redis["total_commands_processed"],
        traffic=redis["total_net_input_bytes"] + redis["total_net_output_bytes"],
        **dict(zip(names, map(float, row.fetchone()), strict=True)),
    )


def cost():
    """All that a run uses, from storing its cases to its record, divided by its tasks.

    Commits are shared by the tasks that end together, so the costs fall as the rate rises.
    """
    with (
        FakeProvider(work.DELAY) as provider,
        cluster(provider.env, shared_preload_libraries="pg_stat_statements") as setup,
        psycopg.connect(setup.env["EVALQ_DATABASE_URL"], autocommit=True) as database,
    ):
        database.execute("CREATE EXTENSION pg_stat_statements")
        warm_up(setup, provider)
        before = counters(setup, database)
        seconds = finish(setup, COST_CASES).wall
        used = counters(setup, database)
        used.subtract(before)
        peak = setup.redis.client().info()["used_memory_peak"]
        [(connections,)] = database.execute(
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'evalq'"
        )
    require_no_repeats(provider, COST_CASES)
    tasks = COST_CASES * TASKS_A_CASE
    name = f"{tasks:,} tasks, 1 x {work.SLOTS} slots, calls of {work.DELAY:g} s"
    yield Figure(name, f"{tasks / seconds:.0f} tasks a second")
    for key, (title, form) in _COSTS.items():
        yield Figure(f"{title}, a task", form.format(used[key] / tasks))
    yield Figure("Redis's peak memory", f"{peak / 2**20:.1f} MB")
    yield Figure("The worker's database connections, at rest", str(connections))


def start_large_run(setup, provider):
    run_id = start(setup, LARGE_CASES, "--detach", "--no-cache").json()["id"]
    wait_until(lambda: len(provider.ledger) > 10 * work.SLOTS, 120, "the large run to get going")
    return run_id


def require_unfinished(setup, run_id, status):
    if (found := setup.evalq("show", run_id, "--json").json()["status"]) != status:
        sys.exit(f"The large run is {found}, and not {status}.")


def turns():
    """The whole of `evalq run`, from start-up to exit."""
    with FakeProvider(work.DELAY) as provider, cluster(provider.env, workers=2) as setup:
        warm_up(setup, provider)
        alone = finish(setup, SMALL_CASES, "--no-cache").wall
        large = start_large_run(setup, provider)
        seconds = max(finish(setup, SMALL_CASES, "--no-cache").wall for _ in range(3))
        require_unfinished(setup, large, "running")
    yield Figure(f"{SMALL_CASES} cases on an idle cluster", f"{alone:.1f} s")
    name = f"{SMALL_CASES} cases behind {LARGE_CASES:,}, slowest of 3"
    yield at_most(name, seconds, 15, "{:.1f} s")


def cancel():
    """From launching `evalq cancel` to the last request that the provider gets."""
    with FakeProvider(work.DELAY) as provider, cluster(provider.env, workers=2) as setup:
        large = start_large_run(setup, provider)
        launched = time.time()
        with ThreadPoolExecutor() as pool, Database(setup.env["EVALQ_DATABASE_URL"]) as database:
            command = pool.submit(setup.evalq, "cancel", large)
            wait_until(lambda: not get_run(database, large).is_active, 120, "the cancellation")
            stored = time.time()
            command.result()
        wait_until(lambda: time.time() - provider.ledger[-1].time > QUIET_SECONDS, 120, "quiet")
        require_unfinished(setup, large, "cancelled")
    last = provider.ledger[-1].time
    yield at_most("`evalq cancel` to the last paid call", last - launched, 5, "{:.1f} s")
    yield Figure("Of that, before the command had marked the run", f"{stored - launched:.1f} s")


def uneven_reply(request):
    """Billed for 20 to 1,000 output tokens, most of them short."""
    if request.inputs:
        return None
    draw = int(request.digest[:8], 16) / 2**32
    return Say(default_text(request), usage={"output": round(20 * 50**draw)})


def cap():
    """What the provider billed when the run paused. `resume` must then finish it, exactly."""
    with (
        FakeProvider(0.1, uneven_reply) as provider,
        cluster(provider.env, workers=2, slots=CAP_SLOTS) as setup,
    ):
        finish(setup, CAP_CASES, "--no-cache")
        whole = provider.cost
        for concurrency, part in CAPS:
            provider.reset()
            limit = round(whole * part, 2)
            options = "--no-cache", "--max-cost", limit, "--concurrency", concurrency
            run_id = start(setup, CAP_CASES, *options, statuses=(PAUSED,)).json()["id"]
            share, peak = provider.cost / limit, provider.peak_in_flight
            options = "--max-cost", 2 * whole, "--concurrency", CAP_SLOTS
            run = setup.evalq("resume", run_id, "--json", *options).json()
            work.require_all_scored("evalq", run["scores"], METRICS, CAP_CASES)
            require_no_repeats(provider, CAP_CASES)
            if not math.isclose(run["cost"]["total"], provider.cost):
                sys.exit(f"${run['cost']['total']} is recorded, but ${provider.cost} was billed.")
            name = f"Spent of a ${limit:.2f} cap at concurrency {concurrency} ({peak} reached)"
            yield Figure(name, f"{share:.1%}", "70% to 105%", 0.7 <= share <= 1.05)


PARTS = {part.__name__: part for part in (scaling, cost, turns, cancel, cap)}


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.cluster",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)"
    )
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    clear_environment()
    print(f"{machine()}.\n")
    sys.exit(0 if print_figures(chain.from_iterable(PARTS[name]() for name in names)) else 1)


if __name__ == "__main__":
    main()
