"""A linear axis with round ticks.

Charts place their marks by percentages, so they fill any width while their text keeps its size.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_STEPS = 4
_NARROWEST_SCORES = 0.1


@dataclass(frozen=True, slots=True)
class Axis:
    low: float
    high: float
    step: float

    @classmethod
    def covering(cls, low: float, high: float) -> Self:
        rough = ((high - low) or 1) / _STEPS
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * times for times in (1, 2, 5, 10) if power * times >= rough * 0.999)
        first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
        return cls(round(first * step, 12), round(max(last, first + 1) * step, 12), step)

    @classmethod
    def of_scores(cls, scores: Iterable[float]) -> Self:
        """An axis for scores, never so narrow that noise looks like a cliff."""
        given = list(scores) or [0.0, 1.0]
        high = min(1.0, max(max(given), min(given) + _NARROWEST_SCORES))
        return cls.covering(max(0.0, min(min(given), high - _NARROWEST_SCORES)), high)

    @classmethod
    def around_zero(cls, changes: Iterable[float]) -> Self:
        reach = max([_NARROWEST_SCORES / 2, *map(abs, changes)])
        half = cls.covering(0, reach)
        return cls(-half.high, half.high, half.step)

    @property
    def ticks(self) -> list[float]:
        steps = round((self.high - self.low) / self.step)
        return [round(self.low + index * self.step, 12) + 0.0 for index in range(steps + 1)]

    def x(self, value: float) -> str:
        return percent(self.share(value))

    def y(self, value: float) -> str:
        return percent(1 - self.share(value))

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def percent(share: float) -> str:
    return f"{share * 100:.2f}%"
