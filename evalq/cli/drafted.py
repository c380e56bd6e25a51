"""Ends a run of `draft` by writing its file, whichever command finished it."""

from pathlib import Path

from typer import Exit

from evalq.cli.exits import UNTRUSTWORTHY
from evalq.cli.session import Session
from evalq.views.draft import draft_page
from evalq_core.analysis.drafts import draft_of
from evalq_core.analysis.records import record_of
from evalq_core.errors import InputError
from evalq_core.jsontext import to_json_bytes
from evalq_core.store.runs import Run


def write_draft(session: Session, run: Run) -> None:
    database = session.engine.database
    draft, rows = draft_of(database, run, record_of(database, run))
    path, lines = Path(draft.output), b"".join(to_json_bytes(row) + b"\n" for row in rows)
    try:
        if rows and not (path.is_file() and path.read_bytes() == lines):
            with path.open("xb") as file:
                file.write(lines)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. The cases are stored. Move that file "
            f"or mend its folder, then run `evalq resume {run.id}`."
        ) from None
    session.report(draft, draft_page)
    if not (rows and draft.trustworthy):
        raise Exit(UNTRUSTWORTHY)
