"""The command that compares runs."""

from typing import Annotated

from typer import Argument, Context, Exit

from evalq.cli import options
from evalq.cli.exits import BAD_INPUT, UNTRUSTWORTHY
from evalq.cli.session import Session


def compare(
    context: Context,
    names: Annotated[list[str], Argument(metavar="RUN", help=options.RUN_HELP)],
    slices: options.Slices = None,
    unpaired: options.Unpaired = False,
    as_json: options.AsJson = False,
) -> None:
    """Compare runs with the first, case by case.

    One RUN stands for all the runs that were started with it. Exits with 2 if the runs have other
    cases or were scored differently, and with 3 if one is not complete.
    """
    from evalq.views.comparison import comparison_page
    from evalq_core.analysis.comparison import compare_runs
    from evalq_core.store.runs import list_runs

    session = Session.of(context, as_json)
    runs = [session.find(name) for name in names]
    if len(runs) == 1:
        runs = list_runs(session.database, group=runs[0].group_id)[::-1]
    if slices:
        from evalq.slicing import sliced

        runs = [sliced(session.database, run, slices) for run in runs]
    comparison = compare_runs(session.database, runs, unpaired=unpaired)
    session.report(comparison, comparison_page)
    if len(runs) == 1:
        session.console.say("Name two runs to see what changed: evalq compare latest~1 latest")
    if not comparison.comparable:
        is_explained = session.console.writes_to_screen and not as_json
        reasons = [] if is_explained else comparison.reasons
        session.console.say(" ".join(["Error: the runs are not comparable.", *reasons]), "red")
        raise Exit(BAD_INPUT)
    if unfinished := [record for record in comparison.runs if record.status != "complete"]:
        for record in unfinished:
            session.console.warn(f"run {record.id} is {record.status}, so results are missing.")
        raise Exit(UNTRUSTWORTHY)
