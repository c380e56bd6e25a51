"""Counts the calls that `--until-decided` makes through the real queue, for a drop of 0.10.

    python -m benchmarks.stopping_on_the_queue

Of 5,000 cases, 10% flip by chance. Each run has an order of its own, and counts the work in flight.
It exits with 1 if the runs call the target for more than 12% of the cases on average.
"""

import os
import sys
import tempfile
import time
from statistics import mean

from evalq import Benchmark
from tests.support.deploys import Endpoint

CASES, RUNS, MOST = 5000, 5, 0.12


def answer(request):
    time.sleep(0.05)
    return 200, {"output": "no" if int(request["input"]) % 20 in (1, 2, 3) else "yes"}


def main():
    rows = [
        {"input": str(n), "expected": "yes", "output": "yes" if n % 20 else "no"}
        for n in range(CASES)
    ]
    shares = []
    with tempfile.TemporaryDirectory() as folder, Endpoint(answer) as application:
        os.environ.pop("EVALQ_BROKER_URL", None)
        os.environ["EVALQ_DATABASE_URL"] = f"sqlite:///{folder}/evalq.db"
        benchmark = Benchmark("stopping", rows, metrics=["exact_match"])
        benchmark.pin_baseline(benchmark.run())
        for _ in range(RUNS):
            application.seen.clear()
            benchmark.run(target={"url": application.url}, until_decided=True)
            shares.append(len(application.seen) / CASES)
            print(f"{benchmark.gate().verdict}, with {shares[-1]:.1%} of the calls", flush=True)
    return 0 if mean(shares) <= MOST else 1


if __name__ == "__main__":
    sys.exit(main())
