"""Commands that read stored runs."""

from typing import Annotated

from typer import Context, Option

from evalq.cli import options
from evalq.cli.session import Session
from evalq_core.errors import InputError


def list_(
    context: Context,
    benchmark: Annotated[
        str | None, Option(metavar="NAME", help="Only this benchmark's runs.")
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, max=10**9, help="Only the newest N.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the runs, newest first."""
    from evalq.views.listing import listing_page
    from evalq_core.analysis.records import records_of
    from evalq_core.store.baselines import pinned_baselines
    from evalq_core.store.runs import list_runs

    session = Session.of(context, as_json)
    records = []
    baselines: set[str] = set()
    if session.has_database:
        runs = list_runs(session.database, benchmark=benchmark, limit=limit)
        records = records_of(session.database, runs)
        for name in {run.benchmark for run in runs}:
            baselines.update(pinned_baselines(session.database, name).values())
    session.report(records, lambda listed: listing_page(listed, baselines))


def show(
    context: Context,
    name: options.RunName,
    case: Annotated[
        str | None, Option(metavar="ID", help="Show this case: its texts, scores and reasons.")
    ] = None,
    slices: options.Slices = None,
    as_json: options.AsJson = False,
) -> None:
    """Print a run's summary, its slices, or one of its cases."""
    session = Session.of(context, as_json)
    if case is not None and slices:
        raise InputError("Give --case or --slice, not both.")
    run = session.find(name)
    if case is not None:
        from evalq.reports.json_lines import line_of
        from evalq.views.case import case_page
        from evalq_core.store.queries.results import results_for

        repeats = results_for(session.database, run, case)
        session.report(list(map(line_of, repeats)), lambda _: case_page(run.id, repeats))
    elif slices:
        from evalq.slicing import sliced_record
        from evalq.views.scores import slices_page

        session.report(sliced_record(session.database, run, slices), slices_page)
    else:
        from evalq.views.summary import summary_page
        from evalq_core.analysis.records import record_of

        session.report(record_of(session.database, run), summary_page)
