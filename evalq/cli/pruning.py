"""The command that deletes old runs and cache entries."""

import re
from typing import Annotated

from typer import BadParameter, Context, Option

from evalq.cli import options
from evalq.cli.session import Session
from evalq_core.errors import InputError

_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(s|min|h|d|w)")
_UNIT_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _age(text: str) -> float:
    if not (age := _AGE.fullmatch(text)):
        raise BadParameter(
            "write a number and one of s (seconds), min (minutes), h (hours), d (days) or "
            "w (weeks). For a month, write 30d."
        )
    return float(age[1]) * _UNIT_SECONDS[age[2]]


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
