"""Commands that export and import runs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO

from typer import Argument, Context, Option

from evalq.cli import options
from evalq.cli.gating import pin_run, report_run
from evalq.cli.session import Session
from evalq_core.errors import InputError
from evalq_core.wording import count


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
    below: Annotated[
        list[str] | None,
        Option(
            "--below",
            metavar="METRIC=SCORE",
            help="Only the cases that score less, as JSON Lines to add to a dataset. Repeatable.",
        ),
    ] = None,
) -> None:
    """Write a run's cases, a report on it, or an archive of it."""
    from evalq.export import format_of, write_export, write_whole

    session = Session.of(context)
    format = format or ("jsonl" if below and output is None else format_of(output))
    if below and format != "jsonl":
        raise InputError("--below writes cases for a dataset, so its --format is jsonl.")
    run = session.find(name)
    against = None if baseline is None else session.find(baseline)
    write: Callable[[BinaryIO], None]
    write = partial(write_export, session.database, run, format, baseline=against)
    file = None if output in (Path("-"), Path("/dev/stdout")) else output
    receipt = f"Wrote {file}"
    if below:
        from evalq.reports.failing_cases import FailingCases, read_limits, refuse_to_replace

        failing = FailingCases(session.database, run, read_limits(below))
        if file:
            refuse_to_replace(file)
        write = failing.write
        for warning in failing.warnings():
            session.console.warn(warning)
        if failing:
            receipt = (
                f"Wrote {count(len(failing), 'case')} to {file}. To gate on them, add the file "
                "to a benchmark's `dataset`, and `checks` to its `metrics`."
            )
    if file:
        write_whole(file, write)
        session.console.say(receipt, "dim")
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
    pinned = f" {pin_run(session, run, None)}" if pin else ""
    report_run(session, run, f"Imported run {run.id} of {run.benchmark}.{pinned}")
