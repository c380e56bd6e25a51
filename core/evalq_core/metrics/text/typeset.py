"""Numbers as LaTeX and typesetters write them, turned into plain ones."""

import re
import unicodedata
from decimal import Context, Decimal

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_POWER = r"\^(?:\{ ?([-+]?\d{1,3}) ?\}|([-+]?\d{1,3})(?!\d))"
_REWRITES = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"\{([.,])\}", r"\1"),
        (r"\\!\s?", ""),
        (r"\\[,;: ]|\\thinspace ?|(?<=\d)~(?=\d{3}(?!\d))", " "),
        (r"\\([$%])", r"\1"),
        (r"\\(?:text|math)[a-z]{0,4}\{([^{}]*)\}", r"\1"),
        (r"(?<=\d)，(?=\d{3}(?!\d))", ","),
        (rf"(?<=\d) ?(?:\\times|\\cdot|[×·x*]) ?10{_POWER}", r"e\1\2"),
        (rf"(?<![\d.,])10{_POWER}", r"1e\1\2"),
        (rf"(?<=[A-Za-z]){_POWER}", ""),  # A unit's, as in cm^2.
    )
]
_RAISED = re.compile("[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_PART = r"(?:\{(-?\d{1,30}(?:\.\d{1,30})?)\}|(\d))"
_FRACTION = re.compile(rf"(?:(?<![\d.,])(\d{{1,30}}) ?)?\\[dt]?frac ?{_PART}{_PART}")
_RAISED_NUMBER = re.compile(rf"(?<![\w.,])(\d{{1,30}}(?:\.\d{{1,30}})?){_POWER}")
_ROOT = re.compile(
    r"(?:(?<![\w.,])(\d{1,30}) ?)?(?:\\sqrt|√) ?(?:[{(](?=[\d.]{1,61}[})]))?"
    r"(\d{1,30}(?:\.\d{1,30})?)"
)
_DIVISION = Context(prec=28, traps=[])


def plain_numbers(text: str) -> str:
    text = _RAISED.sub(lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = _VULGAR.sub(_as_latex, text)
    for pattern, plain in _REWRITES:
        text = pattern.sub(plain, text)
    text = _ROOT.sub(_root, _RAISED_NUMBER.sub(_power, text))
    return _FRACTION.sub(_quotient, text)


def _power(found: re.Match[str]) -> str:
    return _written(_DIVISION.power(Decimal(found[1]), Decimal(found[2] or found[3])))


def _root(found: re.Match[str]) -> str:
    return _written(_DIVISION.multiply(Decimal(found[1] or 1), _DIVISION.sqrt(Decimal(found[2]))))


def _as_latex(fraction: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKC", fraction[0]).split("⁄")
    return rf"\frac{{{above}}}{{{below}}}"


def _quotient(fraction: re.Match[str]) -> str:
    above, below = Decimal(fraction[2] or fraction[3]), Decimal(fraction[4] or fraction[5])
    if not below:
        return fraction[0]
    return _written(_DIVISION.add(Decimal(fraction[1] or 0), _DIVISION.divide(above, below)))


def _written(value: Decimal) -> str:
    """With an exponent, since a decimal point is read by the language's rule."""
    negative, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int) or abs(exponent) > 999:
        return ""
    return f"{'-' * negative}{''.join(map(str, digits))}e{exponent}"
