"""The benchmarks that `evalq add` stores, and how far their schedules have got."""

from sqlalchemy import select as select_columns
from sqlmodel import select

from evalq_core.errors import InputError, NotFound
from evalq_core.spec.benchmark import BenchmarkSpec
from evalq_core.store.database import Database, session_on
from evalq_core.store.schema.columns import Now, upsert
from evalq_core.store.schema.service_tables import TICKS
from evalq_core.store.schema.tables import BENCHMARKS, StoredBenchmark


def store_benchmark(database: Database, spec: BenchmarkSpec, dataset_id: str) -> StoredBenchmark:
    """Stores a benchmark over any of its name. Only a changed schedule starts anew from now."""
    values = {"dataset_id": dataset_id, "spec": spec.model_dump(mode="json"), "updated_at": Now()}
    with database.write() as connection:
        earlier = connection.scalar(
            select_columns(BENCHMARKS.c.spec).where(BENCHMARKS.c.name == spec.name)
        )
        connection.execute(
            upsert(connection, BENCHMARKS)
            .values(name=spec.name, **values)
            .on_conflict_do_update(index_elements=["name"], set_=values)
        )
        if spec.schedule != (earlier or {}).get("schedule"):
            connection.execute(TICKS.delete().where(TICKS.c.benchmark == spec.name))
        if spec.schedule is not None:
            first = upsert(connection, TICKS).values(benchmark=spec.name, at=Now())
            connection.execute(first.on_conflict_do_nothing())
    return get_benchmark(database, spec.name)


def remove_benchmark(database: Database, name: str) -> None:
    """Deletes a stored benchmark and its schedule. Its runs and baselines stay."""
    with database.write() as connection:
        if not connection.execute(BENCHMARKS.delete().where(BENCHMARKS.c.name == name)).rowcount:
            names = connection.scalars(select_columns(BENCHMARKS.c.name).order_by("name")).all()
            choices = f" Choose from {', '.join(names)}." if names else ""
            raise NotFound(f"There is no stored benchmark {name[:200]!r}.{choices}")
        connection.execute(TICKS.delete().where(TICKS.c.benchmark == name))


def get_benchmark(database: Database, name: str) -> StoredBenchmark:
    with database.read() as connection, session_on(connection) as session:
        stored = session.get(StoredBenchmark, name)
    if stored is None:
        raise NotFound(f"There is no stored benchmark {name[:200]!r}. Store it with `evalq add`.")
    return stored


def list_benchmarks(
    database: Database, *, limit: int | None = None, offset: int = 0
) -> list[StoredBenchmark]:
    query = select(StoredBenchmark).order_by(BENCHMARKS.c.name).limit(limit).offset(offset)
    return database.objects(query)


def spec_of(stored: StoredBenchmark) -> BenchmarkSpec:
    try:
        return BenchmarkSpec.model_validate(stored.spec)
    except ValueError:
        raise InputError(
            f"{stored.name} was stored by another release of evalq. Run `evalq add` again."
        ) from None


def schedules(database: Database) -> list[tuple[str, str, float]]:
    """Each scheduled benchmark's name and cron expression, and the time dealt with so far."""
    query = select_columns(BENCHMARKS.c.name, BENCHMARKS.c.spec, TICKS.c.at).join_from(
        BENCHMARKS, TICKS, TICKS.c.benchmark == BENCHMARKS.c.name
    )
    return [(name, spec["schedule"], at) for name, spec, at in database.rows(query)]


def pass_tick(database: Database, name: str, tick: float) -> None:
    database.change(
        TICKS.update().where(TICKS.c.benchmark == name, TICKS.c.at < tick).values(at=tick)
    )
