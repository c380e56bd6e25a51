import pytest

from evalq_core.store.database import Database


@pytest.fixture
def database(database_url):
    with Database(database_url) as opened:
        yield opened
