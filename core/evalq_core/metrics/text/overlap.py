"""Free metrics of how much wording the answer shares with the expected one."""

from collections import Counter

from pydantic import Field

from evalq_core.metrics.base import Score
from evalq_core.metrics.expected import ReferenceMetric
from evalq_core.metrics.options import Options
from evalq_core.metrics.text.words import essence, tokens


class TokenF1(ReferenceMetric[Options]):
    version = "2"

    def compare(self, output: str, expected: str) -> Score:
        given, wanted = tokens(output), tokens(expected)
        if not given or not wanted:
            same = float(essence(output) == essence(expected))
            return Score(same, parts={"precision": same, "recall": same})
        shared = (Counter(given) & Counter(wanted)).total()
        parts = {"precision": shared / len(given), "recall": shared / len(wanted)}
        return Score(2 * shared / (len(given) + len(wanted)), parts=parts)


class ChrfOptions(Options):
    word_order: int = Field(default=0, ge=0, le=4)
    case_sensitive: bool = True


class Chrf(ReferenceMetric[ChrfOptions]):
    def compare(self, output: str, expected: str) -> Score:
        from sacrebleu.metrics.chrf import CHRF

        chrf = CHRF(word_order=self.options.word_order, lowercase=not self.options.case_sensitive)
        return Score(min(1.0, chrf.sentence_score(output, [expected]).score / 100))
