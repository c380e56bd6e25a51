"""In a process of its own, since Celery keeps its current app and much else in globals."""

import os
import subprocess
import sys

APPLICATION = """
import logging, os, signal, sys
import celery
from celery.contrib.testing.worker import start_worker

app = celery.Celery("shop")
app.conf.update(task_default_queue="shop", task_serializer="json")

@celery.shared_task
def add(a, b):
    return a + b

def surroundings():
    return (
        celery.current_app._get_current_object(),
        dict(app.conf),
        sorted(app.tasks),
        {name: value for name, value in os.environ.items() if "CELERY" in name},
        list(logging.root.handlers),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        sys.stdout,
    )

def answer(input):
    return str(add.delay(1, 1).get(timeout=30))

with start_worker(app, pool="threads", perform_ping_check=False):
    assert add.delay(1, 2).get(timeout=30) == 3
    before = surroundings()
    from evalq import Benchmark
    benchmark = Benchmark("sums", [{"input": "1 + 1?", "expected": "2"}], metrics=["exact_match"])
    record = benchmark.run(target=answer)
    assert record.scores["exact_match"].mean == 1, str(record)
    assert surroundings() == before
    assert add.delay(2, 3).get(timeout=30) == 5
"""


def test_an_application_keeps_its_own_celery(tmp_path, redis_server):
    (script := tmp_path / "shop.py").write_text(APPLICATION)
    own = {"CELERY_BROKER_URL": redis_server.url, "CELERY_RESULT_BACKEND": redis_server.url}
    done = subprocess.run(
        [sys.executable, script], env=os.environ | own, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
