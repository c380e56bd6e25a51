"""evalq's two set-ups, each with a new database, driven through the installed command."""

import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.rig import work
from benchmarks.rig.processes import cpu_so_far, measure, peak_mb_so_far
from tests.support.servers import PostgresServer, RedisServer
from tests.support.site import Site

EVALQ = Path(sys.executable).with_name("evalq")


@dataclass
class Embedded:
    folder: Path
    env: dict[str, str]

    def evalq(self, *arguments, statuses=(0,)):
        return measure([EVALQ, *arguments], self.folder, self.env, statuses)

    def run(self, count, settings, *options):
        """One `evalq run`, which must score every case."""
        file = work.write_benchmark(self.folder, count, settings)
        used = self.evalq("run", file, "--json", "--concurrency", work.SLOTS, *options)
        work.require_all_scored("evalq", used.json()["scores"], settings["metrics"], count)
        return used


@dataclass
class Cluster(Embedded):
    """A command's CPU includes that of the workers, Redis and PostgreSQL while it runs."""

    redis: RedisServer
    worker_pids: list[int]
    redis_pid: int
    postgres_pid: int

    def evalq(self, *arguments, statuses=(0,)):
        others = [*self.worker_pids, self.redis_pid, self.postgres_pid]
        before = sum(map(cpu_so_far, others))
        used = super().evalq(*arguments, statuses=statuses)
        return replace(used, cpu=used.cpu + sum(map(cpu_so_far, others)) - before)

    def worker_peaks_mb(self):
        return [peak_mb_so_far(pid) for pid in self.worker_pids]


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory(prefix="evalq-speed-") as folder:
        yield Path(folder)


@contextmanager
def embedded(env=None):
    with scratch_folder() as folder:
        yield Embedded(folder, env or {})


@contextmanager
def cluster(env=None, workers=1, slots=work.SLOTS, **postgres_settings):
    """The workers share the slots, and are ready. PostgreSQL syncs its commits, as by default."""
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        redis = stack.enter_context(RedisServer())
        postgres = stack.enter_context(PostgresServer(fsync=True, **postgres_settings))
        env = (env or {}) | {"EVALQ_BROKER_URL": redis.url, "EVALQ_DATABASE_URL": postgres.url}
        site = stack.enter_context(closing(Site(folder, env)))
        each = slots // workers
        pids = [site.worker("--concurrency", each, command=[EVALQ]).pid for _ in range(workers)]
        with redis.client() as client:
            redis_pid = client.info("server")["process_id"]
        postgres_pid = int((postgres.folder / "data/postmaster.pid").read_text().split()[0])
        yield Cluster(folder, env, redis, pids, redis_pid, postgres_pid)
