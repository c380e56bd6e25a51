"""Two runs on different cases, compared as independent samples."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evalq_core.analysis.case_scores import RunScores
from evalq_core.analysis.pairing import Pairing
from evalq_core.analysis.significance import Pairs, Samples
from evalq_core.statistics.arrays import Flags, Floats, Indices
from evalq_core.wording import cases

CAVEAT = (
    "The runs are compared unpaired, as samples of different cases. A difference may mean that "
    "the traffic has changed rather than the application."
)


@dataclass(frozen=True)
class Unpaired(Pairing):
    """Sets all of one run's scores against all of the other's. No case has a partner."""

    is_paired = False

    @property
    def shares_too_few(self) -> bool:
        return False

    def scores(self, metric: str, within: Indices | None = None) -> Pairs:
        assert within is None, "A slice has other members in each run."
        before, after = self.before.metrics[metric], self.after.metrics[metric]
        return self.where(before.value, after.value, before.scored, after.scored)

    def slice_scores(self, metric: str, column: str, label: str) -> Pairs:
        before, after = self.before.metrics[metric], self.after.metrics[metric]
        old, new = (_members(run, column, label) for run in (self.before, self.after))
        return self.where(before.value, after.value, before.scored & old, after.scored & new)

    def where(self, before: Floats, after: Floats, in_before: Flags, in_after: Flags) -> Pairs:
        old = before[in_before & self.before.reached]
        positions = np.flatnonzero(in_after & self.after.reached & bool(old.size))
        return Samples(positions, old, after[positions])

    def _left_out(self) -> Iterator[str]:
        yield CAVEAT
        if twice := self._recorded_in_both():
            yield (
                f"Both runs hold the same recorded answers to {cases(twice)}, as when windows of "
                "traces overlap. That makes a difference look smaller, so compare samples that "
                "do not overlap."
            )
        elif 2 * self.counts.shared >= max(len(self.before.ids), len(self.after.ids)):
            yield "They share at least half of their cases, so a paired test would see more."

    def _recorded_in_both(self) -> int:
        """The number of shared cases, if they are all the very same records, and otherwise 0."""
        before, after = self.before, self.after
        if before.config.target or after.config.target or not self.counts.shared:
            return 0
        if not (before.data and after.data):
            return 0
        old, new = before.data.case_hashes, after.data.case_hashes
        same = (self.partner >= 0) & (old[self.partner] == new)
        return self.counts.shared if same.sum() == self.counts.shared else 0


def line_up(before: RunScores, after: RunScores, paired: bool) -> Pairing:
    return (Pairing if paired else Unpaired).of(before, after)


def _members(run: RunScores, column: str, label: str) -> Flags:
    return np.isin(np.arange(len(run.ids)), run.slices[column].get(label, ()))
