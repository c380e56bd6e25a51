"""The case list's choices, as they stand in its address."""

from typing import Literal
from urllib.parse import quote, unquote

from pydantic import BaseModel, Field

from evalq_core.errors import InputError
from evalq_core.jsontext import well_formed
from evalq_core.store.queries.browsing import CaseQuery, Order, Slice, Status
from evalq_core.store.schema.tables import Run

LONGEST_SEARCH = 200
_LONGEST_SLICE = 2000


class CaseFilters(BaseModel):
    """The case list's filters. An empty choice, as a form sends it, is no filter."""

    q: str = Field(default="", max_length=LONGEST_SEARCH)
    metric: str = ""
    status: Status | Literal[""] = ""
    slice: str = Field(default="", max_length=_LONGEST_SLICE)
    sort: Order = "worst"

    @property
    def chosen(self) -> dict[str, str]:
        return self.model_dump(include=set(CaseFilters.model_fields), exclude_defaults=True)

    def query(self, run: Run) -> CaseQuery:
        metrics = run.config.metric_names
        if self.metric and self.metric not in metrics:
            raise InputError(
                f"Run {run.id} was not scored for {self.metric!r}. It has {', '.join(metrics)}."
            )
        column, _, label = map(unquote, self.slice.partition("="))
        return CaseQuery(
            metric=self.metric or None,
            status=self.status or None,
            slice=Slice(column, label) if self.slice else None,
            search=self.q.strip(),
            order=self.sort,
        )


def slice_key(column: str, label: str) -> str | None:
    """A slice as a query value, `language=fr`, or None if it is too long for an address.

    What a form would alter, such as a newline, is percent-encoded.
    """
    key = f"{_encoded(column)}={_encoded(label)}"
    return key if len(key) <= _LONGEST_SLICE else None


def _encoded(text: str) -> str:
    return "".join(
        each if each.isprintable() and each not in "%=" else quote(each)
        for each in well_formed(text)
    )
