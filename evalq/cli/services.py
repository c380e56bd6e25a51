"""Commands that stay up, and the one that checks on them."""

from typing import Annotated, Literal

from typer import Context, Exit, Option

from evalq.cli import options
from evalq.cli.session import Session


def worker(
    context: Context,
    concurrency: options.Concurrency = None,
    queues: Annotated[
        list[str] | None,
        Option(
            "--queue",
            metavar="NAME",
            help="Take only this queue: generate, judge, embed or compute. Repeatable.",
        ),
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(metavar="LEVEL", case_sensitive=False, help="debug, info, warning or error."),
    ] = "info",
) -> None:
    """Do a cluster's work.

    Needs EVALQ_BROKER_URL. SIGTERM or Ctrl-C stops it once its calls in flight are stored.
    """
    from evalq_core.settings import DEFAULT_CONCURRENCY
    from evalq_workers.cluster import run_worker

    settings = Session.of(context).settings
    raise Exit(
        run_worker(
            settings,
            concurrency=concurrency or DEFAULT_CONCURRENCY,
            queues=queues or (),
            log_level=log_level,
        )
    )
