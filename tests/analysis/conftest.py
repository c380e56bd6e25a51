import pytest

from evalq_core.store.database import Database


@pytest.fixture
def database(tmp_path):
    with Database(f"sqlite:///{tmp_path}/evalq.db") as opened:
        yield opened
