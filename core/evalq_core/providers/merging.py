"""Lays a model's `request` fields over the body that an adapter built."""

from evalq_core.providers.api import Body


def merged(ours: Body, theirs: Body) -> Body:
    """Objects are merged, any other value is replaced, and a field that is None is left out."""
    body = ours | theirs
    for name, value in theirs.items():
        if isinstance(value, dict) and isinstance(ours.get(name), dict):
            body[name] = merged(ours[name], value)
    return {name: value for name, value in body.items() if value is not None}
