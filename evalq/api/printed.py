"""Results that print, and show in a notebook, as the command shows them."""

from abc import ABC, abstractmethod
from html import escape

from evalq.views.calibration import calibrations_page
from evalq.views.comparison import comparison_page
from evalq.views.gate import gate_page
from evalq.views.page import Page
from evalq.views.ranking import ranking_page
from evalq.views.summary import summary_page
from evalq_core.analysis.calibration.result import Calibration
from evalq_core.analysis.comparison_result import Comparison
from evalq_core.analysis.gate.group import GroupGate
from evalq_core.analysis.gate.result import GateResult
from evalq_core.analysis.preference import Preference
from evalq_core.analysis.ranking import Ranking
from evalq_core.record import RunRecord

_WIDTH = 100


class _Printed(ABC):
    @abstractmethod
    def _page(self) -> Page: ...

    def __str__(self) -> str:
        return self._page().render(_WIDTH)

    def _repr_html_(self) -> str:
        # Notebooks would read what lies between two dollar signs as a formula.
        return f'<pre class="tex2jax_ignore mathjax_ignore">{escape(str(self))}</pre>'


class PrintedRecord(_Printed, RunRecord):
    _page = summary_page

    def __repr__(self) -> str:
        means = {name: summary.mean for name, summary in self.scores.items()}
        return f"<RunRecord {self.id} {self.status} {means}>"


class PrintedPreference(_Printed, Preference):
    __repr__ = _Printed.__str__
    _page = summary_page


class PrintedComparison(_Printed, Comparison):
    __repr__ = _Printed.__str__
    _page = comparison_page


class PrintedRanking(_Printed, Ranking):
    __repr__ = _Printed.__str__
    _page = ranking_page


class PrintedCalibration(_Printed, Calibration):
    __repr__ = _Printed.__str__

    def _page(self) -> Page:
        return calibrations_page([self])


class PrintedGate(_Printed, GateResult):
    __repr__ = _Printed.__str__
    _page = gate_page

    def __bool__(self) -> bool:
        """So that `assert benchmark.gate()` is a check that can fail."""
        return self.verdict == "pass"


class PrintedGroupGate(PrintedGate, GroupGate):
    pass
