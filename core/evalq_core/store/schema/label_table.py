"""The table of people's labels."""

from sqlalchemy import Double

from evalq_core.store.schema.columns import Label
from evalq_core.store.schema.tables import Stored, column, table_of


class StoredLabel(Stored, table=True):
    """A person's label of one answer for one metric: 1 for good, 0 for bad.

    `at_random` says that the labelling page drew the answer. Otherwise the person picked it.
    """

    __tablename__ = "evalq_label"
    benchmark: str = column(Label, primary_key=True)
    answer_hash: str = column(Label, primary_key=True)
    metric: str = column(Label, primary_key=True)
    case_id: str = column(Label)
    value: float = column(Double)
    updated_at: float = column(Double)
    at_random: bool = False


LABELS = table_of(StoredLabel)
