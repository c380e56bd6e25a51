import pytest

from evalq_core.store.database import Database


@pytest.fixture
def database(laptop):
    with Database(laptop.database_url) as opened:
        yield opened
