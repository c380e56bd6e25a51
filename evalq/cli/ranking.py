"""The command that ranks runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from evalq.cli import options
from evalq.cli.exits import UNTRUSTWORTHY
from evalq.cli.session import Session
from evalq_core.errors import InputError

if TYPE_CHECKING:
    from evalq_core.analysis.ranking import Ranking
    from evalq_core.store.schema.tables import Run


def rank(
    context: Context,
    names: Annotated[list[str], Argument(metavar="RUN", help=options.RUN_HELP)],
    metric: Annotated[
        str | None, Option(metavar="NAME", help="The metric to rank by. By default, the first.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Also write a .html or .md file to send."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Rank runs, and say which may be the best.

    One RUN stands for all the runs that were started with it. Exits with 2 if the runs have other
    cases or were scored differently, and with 3 if one cannot be trusted.
    """
    from evalq.export import write_whole
    from evalq.views.ranking import ranking_page
    from evalq_core.analysis.ranking import rank_runs, runs_to_rank

    session = Session.of(context, as_json)
    if output is not None and output.suffix.lower() not in (".html", ".md"):
        raise InputError(f"Give -o a file that ends in .html or .md, not {output}.")
    named = [session.find(name) for name in names]
    runs = runs_to_rank(session.database, named)
    ranking = rank_runs(session.database, runs, metric)
    if output is not None:
        document = _document(ranking, runs, output).encode()
        write_whole(output, lambda out: out.writelines([document]))
        session.console.say(f"Wrote {output}", "dim")
    session.report(ranking, ranking_page)
    if not ranking.trustworthy:
        raise Exit(UNTRUSTWORTHY)


def _document(ranking: "Ranking", runs: list["Run"], file: Path) -> str:
    if file.suffix.lower() == ".md":
        from evalq.reports.ranking import ranking_markdown

        return ranking_markdown(ranking)
    from evalq.web.pages.standalone import render_standalone
    from evalq.web.pages.views.ranking import ranking_view

    return render_standalone("standalone_ranking.html", view=ranking_view(ranking, runs))
