"""Checks a set-up without spending anything, and names each fix: `evalq doctor`."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evalq.operations.cluster_checks import check_broker, check_workers
from evalq.operations.diagnosis import Diagnosis, SetupCheck, from_message
from evalq.operations.model_checks import Place, check_models
from evalq_core.errors import EvalqError
from evalq_core.loading.loader import load_benchmark
from evalq_core.planning.plan import plan_benchmark
from evalq_core.planning.reading import read_cases
from evalq_core.settings import Settings
from evalq_core.spec.run_config import RunConfig
from evalq_core.store.database import Database
from evalq_core.store.queue.workers import live_workers
from evalq_core.store.schema.tables import StoredWorker
from evalq_core.wording import count


def diagnose(settings: Settings, benchmark_file: Path | None = None) -> Diagnosis:
    """Checks the set-up and, given a benchmark, the queues, keys and models that it needs."""
    # A server that is down takes seconds to say so.
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(check_broker, settings)
        database, workers = _check_database(settings)
        broker = asking.result()
    checks = [database, broker]
    configs: list[RunConfig] | None = None
    if benchmark_file is not None:
        benchmark, configs = _check_benchmark(benchmark_file)
        checks += benchmark
    if settings.broker_url and database.status == broker.status == "ok":
        checks += check_workers(settings.broker_url, workers, configs or [])
    place: Place = "laptop"
    if settings.broker_url:
        place = "worker" if any(w.host == socket.gethostname() for w in workers) else "producer"
    return Diagnosis(checks=[*checks, *check_models(configs, place)])


def _check_database(settings: Settings) -> tuple[SetupCheck, list[StoredWorker]]:
    try:
        with Database(settings.database_url) as database:
            with database.write():
                pass
            workers = [worker for worker in live_workers(database) if not worker.embedded]
    except EvalqError as error:
        return from_message("database", "failed", str(error), "Set EVALQ_DATABASE_URL anew."), []
    return SetupCheck(name="database", status="ok", detail=f"{database.address} is ready."), workers


def _check_benchmark(path: Path) -> tuple[list[SetupCheck], list[RunConfig]]:
    fix = f"Correct {path}."
    try:
        spec, dataset_path = load_benchmark(path)
        dataset = read_cases(dataset_path, spec.encoding, spec.columns)
        planned = plan_benchmark(spec, dataset)
    except EvalqError as error:
        return [from_message("benchmark", "failed", str(error), fix)], []
    configs = [run.config for run in planned.runs]
    metrics = ", ".join(metric.name for metric in configs[0].metrics)
    detail = f"{spec.name} has {count(len(dataset), 'case')}, scored for {metrics}."
    warnings = [from_message("benchmark", "warning", text, fix) for text in planned.warnings]
    return [SetupCheck(name="benchmark", status="ok", detail=detail), *warnings], configs
