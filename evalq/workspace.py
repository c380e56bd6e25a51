"""The database as the command line and the Python API meet it: opening it, and naming its runs."""

import re
from contextlib import suppress
from pathlib import Path

from evalq_core.errors import NotFound
from evalq_core.settings import Settings
from evalq_core.store.database import Database
from evalq_core.store.runs import Run, find_run, list_runs

_SQLITE = "sqlite:///"
_OWN_FOLDER = ".evalq"
_BEFORE_LATEST = re.compile(r"latest(?:~(\d{1,9}))?")


def has_database(settings: Settings) -> bool:
    """False for a SQLite file that is not there, which only looking must not create."""
    file = _sqlite_file(settings)
    with suppress(OSError):
        return file is None or file.exists()
    return True


def keep_out_of_git(settings: Settings) -> None:
    file = _sqlite_file(settings)
    if file is not None and file.parent.name == _OWN_FOLDER:
        with suppress(OSError):
            file.parent.mkdir(exist_ok=True)
            with (file.parent / ".gitignore").open("x") as ignored:
                ignored.write("*\n")


def run_named(database: Database, name: str, benchmark: str | None = None) -> Run:
    """`latest` and `latest~N` count back among one benchmark's runs, if one is given."""
    counted = _BEFORE_LATEST.fullmatch(name)
    if counted is None:
        return find_run(database, name)
    back = int(counted[1] or 0)
    if runs := list_runs(database, benchmark=benchmark, limit=1, offset=back):
        return runs[0]
    if back:
        raise NotFound(f"There is no {name}: it takes {back + 1} runs. `evalq list` shows them.")
    of = f" of {benchmark}" if benchmark else ""
    raise NotFound(f"There are no runs{of} yet in {database.address}. Start one with `evalq run`.")


def _sqlite_file(settings: Settings) -> Path | None:
    url = settings.database_url
    name = url.removeprefix(_SQLITE).partition("?")[0]
    return Path(name) if url.startswith(_SQLITE) and name != ":memory:" else None
