"""The command that checks a metric against people's labels."""

from typing import Annotated

from typer import Argument, Context, Exit, Option

from evalq.cli import options
from evalq.cli.exits import UNTRUSTWORTHY
from evalq.cli.session import Session


def calibrate(
    context: Context,
    source: Annotated[
        str,
        Argument(metavar="FILE", help="Recorded answers with a `label` column, or a RUN."),
    ],
    metric: Annotated[str, Option(metavar="NAME", help="The metric to check.")],
    judges: Annotated[
        list[str] | None,
        Option("--judge", metavar="MODEL", help="A judge. Repeat it to set several side by side."),
    ] = None,
    random_labels: Annotated[
        bool,
        Option(
            "--random-labels",
            help="The filled `label` cells were drawn at random: also correct the mean.",
        ),
    ] = False,
    embedder: options.Embedder = None,
    nli: options.Nli = None,
    concurrency: options.Concurrency = None,
    limit: options.Limit = None,
    max_cost: options.MaxCost = None,
    no_cache: options.NoCache = False,
    as_json: options.AsJson = False,
) -> None:
    """Measure how well a metric agrees with people's labels.

    A RUN is held against the labels given on its pages and in its `label` column, and is scored
    again only for another metric or model. With several judges the JSON is an array.
    """
    from evalq.cli.calibration_runs import calibrate_source
    from evalq.views.calibration import calibrations_page

    session = Session.of(context, as_json)
    named: list[str | None] = list(dict.fromkeys(judges or ()))
    scorings = [options.overrides_of(context, metrics=[metric], judge=j) for j in named or [None]]
    calibrations = calibrate_source(session, source, metric, scorings, limit, random_labels)
    session.report_each(calibrations, calibrations_page)
    if not all(calibration.trustworthy for calibration in calibrations):
        raise Exit(UNTRUSTWORTHY)
