"""Regular expressions that search stored text, and that Python and PostgreSQL read alike.

The databases' JSON functions refuse NUL and lone surrogates, and their LIKE and lower() may know
only ASCII. So these match the compact JSON that `to_json` writes, escapes and all.
"""

import json
from collections.abc import Callable, Iterable
from itertools import groupby

from evalq_core.cases.limits import MAX_NESTING
from evalq_core.jsontext import to_json, well_formed

# Stops only between whole characters, so that a search for "n" does not find an escaped newline.
_INSIDE_STRING = r'[^"\\]*(?:\\(?:u....|[^u])[^"\\]*)*'
_SURROGATE = r"(?:\ufffd|\\ud[89a-f]..)"


def in_label(wanted: str) -> str:
    """Finds the text, in any letter case, in a plain column."""
    return _any_case(well_formed(wanted).replace("\0", "\ufffd"), _literal)


def in_string(wanted: str) -> str:
    """Finds the text, in any letter case, in a column that holds one JSON string."""
    return f'^"{_INSIDE_STRING}{_any_case(wanted, _encoded)}'


def in_fields(wanted: str, keys: Iterable[str]) -> str:
    """Finds the text, in any letter case, in the strings that a JSON value has under these keys."""
    return f'"(?:{"|".join(keys)})":"{_INSIDE_STRING}{_any_case(wanted, _encoded)}'


def plain_stretch(wanted: str) -> str:
    """The longest part that is stored as it is, and that LIKE can find in any letter case."""

    def is_plain(character: str) -> bool:
        if character.isascii():
            return character.isalnum() or character == " "
        is_caseless = character.lower() == character == character.upper()
        return is_caseless and character.isalpha() and character in to_json(character)

    return max(
        ("".join(run) for plain, run in groupby(wanted, is_plain) if plain), key=len, default=""
    )


def field_reads(key: str, label: str) -> tuple[str, str]:
    """Both match an object whose own `key` is that string, or another value with that JSON.

    The first is several times quicker, but also matches a nested object's key.
    """
    values = [f'"{_exactly(label)}"']
    if _is_json_other_than_text(label):
        values.append(_literal(label))
    value = f"(?:{'|'.join(values)})[,}}]"
    return f'"{_exactly(key)}":{value}', f"{_own_field(key)}{value}"


def field_is_set(key: str, blank: str) -> str:
    """Matches an object whose own `key` is neither null, nor empty, nor the string `blank`."""
    return f'{_own_field(key)}(?!null|""|"{_exactly(blank)}")'


def _own_field(key: str) -> str:
    """Steps over whole nested objects, which may have a key of the same name."""
    flat = f'"{_INSIDE_STRING}"|[^"{{}}]'
    piece = flat
    for _ in range(MAX_NESTING):
        piece = rf"{flat}|\{{(?:{piece})*\}}"
    return rf'^\{{(?:(?:{piece})*?,)??"{_exactly(key)}":'


def _is_json_other_than_text(label: str) -> bool:
    try:
        value = json.loads(label)
        return value is not None and not isinstance(value, str) and to_json(value) == label
    except (ValueError, RecursionError):
        return False


def _exactly(text: str) -> str:
    """A slice's name has U+FFFD where its value had a lone surrogate."""
    return "".join(_SURROGATE if each == "\ufffd" else _encoded(each) for each in text)


def _any_case(text: str, spell: Callable[[str], str]) -> str:
    def either(character: str) -> str:
        upper = character.upper()
        # The last is the form that a letter takes at the end of a word, as sigma does.
        forms = {character, character.lower(), upper, upper.lower(), f"a{upper}".lower()[1:]}
        letters = sorted(form for form in forms if len(form) == 1)
        return f"[{''.join(letters)}]" if len(letters) > 1 else spell(character)

    return "".join(map(either, text))


def _encoded(character: str) -> str:
    return _literal(to_json(character)[1:-1])


def _literal(text: str) -> str:
    return "".join(f"\\{each}" if each.isascii() and not each.isalnum() else each for each in text)
