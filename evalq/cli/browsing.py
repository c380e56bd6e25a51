"""Commands that read stored runs."""

from typing import Annotated

from typer import Context, Option

from evalq.cli import options
from evalq.cli.session import Session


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
    from evalq_core.store.runs import list_runs

    session = Session.of(context, as_json)
    records = []
    if session.has_database:
        runs = list_runs(session.database, benchmark=benchmark, limit=limit)
        records = records_of(session.database, runs)
    session.report(records, listing_page)


def show(context: Context, name: options.RunName, as_json: options.AsJson = False) -> None:
    """Print a run's summary, or one of its cases in full."""
    from evalq.views.summary import summaries_page
    from evalq_core.analysis.records import record_of

    session = Session.of(context, as_json)
    run = session.find(name)
    session.report(record_of(session.database, run), lambda record: summaries_page([record]))
