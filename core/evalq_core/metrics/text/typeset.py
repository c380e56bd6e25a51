"""Numbers as LaTeX and typesetters write them, turned into plain ones."""

import re
import unicodedata
from decimal import Context, Decimal

# Stands for an expression whose value cannot be worked out.
UNREAD = "\ue000"

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_POWER = r"\^(?:\{ ?([-+]?\d{1,3}) ?\}|([-+]?\d{1,3})(?!\.?\d))"
_REWRITES = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"\{([.,])\}", r"\1"),
        (r"\\!\s?", ""),
        (r"\\[,;: ]|\\thinspace ?|(?<=\d)~(?=\d{3}(?!\d))", " "),
        (r"\\([$%])", r"\1"),
        (r"\\(?:text|math)[a-z]{0,4}\{([^{}]*)\}", r"\1"),
        (r"\\pi(?![a-z])", "π"),
        (r"\^\{?(?:\\circ|st|nd|rd|th)\}?", "°"),  # Degrees and ordinals are no powers.
        (r"\\(?![dt]?frac|sqrt)[a-z]{1,20}(?=[\d\\])", r"\g<0> "),
        (r"(?<=\d)，(?=\d{3}(?!\d))", ","),
        (rf"(?<=\d) ?(?:\\times|\\cdot|[×·x*]) ?10{_POWER}", r"e\1\2"),
        (rf"(?<![\d.,])10{_POWER}", r"1e\1\2"),
        (rf"(?<=[A-Za-z]){_POWER}", ""),  # A unit's, as in cm^2.
    )
]
_RAISED = re.compile("[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_START = r"(?<![\dA-Za-z.,}])(?<!\de-)"
_VALUE = r"\d{1,40}(?:\.\d{1,40})?(?:e-?\d{1,3})?(?!\d)"
_FACTOR = rf"{_START}(?:({_VALUE}) ?)?"
_PART = rf"(?:\{{ ?(-?{_VALUE}) ?\}}|(\d))"
_FRACTION = re.compile(rf"{_FACTOR}\\[dt]?frac ?{_PART}{_PART}")
_RAISED_NUMBER = re.compile(rf"{_START}({_VALUE}){_POWER}")
_ROOT = re.compile(rf"{_FACTOR}(?:\\sqrt|√) ?(?:[{{(]({_VALUE})[}})]|({_VALUE}))")
# Alone, π is more often a word of the sentence than its result.
_TIMES_PI = re.compile(rf"{_START}(?:({_VALUE}) ?|(?<=[{{/])|(?=π/))π(?!\w)")
_TERM = r"\d++(?:[.,]\d++)*+(?:e-?\d{1,3})?+"
_SLASHED = re.compile(
    rf"{_START}(?<!/)(?:(\d{{1,3}}) (?=\d\d?[/⁄]))?({_TERM}) ?[/⁄] ?(-?{_TERM})(?!/\d)"
)
_WHOLE = re.compile(r"-?(?!0\d)\d{1,40}(?:e-?\d{1,3})?")
BRACED = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,80}\}){0,80}\}){1,200}"
_ARGUMENT = rf"(?:\{{{BRACED}\}}|\([^()]{{1,80}}\)|-?{_VALUE})"
_LEFT_OVER = re.compile(
    rf"(?:{_START}{_VALUE} ?)?(?:\\(?:[dt]?frac|binom|sqrt|log|ln|sin|cos|tan)|√)"
    rf"(?P<arguments>(?: ?[_^]?(?:\[\d\])?{_ARGUMENT}){{1,2}})"
    rf"|(?:{_START}{_VALUE}|\))\^{_ARGUMENT}?"
)
_WORKING = Context(prec=40, traps=[])
_PI = Decimal("3.141592653589793238462643383279502884197")


def plain_numbers(text: str) -> str:
    """The text with its fractions, powers and roots worked out, or else marked as `UNREAD`."""
    text = _RAISED.sub(lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = _VULGAR.sub(_as_latex, text)
    for pattern, plain in _REWRITES:
        text = pattern.sub(plain, text)
    text = _RAISED_NUMBER.sub(_power, text)
    for _ in range(2):  # A root may be in a fraction, or a fraction in a root.
        text = _TIMES_PI.sub(_times_pi, _ROOT.sub(_root, _FRACTION.sub(_fraction, text)))
    return _LEFT_OVER.sub(_unread, _SLASHED.sub(_slashed, text))


def _power(found: re.Match[str]) -> str:
    return _written(_WORKING.power(Decimal(found[1]), Decimal(found[2] or found[3])))


def _root(found: re.Match[str]) -> str:
    root = _WORKING.sqrt(Decimal(found[2] or found[3]))
    return _written(_WORKING.multiply(Decimal(found[1] or 1), root))


def _times_pi(found: re.Match[str]) -> str:
    return _written(_WORKING.multiply(Decimal(found[1] or 1), _PI))


def _unread(found: re.Match[str]) -> str:
    is_a_unit = found["arguments"] and not any(map(str.isdigit, found["arguments"]))
    return found[0] if is_a_unit else UNREAD


def _as_latex(fraction: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKC", fraction[0]).split("⁄")
    return rf"\frac{{{above}}}{{{below}}}"


def _fraction(found: re.Match[str]) -> str:
    return _quotient(found[1], found[2] or found[3], found[4] or found[5])


def _slashed(found: re.Match[str]) -> str:
    whole, above, below = found.groups()
    is_plain = _WHOLE.fullmatch(above) and _WHOLE.fullmatch(below)
    return _quotient(whole, above, below) if is_plain else UNREAD


def _quotient(whole: str | None, above: str, below: str) -> str:
    """A fraction's value. A number before it is added, which only a mixed number allows."""
    if whole and not (whole + above + below).isdigit():
        return UNREAD
    quotient = _WORKING.divide(Decimal(above), Decimal(below))
    return _written(_WORKING.add(Decimal(whole or 0), quotient))


def _written(value: Decimal) -> str:
    """With an exponent, since a decimal point is read by the language's rule."""
    negative, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int) or abs(exponent) > 999:
        return UNREAD
    return f"{'-' * negative}{''.join(map(str, digits))}e{exponent}"
