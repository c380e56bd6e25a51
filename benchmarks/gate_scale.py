"""Times the gate, a comparison and a calibration on large stored runs with three metrics.

    python benchmarks/gate_scale.py [--cases N] [--database URL]

Each is measured in a process of its own, imports included.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time

METRICS = ("first", "second", "third")


def store_runs(url, cases):
    from evalq_core.analysis.summary import summarise
    from evalq_core.cases.dataset import read_dataset
    from evalq_core.spec.metric import MetricSpec
    from evalq_core.spec.run_config import FrozenMetric, RunConfig
    from evalq_core.store.creation import NewRun, create_run
    from evalq_core.store.database import Database
    from evalq_core.store.datasets import freeze_dataset
    from evalq_core.store.records import store_record
    from evalq_core.store.schema.tables import ANSWER, TASKS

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
    gate = {METRICS[0]: {"min": 0.2, "slices": [{"by": "topic"}]}}
    config = RunConfig(metrics=metrics, target={"model": "a"}, gate=gate, slices=["topic"])
    rows = [{"input": f"Question {n}?", "topic": n % 10, "label": n % 2} for n in range(cases)]
    with Database(url) as database:
        dataset = freeze_dataset(database, read_dataset(rows))
        for scale in (1000.0, 1050.0):
            run, _ = create_run(database, NewRun("scale", config), dataset, None)
            tasks = TASKS.update().where(TASKS.c.run_id == run.id)
            with database.write() as connection:
                connection.execute(
                    tasks.where(TASKS.c.step == ANSWER).values(
                        status="answered", output="An answer. " * 20, latency=1.0
                    )
                )
                connection.execute(
                    tasks.where(TASKS.c.step != ANSWER).values(
                        status="scored",
                        value=TASKS.c.id * 7919 % 997 / scale,
                        parts={"unsupported": 0.25, "contradicted": 0.25},
                    )
                )
            store_record(database, run, summarise(database, run))


def measure(url, command):
    started = time.perf_counter()
    from evalq_core.analysis.calibration.agreement import calibrate_run
    from evalq_core.analysis.comparison import compare_runs
    from evalq_core.analysis.gate.verdict import gate_run
    from evalq_core.store.database import Database
    from evalq_core.store.runs import list_runs

    with Database(url) as database:
        run, baseline = list_runs(database, benchmark="scale", limit=2)
        {
            "gate": lambda: gate_run(database, run, baseline),
            "compare": lambda: compare_runs(database, [baseline, run]),
            "calibrate": lambda: calibrate_run(database, run, METRICS[0]),
        }[command]()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    wall, cpu = time.perf_counter() - started, time.process_time()
    print(f"{command}: {wall:.1f} s, {cpu:.1f} CPU s, {peak:.0f} MB")


def apart(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--database", help="by default a temporary SQLite file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        url = options.database or f"sqlite:///{folder}/evalq.db"
        apart(store_runs, url, options.cases)
        for command in ("gate", "compare", "calibrate"):
            apart(measure, url, command)


if __name__ == "__main__":
    main()
