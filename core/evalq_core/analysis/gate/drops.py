"""The gate's rules against a baseline.

False alarms stay under 5% because there are two families of tests, each corrected to 5% two-sided
and failing on one side only: the metrics, and everything else (failures, skips and slices).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from evalq_core.analysis.comparison_result import Difference
from evalq_core.analysis.gate.limits import covers, slices_of, subject
from evalq_core.analysis.gate.result import CASES_NAMED, Check, Rule, Verdict
from evalq_core.analysis.pairing import Pairing, lowest_first
from evalq_core.analysis.significance import Pairs, compare_family
from evalq_core.spec.gate import GateSpec, MetricRule
from evalq_core.statistics.paired import fewest_pairs
from evalq_core.wording import cases


class _Test(NamedTuple):
    rule: Rule
    metric: str | None = None
    slice: str | None = None
    max_drop: float | None = None

    @property
    def subject(self) -> str:
        return subject(self.metric or "", self.slice)

    def check(self, verdict: Verdict, reason: str, **figures: Any) -> Check:
        about = {"rule": self.rule, "metric": self.metric, "slice": self.slice}
        return Check.model_validate(about | figures | {"verdict": verdict, "reason": reason})


_RATES = {
    "target_failures": "The target's failures",
    "first_attempt_failures": "The target's failures at the first attempt",
    "skipped": "Skipped cases",
}


def check_drops(pairing: Pairing, rules: GateSpec) -> tuple[dict[str, Difference], list[Check]]:
    """Each metric's difference from the baseline, and the checks."""
    metrics = {name: pairing.scores(name) for name in pairing.metrics}
    tests = {
        name: _drop_test(name, None, rules.metrics.get(name, MetricRule()).max_drop)
        for name in metrics
    }
    differences = compare_family(metrics)
    checks = [
        _drop(pairing, test, metrics[name], differences[name], len(metrics))
        for name, test in tests.items()
    ]

    rates = dict(rates_of(pairing))
    # A rate that moved in no case cannot raise an alarm, so it takes no share of the allowance.
    moved = {test: pairs for test, pairs in rates.items() if pairs.change.any()}
    slices = {}
    for test, pairs, wanted in _slices(pairing, rules):
        if pairs.positions.size and 2 * pairs.positions.size >= wanted:
            slices[test] = pairs
        elif not pairing.is_paired:
            reason = f"{test.subject} has too few scores, in the run or its baseline, to compare."
            checks.append(test.check("incomplete", reason))
        else:
            checks.append(_unpaired(test, f"only {pairs.positions.size:,} of {cases(wanted)} pair"))
    others = compare_family(moved | slices)
    checks += [_rise(pairing, test, pairs, others[test]) for test, pairs in moved.items()]
    checks += [
        _drop(pairing, test, pairs, others[test], len(others)) for test, pairs in slices.items()
    ]
    return differences, checks


def rates_of(pairing: Pairing) -> Iterator[tuple[_Test, Pairs]]:
    old, new = pairing.before.failures, pairing.after.failures
    if new is not None:
        reached = pairing.before.reached, pairing.after.reached
        # Recorded outputs never failed.
        none = np.zeros(len(pairing.before.ids))
        for_good = pairing.where(old.for_good if old else none, new.for_good, *reached)
        at_first = pairing.where(old.at_first if old else none, new.at_first, *reached)
        yield _Test("target_failures"), for_good
        if not np.array_equal(at_first.change, for_good.change):
            yield _Test("first_attempt_failures"), at_first
    for name in pairing.metrics:
        before, after = pairing.before.metrics[name], pairing.after.metrics[name]
        ended_before, ended_after = before.scores + before.skips, after.scores + after.skips
        shares = (
            before.skips / np.maximum(ended_before, 1),
            after.skips / np.maximum(ended_after, 1),
        )
        yield _Test("skipped", name), pairing.where(*shares, ended_before > 0, ended_after > 0)


def _slices(pairing: Pairing, rules: GateSpec) -> Iterator[tuple[_Test, Pairs, int]]:
    """Each slice's test, its pairs, and the number of cases that it should have paired."""
    for name in pairing.metrics:
        scores = pairing.after.metrics[name]
        for rule in rules.metrics.get(name, MetricRule()).slices:
            if rule.min is not None and rule.max_drop is None:
                continue
            for where, members in slices_of(pairing.after, rule).items():
                if covers(scores, rule, members):
                    test = _drop_test(name, where, rule.max_drop)
                    pairs = pairing.slice_scores(name, rule.by, where.removeprefix(f"{rule.by}="))
                    yield test, pairs, int(scores.applies[members].sum())


def _drop_test(metric: str, where: str | None, max_drop: float | None) -> _Test:
    return _Test("drop" if max_drop is None else "max_drop", metric, where, max_drop)


def _drop(
    pairing: Pairing, test: _Test, pairs: Pairs, difference: Difference, family: int
) -> Check:
    if difference.delta is None or difference.ci95 is None:
        return _unpaired(test, "no case pairs")
    delta, (low, high) = difference.delta, difference.ci95
    name = test.subject
    counted = cases(difference.pairs) if pairing.is_paired else f"{difference.counted} cases"
    figures = f"95% interval {low:+.3f} to {high:+.3f}, {_p(difference)}, {counted}"
    if test.max_drop is None:
        failed = difference.significant and delta < 0
        if failed:
            reason = f"{name} fell by {-delta:.3g} ({figures})."
        elif delta < 0 and difference.size < fewest_pairs(family):
            return _too_few(test, difference)
        elif difference.significant:
            ruling = ", which rules out a drop" if low > 0 else ""
            reason = f"{name} rose by {delta:.3g} ({figures}){ruling}."
        else:
            reason = (
                f"{name} shows no significant drop ({delta:+.3f}; {figures}). "
                f"A drop smaller than {difference.detectable_drop:.2g} could have been missed."
            )
        if difference.remark:
            reason += f" {difference.remark}"
    else:
        failed = low < -test.max_drop
        if not failed:
            finding = f"a drop of more than {-low:.2g} is ruled out" if low < 0 else "it rose"
        elif delta < -test.max_drop:
            finding = f"it fell by {-delta:.3g}"
        else:
            finding = f"a drop of {-low:.3g} cannot be ruled out without more cases"
        reason = f"{name} may drop by {test.max_drop:g}, and {finding} ({delta:+.3f}; {figures})."
    fell = pairs.change < 0
    worst = lowest_first(pairs.positions[fell], pairs.change[fell], CASES_NAMED)
    return _check(pairing, test, failed, reason, delta, worst)


def _rise(pairing: Pairing, test: _Test, pairs: Pairs, difference: Difference) -> Check:
    delta = difference.delta or 0.0
    failed = difference.significant and delta > 0
    name = _RATES[test.rule] + (f" of {test.metric}" if test.metric else "")
    reason = (
        f"{name} {'rose' if failed else 'show no significant rise,'} "
        f"from {difference.before:.1%} to {difference.after:.1%} ({_p(difference)})."
    )
    rose = pairs.change > 0
    worst = lowest_first(pairs.positions[rose], -pairs.change[rose], CASES_NAMED)
    return _check(pairing, test, failed, reason, delta, worst)


def _check(
    pairing: Pairing, test: _Test, failed: bool, reason: str, delta: float, worst: list[int]
) -> Check:
    ids = [pairing.after.ids[position] for position in worst] if failed else []
    return test.check(
        "fail" if failed else "pass", reason, value=delta, limit=test.max_drop, cases=ids
    )


def _unpaired(test: _Test, how_few: str) -> Check:
    return test.check("incomplete", f"{test.subject}: {how_few} with the baseline.")


def _too_few(test: _Test, difference: Difference) -> Check:
    fix = "Add cases, or give the slice a `min`." if test.slice else "Add cases."
    reason = (
        f"{test.subject} went from {difference.before:.3f} to {difference.after:.3f}, "
        f"but with {cases(difference.size)} no drop can be significant. {fix}"
    )
    return test.check("incomplete", reason, value=difference.delta)


def _p(difference: Difference) -> str:
    return "p < 0.001" if (difference.p or 0) < 0.001 else f"p = {difference.p:.2g}"
