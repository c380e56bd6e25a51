"""The gate's rule for a judge's preference. It reads what `evalq prefer` stored."""

from evalq_core.analysis.gate.result import Check, Verdict
from evalq_core.analysis.preference import Preference
from evalq_core.analysis.records import record_of
from evalq_core.spec.derived import PREFERENCE, group_for
from evalq_core.statistics.paired import ALPHA, fewest_pairs
from evalq_core.store.database import Database
from evalq_core.store.runs import Run, newest_preference
from evalq_core.wording import count


def is_up_to_date(judged: Run, run: Run, baseline: Run) -> bool:
    """Whether a preference is of these runs as they are now: a resume may have mended answers."""
    is_of_these = judged.group_id == group_for(PREFERENCE, baseline.id, run.id)
    resumed = [each for each in (run, baseline) if each.resumes]
    return is_of_these and all((each.finished_at or 0) <= judged.created_at for each in resumed)


def check_newest_preference(database: Database, run: Run, baseline: Run, margin: float) -> Check:
    judged = newest_preference(database, baseline, run)
    if judged is None:
        lack = "No judge has compared the run with its baseline."
    elif not is_up_to_date(judged, run, baseline):
        lack = f"The run or its baseline was resumed after preference run {judged.id} began."
    elif judged.is_active:
        reason = f"The judge has not finished comparing the answers, in run {judged.id}."
        return Check(rule="preference", verdict="incomplete", reason=reason)
    else:
        found = record_of(database, judged)
        assert isinstance(found, Preference)
        return check_preference(found, margin)
    reason = f"{lack} Run `evalq prefer {baseline.id} {run.id}`, then gate again."
    return Check(rule="preference", verdict="incomplete", reason=reason)


def check_preference(found: Preference, margin: float) -> Check:
    """With a margin, the interval must rule out a win rate further below 0.5.

    With none, a significant preference for BEFORE fails.
    """

    def check(verdict: Verdict, reason: str) -> Check:
        figures = {"value": found.win_rate, "limit": 0.5 - margin if margin else None}
        return Check.model_validate(
            {"rule": "preference", "verdict": verdict, "reason": reason, **figures}
        )

    if not found.trustworthy or found.ci95 is None or found.p is None:
        why = " ".join(found.problems)
        fix = f"Try `evalq resume {found.id} --retry-errors`."
        return check("incomplete", f"Preference run {found.id} cannot be trusted. {why} {fix}")
    (low, high), judged = found.ci95, found.wins + found.ties + found.losses
    rate = (
        f"The win rate against {found.before} is {found.win_rate:.3f} (95% interval {low:.3f} to "
        f"{high:.3f}, p {found.p:.2g}, {count(judged, 'case')}, in run {found.id} of `prefer`)"
    )
    if margin:
        holds = low >= 0.5 - margin
        ruling = "rules out" if holds else "does not rule out"
        return check("pass" if holds else "fail", f"{rate}, which {ruling} under {0.5 - margin:g}.")
    if found.losses <= found.wins or (found.p >= ALPHA and judged >= fewest_pairs(1)):
        return check("pass", f"{rate}, which is not significantly below 0.5.")
    if found.p < ALPHA:
        return check("fail", f"{rate}: the judge prefers the earlier answers.")
    return check("incomplete", f"{rate}. It takes {fewest_pairs(1)} cases to show a loss.")
