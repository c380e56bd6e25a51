"""Commands that stay up, and the one that checks on them."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Exit, Option

from evalq.cli import options
from evalq.cli.exits import BAD_INPUT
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
    from evalq_workers.cluster import run_worker

    raise Exit(run_worker(Session.of(context).settings, concurrency, queues or (), log_level))


def serve(
    context: Context,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    concurrency: options.Concurrency = None,
) -> None:
    """Serve the pages, the HTTP API and the deploy hooks.

    With no broker it runs a worker of its own. Any address but loopback needs EVALQ_API_TOKEN.
    """
    from evalq.web import server

    server.serve(Session.of(context).settings, host, port, concurrency)


def flower(context: Context, host: options.Host = "127.0.0.1", port: options.Port = 5555) -> None:
    """Watch a cluster's workers and tasks in Flower.

    Any address but loopback needs a login.
    """
    from evalq.operations.flower import run_flower

    run_flower(Session.of(context).settings, host, port)


def doctor(
    context: Context,
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="A benchmark whose models to check.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check the database, broker, workers, keys and models.

    Names the fix for each fault. Exits with 2 if a check fails.
    """
    from evalq.operations.doctor import diagnose
    from evalq.views.diagnosis import diagnosis_page

    session = Session.of(context, as_json)
    diagnosis = diagnose(session.settings, file)
    session.report(diagnosis, diagnosis_page)
    if not diagnosis.ok:
        raise Exit(BAD_INPUT)
