"""The database as the command line and the Python API meet it: a file that may not be there."""

from contextlib import suppress
from pathlib import Path

from evalq_core.settings import Settings

_SQLITE = "sqlite:///"
_OWN_FOLDER = ".evalq"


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


def _sqlite_file(settings: Settings) -> Path | None:
    url = settings.database_url
    name = url.removeprefix(_SQLITE).partition("?")[0]
    return Path(name) if url.startswith(_SQLITE) and name != ":memory:" else None
