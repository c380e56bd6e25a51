"""Commands that weigh a run against others, against rules, or against people."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from evalq.cli import options
from evalq.cli.exits import BAD_INPUT, UNTRUSTWORTHY
from evalq.cli.session import Session
from evalq_core.errors import InputError

if TYPE_CHECKING:
    from evalq_core.spec.gate import GateSpec
    from evalq_core.store.runs import Run


def compare(
    context: Context,
    names: Annotated[list[str], Argument(metavar="RUN", help=options.RUN_HELP)],
    slices: options.Slices = None,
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
    comparison = compare_runs(session.database, runs)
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


def gate(
    context: Context,
    name: options.RunName,
    baseline: options.Baseline = None,
    rules: Annotated[
        Path | None,
        Option(metavar="FILE", help="Use this benchmark file's `gate:` in place of the run's."),
    ] = None,
    group: Annotated[
        bool,
        Option("--group", help="Gate all the runs that were started with it. The worst decides."),
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Decide whether a run may ship.

    Exits with 0 for a pass, 1 for a failure, and 3 when the evidence is incomplete.
    """
    from evalq.views.gate import gate_page
    from evalq_core.analysis.gate.group import gate_group, noting_ungated
    from evalq_core.analysis.gate.verdict import gate_run
    from evalq_core.store.baselines import baseline_for

    session = Session.of(context, as_json)
    run = session.find(name)
    against = baseline_for(session.database, run) if baseline is None else session.find(baseline)

    def rules_for(each: "Run") -> "GateSpec | None":
        return None if rules is None else _rules_in(rules, session, each)

    database = session.database
    result = (
        gate_group(database, run, against, rules_for)
        if group
        else noting_ungated(database, gate_run(database, run, against, rules_for(run)))
    )
    session.report(result, gate_page)
    raise Exit(result.exit_code)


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
    embedder: options.Embedder = None,
    nli: options.Nli = None,
    concurrency: options.Concurrency = None,
    limit: options.Limit = None,
    max_cost: options.MaxCost = None,
    no_cache: options.NoCache = False,
    as_json: options.AsJson = False,
) -> None:
    """Measure how well a metric agrees with people's labels.

    A RUN is held against the labels given on its pages, or else its `label` column, and is scored
    again only for another metric or model. With several judges the JSON is an array.
    """
    from evalq.cli.calibrating import calibrate_source
    from evalq.views.calibration import calibrations_page
    from evalq_core.spec.overrides import Overrides

    session = Session.of(context, as_json)
    named: list[str | None] = list(dict.fromkeys(judges or ()))
    scorings = [
        Overrides(
            metrics=[metric],
            judge=judge,
            embedder=embedder,
            nli=nli,
            concurrency=concurrency,
            max_cost=max_cost,
            cache=False if no_cache else None,
        )
        for judge in named or [None]
    ]
    calibrations = calibrate_source(session, source, metric, scorings, limit)
    session.report_each(calibrations, calibrations_page)
    if not all(calibration.trustworthy for calibration in calibrations):
        raise Exit(UNTRUSTWORTHY)


def _rules_in(file: Path, session: Session, run: "Run") -> "GateSpec":
    from evalq_core.spec.loader import BENCHMARK_SUFFIXES, load_benchmark
    from evalq_core.store.datasets import StoredCases

    spec = load_benchmark(file)[0] if file.suffix.lower() in BENCHMARK_SUFFIXES else None
    if spec is None or "gate" not in spec.model_fields_set:
        raise InputError(f"{file}: --rules takes a benchmark file (.yaml) that has a `gate:`.")
    # What only this run lacks is no mistake in the file, and makes the gate incomplete.
    rules = spec.gate_for(run.config.metric_names)
    if run.limited_from is None:
        cases = StoredCases(session.database, run.dataset_id)
        rules.check(run.config.metric_names, (case.id for case in cases), cases.metadata_columns)
    return spec.gate
