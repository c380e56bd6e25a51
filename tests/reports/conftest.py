import io

import pytest

from evalq.export import write_export
from evalq_core.store.database import Database


@pytest.fixture
def database(tmp_path):
    with Database(f"sqlite:///{tmp_path}/reports.db") as opened:
        yield opened


@pytest.fixture
def export(database):
    def write(run, format, baseline=None, database=database):
        out = io.BytesIO()
        write_export(database, run, format, out, baseline)
        return out.getvalue()

    return write


@pytest.fixture
def awkward():
    """Texts that have broken other tools' reports."""
    return [
        "Explain {# x, {{ user }} and {context}",
        "ab\0cd \x1b[31mred\x1b[0m \ud83d \ufffe",
        "<script>alert(1)</script> [bold]x[/red] | <b>y</b> ]]> &amp;",
        "@everyone see #12, www.example.com and [this](https://example.com) ![i](x.png)",
        "``` \n# Heading\n\n</details><!-- `code` \\",
        " \n",
        "图书馆九点开门。 3,50 € 😀 \u2028 \x85",
        'C:\\xé\\Users\\U0001f600 \\\\x41 \\é \\😀 "\\u00e9"',
    ]
