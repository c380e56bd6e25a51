"""The address of every view.

Names and ids travel in the query string. In a path, a browser would resolve `..`, and a proxy
might decode a slash.
"""

from urllib.parse import urlencode

from evalq_core.jsontext import well_formed


def to(path: str, **query: str | int | list[str] | None) -> str:
    given = [
        (name, well_formed(str(each)))
        for name, value in query.items()
        for each in (value if isinstance(value, list) else [value])
        if each
    ]
    return f"{path}?{urlencode(given)}" if given else path


def benchmark(name: str, action: str = "", **query: str | int | None) -> str:
    return to(f"/benchmark{action}", name=name, **query)


def run(run_id: str, action: str = "", **query: str | int | None) -> str:
    return to(f"/runs/{run_id}{action}", **query)


def group(run_id: str, action: str = "") -> str:
    return run(run_id, f"/group{action}")


def cases(run_id: str, **query: str | int | None) -> str:
    return run(run_id, "/cases", **query)


def case(run_id: str, case_id: str, **query: str | int | None) -> str:
    return run(run_id, "/case", id=case_id, **query)


def comparison(before: str, after: str, **query: str | int | None) -> str:
    return to("/compare", before=before, after=after, **query)


def ranking(**query: str | int | list[str] | None) -> str:
    return to("/rank", **query)
