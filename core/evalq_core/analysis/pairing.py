"""Two runs, lined up case by case."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from evalq_core.analysis.case_scores import RunScores
from evalq_core.analysis.comparison_result import CaseCounts
from evalq_core.analysis.first_release import misread_passages, scored_with_reasoning, upgrade_notes
from evalq_core.analysis.rescoring_advice import rescoring_advice
from evalq_core.analysis.significance import Pairs
from evalq_core.cases.source import quoted
from evalq_core.record import RunRecord
from evalq_core.statistics.arrays import Flags, Floats, Indices
from evalq_core.wording import cases

UNPAIRED_ADVICE = (
    "For samples of different cases, as from traffic, use --unpaired (`paired: false`)."
)


@dataclass(frozen=True)
class Pairing:
    """Two runs' cases, matched.

    By position in `after`: `shared` ones are at `partner` in `before`. `rescored` names the free
    metrics whose versions differed, and which are here at today's in both runs.
    """

    before: RunScores
    after: RunScores
    shared: Flags
    partner: Indices
    counts: CaseCounts
    rescored: tuple[str, ...] = ()
    is_paired: ClassVar[bool] = True

    @classmethod
    def of(cls, before: RunScores, after: RunScores) -> Self:
        positions = before.positions()
        partner = np.array([positions.get(case_id, -1) for case_id in after.ids], dtype=np.intp)
        same_question = [
            before.questions[other] == question
            for other, question in zip(partner.tolist(), after.questions, strict=True)
        ]
        shared = (partner >= 0) & np.array(same_question)
        known = int((partner >= 0).sum())
        counts = CaseCounts(
            shared=int(shared.sum()),
            changed=known - int(shared.sum()),
            added=len(after.ids) - known,
            removed=len(before.ids) - known,
        )
        shared &= after.reached & before.reached[partner] & cls.is_paired
        before, after, rescored = _at_one_version(before, after)
        return cls(before, after, shared, partner, counts, rescored)

    @property
    def metrics(self) -> list[str]:
        """The metrics that both runs scored in the same way."""
        return [name for name in self.after.metrics if not self.mismatch(name)]

    @property
    def shares_too_few(self) -> bool:
        """Whether under half of the smaller run's cases are shared, which no rescoring can mend."""
        return 2 * self.counts.shared < min(len(self.before.ids), len(self.after.ids))

    @cached_property
    def _checks_edited(self) -> Flags:
        """The shared cases whose own checks differ, so that their scores measure other things."""
        old, new = self.before.checks, self.after.checks
        if not (old and new):
            return np.zeros_like(self.shared)
        edited: Flags = np.array(old)[self.partner] != np.array(new)
        return self.shared & edited

    def mismatch(self, metric: str) -> str | None:
        """Why the metric cannot be compared, with the fix if rescoring is one."""
        if misread := misread_passages(self.before, self.after, metric):
            return misread
        if metric in self.rescored:
            return None
        before, after = self.before, self.after
        fault = scoring_mismatch(before.record, after.record, metric)
        if fault is None and (older := scored_with_reasoning(before, after)):
            run = older.record.id
            return (
                f"Run {run} was scored for {metric} with its answers' reasoning left in. Use the "
                f"run that `evalq rescore {run}` makes in its place."
            )
        if fault is None or self.shares_too_few:
            return fault
        return f"{fault} {rescoring_advice(before.record.id, before.config, after.config)}"

    def scores(self, metric: str, within: Indices | None = None) -> Pairs:
        before, after = self.before.metrics[metric], self.after.metrics[metric]
        positions = np.flatnonzero(self.shared) if within is None else within[self.shared[within]]
        both = (before.scores[self.partner[positions]] > 0) & (after.scores[positions] > 0)
        if metric in self.after.checks_metrics:
            both &= ~self._checks_edited[positions]
        pairs = self.pairs(before.value, after.value, positions[both])
        old, new = before.noise(self.partner[pairs.positions]), after.noise(pairs.positions)
        if old is None or new is None or self.before.config.repeats != self.after.config.repeats:
            return pairs
        return replace(pairs, noise=old + new, repeats=self.after.config.repeats)

    def slice_scores(self, metric: str, column: str, label: str) -> Pairs:
        return self.scores(metric, self.after.slices[column][label])

    def where(self, before: Floats, after: Floats, in_before: Flags, in_after: Flags) -> Pairs:
        """A figure for the cases that have one in both runs."""
        both = self.shared & in_before[self.partner] & in_after
        return self.pairs(before, after, np.flatnonzero(both))

    def pairs(self, before: Floats, after: Floats, positions: Indices) -> Pairs:
        partners, drawn = self.partner[positions], None
        if self.after.draw:
            drawn = self.after.draw.at_random(positions)
        elif self.before.draw:
            drawn = self.before.draw.at_random(partners)
        return Pairs(positions, before[partners], after[positions], drawn=drawn)

    def notes(self) -> list[str]:
        upgraded = upgrade_notes(self.before, self.after, self.metrics)
        of_scoring = *self._served_elsewhere(), *self._corrected(), *upgraded
        return [*self._left_out(), *self._edited(), *self._other_data(), *of_scoring]

    def _corrected(self) -> Iterator[str]:
        if self.rescored:
            yield (
                f"The runs were scored by different versions of {', '.join(self.rescored)}. For "
                "this comparison the older answers were scored again, at no cost. The stored "
                "scores are as they were."
            )

    def _served_elsewhere(self) -> Iterator[str]:
        before, after = self.before.record, self.after.record
        for name in self.metrics:
            old, new = (
                " + ".join(record.scorers[name].get("base_urls", ())) or "the default address"
                for record in (before, after)
            )
            if old != new:
                yield (
                    f"{name} was scored by {' + '.join(after.scorers[name]['models'])} at {old} in "
                    f"run {before.id}, and at {new} in run {after.id}. The scores compare only "
                    "if both serve the same model."
                )

    def _left_out(self) -> Iterator[str]:
        counts, first, second = self.counts, self.before.record.id, self.after.record.id
        left_out = {
            "whose input or expected answer changed": counts.changed,
            f"only in run {second}": counts.added,
            f"only in run {first}": counts.removed,
        }
        found = [f"{cases(count)} {why}" for why, count in left_out.items() if count]
        if found:
            yield f"Left out of the pairs: {'; '.join(found)}."
        if edited := int(self._checks_edited.sum()):
            names = ", ".join(self.after.checks_metrics)
            yield f"Left out of the pairs for {names}: {cases(edited)} whose checks changed."

    def _edited(self) -> Iterator[str]:
        if self.before.dataset_id == self.after.dataset_id or not self.shared.any():
            return
        old, new = self.before.details(), self.after.details()
        shared = np.flatnonzero(self.shared).tolist()
        if edited := [at for at in shared if old.get(int(self.partner[at])) != new.get(at)]:
            yield (
                f"The options, turns or expected tool calls changed in {cases(len(edited))}, "
                f"such as {self.after.ids[edited[0]]!r}. Such cases are still paired, so a "
                "difference may come from the edit."
            )

    def _other_data(self) -> Iterator[str]:
        old, new = self.before.data, self.after.data
        if not (old and new and self.shared.any()):
            return
        if self.before.dataset_id == self.after.dataset_id:
            return
        read = {name: old.columns[name] | new.columns[name] for name in self.metrics}
        differs = {
            column: self.shared & (old.cell_hashes(column)[self.partner] != new.cell_hashes(column))
            for column in set().union(*read.values())
        }
        if columns := sorted(column for column, flags in differs.items() if flags.any()):
            edited = np.flatnonzero(np.any(list(differs.values()), axis=0))
            names = ", ".join(name for name in read if read[name].intersection(columns))
            yield (
                f"The datasets differ in {', '.join(map(quoted, columns))} for "
                f"{cases(edited.size)}, such as {self.after.ids[edited[0]]!r}. Such cases are "
                f"still paired, so a difference in {names} may come from that."
            )


def _at_one_version(
    before: RunScores, after: RunScores
) -> tuple[RunScores, RunScores, tuple[str, ...]]:
    """Scores again the free metrics that differ only in their version, and names them."""
    earlier = {metric.name: metric for metric in before.config.metrics}
    runs, names = [before, after], []
    with_reasoning = scored_with_reasoning(before, after)
    for new in after.config.metrics:
        old = earlier.get(new.name)
        if old is None or (old.version == new.version and not with_reasoning):
            continue
        from evalq_core.metrics.upgrades import current_form, is_free

        today = current_form(old, before.config), current_form(new, after.config)
        if not is_free(new) or today[0].fingerprint != today[1].fingerprint:
            continue
        names.append(new.name)
        for at, (run, stored) in enumerate(zip(runs, (old, new), strict=True)):
            if stored != today[at] or run is with_reasoning:
                assert run.score_again is not None
                runs[at] = replace(run, metrics=run.metrics | {new.name: run.score_again(new.name)})
    return runs[0], runs[1], tuple(names)


def scoring_mismatch(before: RunRecord, after: RunRecord, metric: str) -> str | None:
    """Why one of `after`'s metrics cannot be compared with `before`'s."""
    old, new = before.scorers.get(metric), after.scorers[metric]
    if old is not None and old["fingerprint"] == new["fingerprint"]:
        return None
    if old is None:
        return f"Run {before.id} was not scored for {metric}."
    if any(a["fingerprint"] == b.get("earlier_fingerprint") for a, b in ((old, new), (new, old))):
        return None
    if old["models"] != new["models"]:
        how = " against ".join(" + ".join(s["models"]) or "no model" for s in (old, new))
    elif old["version"] != new["version"]:
        how = f"version {old['version']} against {new['version']}"
    else:
        how = "other options"
    return f"Runs {before.id} and {after.id} scored {metric} differently ({how})."


def lowest_first(positions: Indices, values: Floats, most: int) -> list[int]:
    return [int(position) for position in positions[np.argsort(values, kind="stable")[:most]]]
