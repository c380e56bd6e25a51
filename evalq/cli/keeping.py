"""Commands that put things into the database, take them out, or delete them."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

from typer import Argument, BadParameter, Context, Option

from evalq.cli import options
from evalq.cli.session import Session
from evalq_core.errors import InputError

if TYPE_CHECKING:
    from evalq_core.store.runs import Run

_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(s|min|h|d|w)")
_UNIT_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _age(text: str) -> float:
    if not (age := _AGE.fullmatch(text)):
        raise BadParameter(
            "write a number and one of s (seconds), min (minutes), h (hours), d (days) or "
            "w (weeks). For a month, write 30d."
        )
    return float(age[1]) * _UNIT_SECONDS[age[2]]


def baseline(
    context: Context,
    name: options.RunName,
    environment: Annotated[
        str | None, Option(metavar="NAME", help="Pin it for this environment, not the run's own.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Pin the run that a benchmark is gated against."""
    session = Session.of(context, as_json)
    run = session.find(name)
    _report(session, run, _pin(session, run, environment))


def export(
    context: Context,
    name: options.RunName,
    format: Annotated[
        str | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="jsonl, csv, junit, markdown, html or archive. By default, from FILE's suffix.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
    ] = None,
    baseline: options.Baseline = None,
) -> None:
    """Write a run's cases, a report on it, or an archive of it."""
    from evalq.reports.export import format_of, write_export

    session = Session.of(context)
    format = format or format_of(output)
    run = session.find(name)
    against = None if baseline is None else session.find(baseline)
    write = partial(write_export, session.database, run, format, baseline=against)
    if output is not None and output not in (Path("-"), Path("/dev/stdout")):
        _write_whole(output, write)
        session.console.say(f"Wrote {output}", "dim")
    elif format == "archive" and session.console.writes_to_screen:
        raise InputError("An archive is not for reading. Write it to a file with -o FILE.")
    else:
        session.console.stream(write)
    if run.status != "complete":
        session.console.warn(f"run {run.id} is {run.status}, so results are missing.")


def import_(
    context: Context,
    archive: Annotated[Path, Argument(metavar="ARCHIVE", help="From `export --format archive`.")],
    pin: Annotated[bool, Option("--baseline", help="Also pin it as the baseline.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Store a run from an archive."""
    from evalq.reports.archive import import_archive

    session = Session.of(context, as_json)
    run = import_archive(session.database, archive)
    pinned = f" {_pin(session, run, None)}" if pin else ""
    _report(session, run, f"Imported run {run.id} of {run.benchmark}.{pinned}")


def prune(
    context: Context,
    runs_older_than: Annotated[
        float | None,
        Option(metavar="AGE", parser=_age, help="Delete runs older than this, such as 30d or 12h."),
    ] = None,
    cache_older_than: Annotated[
        float | None,
        Option(metavar="AGE", parser=_age, help="Delete cached replies older than this."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Delete old runs and cache entries.

    Baselines, and runs that are queued or running, are kept.
    """
    from evalq.views.receipts import pruning_page
    from evalq_core.store import retention

    session = Session.of(context, as_json)
    if runs_older_than is None and cache_older_than is None:
        raise InputError(
            "Say what to delete: --runs-older-than 30d, --cache-older-than 30d or both."
        )
    pruned = retention.Pruned(runs=[], cache_entries=0, dry_run=dry_run)
    if session.has_database:
        pruned = retention.prune(
            session.database,
            runs_older_than=runs_older_than,
            cache_older_than=cache_older_than,
            dry_run=dry_run,
        )
    session.report(pruned, pruning_page)


def add(
    context: Context,
    file: Annotated[Path, Argument(metavar="FILE", help="A benchmark file, or a dataset.")],
    as_json: options.AsJson = False,
) -> None:
    """Store a benchmark for the server to run by name.

    Its cases and prompts are copied, so add it again after changing them.
    """
    from evalq.engine import plan
    from evalq.reports.wording import count
    from evalq.views.receipts import sentence
    from evalq_core.cases.dataset import read_dataset
    from evalq_core.spec.loader import load_benchmark
    from evalq_scheduler.triggers import add_benchmark

    session = Session.of(context, as_json)
    spec, path = load_benchmark(file)
    dataset = read_dataset(path, spec.encoding)
    warnings = plan(spec, dataset).warnings
    add_benchmark(session.database, spec, dataset)
    for warning in warnings:
        session.console.warn(warning)
    if as_json:
        session.console.show_json({"benchmark": spec.name, "cases": len(dataset)})
    else:
        session.console.show(sentence(f"Stored {spec.name}, with {count(len(dataset), 'case')}."))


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
    if as_json:
        session.console.show_json({"benchmark": name})
    else:
        session.console.show(sentence(f"Removed {name}. Its runs stay."))


def _pin(session: Session, run: "Run", environment: str | None) -> str:
    from evalq_core.analysis.records import record_of
    from evalq_core.store.baselines import pin_baseline

    pin_baseline(session.database, run, environment)
    for problem in record_of(session.database, run).problems:
        session.console.warn(f"this is a poor baseline. {problem}")
    place = environment or run.environment
    return f"Run {run.id} is now the baseline of {run.benchmark}{f' in {place}' if place else ''}."


def _report(session: Session, run: "Run", message: str) -> None:
    from evalq.views.receipts import sentence
    from evalq_core.analysis.records import record_of

    session.report(record_of(session.database, run), lambda _: sentence(message))


def _write_whole(path: Path, write: Callable[[BinaryIO], None]) -> None:
    """A failure leaves the file as it was."""
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as device:
                write(device)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.part")
        try:
            with draft.open("wb") as out:
                write(out)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
