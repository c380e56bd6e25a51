"""Commands that store and remove the server's benchmarks."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from evalq.cli import options
from evalq.cli.session import Session
from evalq_core.errors import InputError


def add(
    context: Context,
    file: Annotated[Path, Argument(metavar="FILE", help="A benchmark file, or a dataset.")],
    as_json: options.AsJson = False,
) -> None:
    """Store a benchmark for the server to run by name.

    Its cases and prompts are copied, so add it again after changing them.
    """
    from evalq.views.receipts import sentence
    from evalq_core.loading.loader import load_benchmark
    from evalq_core.planning.plan import plan_benchmark
    from evalq_core.planning.reading import read_cases
    from evalq_core.planning.stored_benchmarks import add_benchmark, schedule_warnings
    from evalq_core.planning.traffic import every_column
    from evalq_core.wording import count

    session = Session.of(context, as_json)
    spec, path = load_benchmark(file)
    dataset = every_column() if spec.traffic else read_cases(path, spec.encoding, spec.columns)
    warnings = [*plan_benchmark(spec, dataset).warnings, *schedule_warnings(spec)]
    add_benchmark(session.database, spec, dataset)
    for warning in warnings:
        session.console.warn(warning)
    cases, said = len(dataset), f"Stored {spec.name}, with {count(len(dataset), 'case')}."
    if query := spec.traffic:
        cases = 0
        said = f"Stored {spec.name}. Each run reads {query.traces}'s last {query.since} of traces."
    session.report({"benchmark": spec.name, "cases": cases}, lambda _: sentence(said))


def remove(
    context: Context,
    name: Annotated[str, Argument(metavar="NAME", help="A benchmark that `add` stored.")],
    as_json: options.AsJson = False,
) -> None:
    """Remove a stored benchmark, and so end its schedule.

    Its runs and baselines stay, and a run that is under way goes on.
    """
    from evalq.views.receipts import sentence
    from evalq_core.store.service.benchmarks import remove_benchmark

    session = Session.of(context, as_json)
    if not session.has_database:
        raise InputError("No benchmark is stored, since there is no database yet.")
    remove_benchmark(session.database, name)
    session.report({"benchmark": name}, lambda _: sentence(f"Removed {name}. Its runs stay."))
