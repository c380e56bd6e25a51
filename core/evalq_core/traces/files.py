"""OTLP's JSON files, in which a trace's spans may lie far apart."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby

from evalq_core.cases.source import BadValue, Row, Source
from evalq_core.jsontext import from_json, to_json
from evalq_core.traces import otlp
from evalq_core.traces.rows import trace_rows
from evalq_core.traces.span import Span


def rows_of_exports(source: Source, exports: Iterable[Row]) -> Iterator[Row]:
    """A row for each trace in a file's export requests. A temporary file brings spans together."""
    source.holds_traces = True
    with closing(sqlite3.connect("")) as spool:
        spool.execute("CREATE TABLE span (trace, span, body, PRIMARY KEY (trace, span))")
        for export in exports:
            try:
                spans, rejected = otlp.spans_of(otlp.from_json(export.cells))
            except BadValue as problem:
                raise source.error(str(problem), export.place) from None
            if rejected:
                raise source.error(otlp.BAD_IDS, export.place)
            spool.executemany(
                "INSERT OR IGNORE INTO span VALUES (?, ?, ?)",
                ((span.trace_id, span.span_id, to_json(vars(span))) for span in spans),
            )
        stored = spool.execute(
            "SELECT trace, body FROM span JOIN"
            " (SELECT trace, min(rowid) AS first FROM span GROUP BY trace) USING (trace)"
            " ORDER BY first"
        )
        traces = (
            [Span(**from_json(body)) for _, body in same]
            for _, same in groupby(stored, key=lambda row: row[0])
        )
        yield from trace_rows(traces, source)
