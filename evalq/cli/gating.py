"""Commands that gate a run, and pin the baseline that it is gated against."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

from evalq.cli import options
from evalq.cli.session import Session
from evalq_core.errors import InputError

if TYPE_CHECKING:
    from evalq_core.spec.gate import GateSpec
    from evalq_core.store.runs import Run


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
    unpaired: options.Unpaired = False,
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
        gate_group(database, run, against, rules_for, unpaired=unpaired)
        if group
        else noting_ungated(
            database,
            gate_run(database, run, against, rules_for(run), unpaired=unpaired),
            against,
            unpaired=unpaired,
            rules=str(rules) if rules else None,
        )
    )
    session.report(result, gate_page)
    raise Exit(result.exit_code)


def baseline(
    context: Context,
    name: options.RunName,
    environment: Annotated[
        str | None, Option(metavar="NAME", help="Pin it for this environment, not the run's own.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Pin the run that a benchmark is gated against."""
    session = Session.of(context, as_json)
    run = session.find(name)
    report_run(session, run, pin_run(session, run, environment))


def pin_run(session: Session, run: "Run", environment: str | None) -> str:
    from evalq_core.analysis.records import record_of
    from evalq_core.store.baselines import pin_baseline

    pin_baseline(session.database, run, environment)
    for problem in record_of(session.database, run).problems:
        session.console.warn(f"this is a poor baseline. {problem}")
    place = environment or run.environment
    return f"Run {run.id} is now the baseline of {run.benchmark}{f' in {place}' if place else ''}."


def report_run(session: Session, run: "Run", message: str) -> None:
    from evalq.views.receipts import sentence
    from evalq_core.analysis.records import record_of

    session.report(record_of(session.database, run), lambda _: sentence(message))


def _rules_in(file: Path, session: Session, run: "Run") -> "GateSpec":
    from evalq_core.loading.loader import BENCHMARK_SUFFIXES, load_settings
    from evalq_core.store.datasets import StoredCases

    spec = load_settings(file) if file.suffix.lower() in BENCHMARK_SUFFIXES else None
    if spec is None or "gate" not in spec.model_fields_set:
        raise InputError(f"{file}: --rules takes a benchmark file (.yaml) that has a `gate:`.")
    # What only this run lacks is no mistake in the file, and makes the gate incomplete.
    rules = spec.gate_for(run.config.metric_names)
    if run.limited_from is None:
        cases = StoredCases(session.database, run.dataset_id)
        rules.check(run.config.metric_names, (case.id for case in cases), cases.metadata_columns)
    return spec.gate
