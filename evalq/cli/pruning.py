"""The command that deletes old runs, cache entries and traces."""

from typing import Annotated

from typer import BadParameter, Context, Option

from evalq.cli import options
from evalq.cli.session import Session
from evalq_core.errors import InputError
from evalq_core.wording import seconds_in


def _age(text: str) -> float:
    try:
        return seconds_in(text)
    except ValueError as error:
        raise BadParameter(str(error).replace("must be", "write", 1)) from None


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
    traces_older_than: Annotated[
        float | None,
        Option(metavar="AGE", parser=_age, help="Delete traces received longer ago than this."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Delete old runs, cache entries and traces.

    Baselines, and runs that are queued or running, are kept.
    """
    from evalq.views.receipts import pruning_page
    from evalq_core.store import retention

    session = Session.of(context, as_json)
    if runs_older_than is None and cache_older_than is None and traces_older_than is None:
        raise InputError(
            "Say what to delete: --runs-older-than 30d, --cache-older-than 30d, "
            "--traces-older-than 7d or several."
        )
    pruned = retention.Pruned(runs=[], cache_entries=0, dry_run=dry_run)
    if session.has_database:
        pruned = retention.prune(
            session.database,
            runs_older_than=runs_older_than,
            cache_older_than=cache_older_than,
            traces_older_than=traces_older_than,
            dry_run=dry_run,
        )
    session.report(pruned, pruning_page)
