import pytest

from evalq.cli.app import execute
from evalq.cli.console import Console
from evalq_core.store.database import Database
from tests.support.site import Outcome


@pytest.fixture
def evalq(capsys, monkeypatch, provider):
    """The command, in this process."""
    for name, value in (provider.env | {"COLUMNS": "80"}).items():
        monkeypatch.setenv(name, value)

    def command(*arguments, expect=0):
        code = execute([str(argument) for argument in arguments], Console())
        outcome = Outcome(code, *capsys.readouterr())
        assert code == expect, outcome
        return outcome

    return command


@pytest.fixture
def database(laptop):
    with Database(laptop.database_url) as opened:
        yield opened
