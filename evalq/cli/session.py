"""What a command works with. Each part is opened when it is first asked for."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from typer import Context

from evalq.cli.console import Console
from evalq.views.page import Page
from evalq_core.errors import NotFound

if TYPE_CHECKING:
    from evalq.engine import Engine
    from evalq_core.record import Figures
    from evalq_core.settings import Settings
    from evalq_core.store.database import Database
    from evalq_core.store.runs import Run

Result = TypeVar("Result")
Item = TypeVar("Item", bound="Figures")


class Session(ExitStack):
    settings: "Settings"

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console
        self.as_json = False
        self.may_have_spent = False

    @staticmethod
    def of(context: Context, as_json: bool = False) -> "Session":
        """Begins a command. It reads `.env`, which users' code may need as it is imported."""
        from evalq_core.settings import load_settings

        session: Session = context.obj
        session.as_json = as_json
        session.console.reserve_stdout()
        session.settings = load_settings()
        return session

    @cached_property
    def database(self) -> "Database":
        from evalq.workspace import keep_out_of_git
        from evalq_core.store.database import Database

        database = self.enter_context(Database(self.settings.database_url))
        keep_out_of_git(self.settings)
        return database

    @cached_property
    def engine(self) -> "Engine":
        from evalq.engine import Engine

        return self.enter_context(Engine(self.settings))

    @property
    def has_database(self) -> bool:
        from evalq.workspace import has_database

        return has_database(self.settings)

    def find(self, name: str, *, unfinished: bool = False) -> "Run":
        from evalq_core.store.runs import find_run

        if not self.has_database:
            raise NotFound(
                f"There is no run {name!r}: this folder has no runs yet. Start one with "
                "`evalq run`, or set EVALQ_DATABASE_URL to the database that holds it."
            )
        return find_run(self.database, name, unfinished=unfinished)

    def report(self, result: Result, view: Callable[[Result], Page]) -> None:
        if self.as_json:
            self.console.show_json(result)
        else:
            self.console.show(view(result))

    def report_each(self, items: Sequence[Item], view: Callable[[Sequence[Item]], Page]) -> None:
        """Reports several results. The JSON is an array only when there is more than one."""
        self.report(items if len(items) > 1 else items[0], lambda _: view(items))
