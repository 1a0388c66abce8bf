"""Grade mathematical answers. This script has a process of its own, since only a kill stops a huge integer power.

It reads lines of JSON, [gold, answer, as_trl, is_cut_off], and replies with [verdict, gold's value, answer's value].
This file finds a text's final value and compares numbers. math-verify parses LaTeX and does the algebra.
"""

import json
import logging
import re
import sys
import unicodedata
from decimal import Decimal
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]
import sympy  # type: ignore[import-untyped]
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, grader, parse, verify

ROUNDED_DIGITS = 6  # the significant digits from which a decimal may stand for a value such as 1/3
EXACT_DIGITS = 15  # those of a float, after which a spreadsheet's or a program's 0.30000000000000004 is noise

SIGNS = {"\u2212": "-", "\u2013": "-", "\u2044": "/", "\u00d7": r"\times ", "\u00f7": "/", "\u00b1": r"\pm "}
SIGNS |= {"\u03c0": r"\pi ", "\u221e": r"\infty ", "\u2260": r"\neq ", "\u2264": r"\le ", "\u2265": r"\ge "}
POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
NUMERALS = "zero one two three four five six seven eight nine ten eleven twelve"
PREFIXES = {"k": "kilo", "c": "centi", "m": "milli", "": ""}
METRIC = {"m": "met(?:er|re)", "g": "gram", "l": "lit(?:er|re)", "s": "sec(?:ond)?", "J": "joule", "W": "watt"}
UNITS = [f"{k}{unit}|{kilo}{name}" for k, kilo in PREFIXES.items() for unit, name in METRIC.items()]
UNITS += ["min|minute", "h|hr|hour", "day", "week", "month", "year", "inch(?:es)?", "ft|foot|feet", "yd|yard", "mile"]
UNITS += ["lb|pound", "oz|ounce", "gallon", "cent", "dollar", r"a\.?m", r"p\.?m"]
# A unit such as " km", "\text{ km}" or " m/s^2". A single letter needs a space before it, or it is a variable.
UNIT = re.compile(
    rf"(?<=[\d}}])(?:(?:[ ~]|\\[, ])*(\\(?:text|mathrm|mbox)\{{ ?)| |(?=[a-z]{{2}}))(?P<unit>{'|'.join(UNITS)})s?\b"
    r"(?P<per>/[a-z]+)?(?(1)\})(?:\^\{\d\}|\^\d)?(?! ?[-+=(^_])",
    re.IGNORECASE,
)
SCIENTIFIC = re.compile(
    r"(?<![\w.^/)}])(?<!\^[-{])(?<!\d,)(\d+(?:\.\d*)?|\.\d+)"
    r"(?:[eE]([-+]?\d{1,3})(?![\w^]|\.\d)|"
    r"(?:\s|\\,)*(?:[x*\u00b7]|\\times|\\cdot)(?:\s|\\,)*10(?:\^|\*\*)"
    r"(?:\{\s*([-+]?\d{1,3})\s*\}|\(([-+]?\d{1,3})\)|([-+]?\d{1,3})(?!\.?\d))(?![\^!]))"
)
REWRITES = [
    (r"[^\S\n]+", " "),  # long runs of white space would make the other patterns slow
    (r"\n\s+", "\n"),
    (r"(?<![\w)}*])(\*\*?|__?|`)(?=\S)([^*_`\n]+)\1(?!\w)", r"\2"),  # Markdown
    (r"\\?\$|[\u20ac\u00a3\u00a5\u20b9]|(?<!\\)\\[][()]|<<[^<>]*>>", ""),  # money, marks around LaTeX, GSM8K's notes
    (r"(?<=\d)(?:\\,|\{,\}|,\\! ?| )(?=\d{3}(?![\d/]))|(?<=\d)(?:st|nd|rd|th)\b|\u00b0[CF]?", ""),
    (r"(?<![\d/.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?:\u221a|(?<!\\)sqrt)(\d+|\([^()]*\))", r"\\sqrt{\1}"),
    (r"(?<![\\a-zA-Z{])(?:(pi)|(inf)ini(ty))\b", r"\\\1\2\3"),
    (r"(?<![^\s{])\(([A-J])\)", r"\1"),  # a choice
    (r"(?<![\\a-zA-Z{])(sin|cos|tan|log|ln|exp)(?=[(_]| \d| [b-z]\b)", r"\\\1"),
    (r"(?<=[\w)])\*\*(\d+)", r"^{\1}"),
    (r"\bis (?:minus|negative) (?=\d)", "is -"),
    (r"(?<=\d) ?(?:percent|\\?%)", r"\\%"),
    (r"(?m)(?<=\d) \((?:\d|[a-z]{2})[^()]*\)(?=\.?$)", ""),  # a closing remark, as in "12 (3 x 4)"
]

BRACES = r'(?P<braces>\{(?:[^{}"]++|(?&braces))*+\})'
BOX = rf"\\(?:boxed|fbox)\s*(?P<box>{BRACES}|-?\d+|)"
TEXT_OUTSIDE_BOXES = regex.compile(rf"{BOX}(*SKIP)(*FAIL)|\\text(?:bf)?\{{(?P<words>[^{{}}]*)\}}")
# A value is a box, or a stretch of mathematics between words.
VALUE = regex.compile(
    BOX
    + r"""| (?: (?!\\boxed|\\fbox)\\[a-zA-Z]+ | \\[^a-zA-Z] | (?&braces) | \u00ab\d+/?\u00bb  # LaTeX, or a unit
        | [\d+*^_=<>()\[\]|!&,\ ] | [-/](?![a-z]{3}) | (?:\.|(?<=\d):)(?=\d)
        | (?<=[\d}])[a-z]{2,3}\b | \b[a-z]{2}(?=\ ?[+^])  # a product of variables
        | (?<![\p{L}'\u2019])(?![aAI]\ [a-z]{2}|A:)[a-zA-Z\p{Greek}](?![\p{L}'\u2019]|-[a-z]{3})  # one variable
    )+""",
    regex.VERBOSE,
)
IS_MATHEMATICS = re.compile(r"\d|\\[a-z]{2}|[a-z] ?[-+*/^=<>] ?[a-z]|\([a-z],")
# These are matched against the words before a value, or after it.
MARK = re.compile(
    r"(?:^A:|####|\b(?i:answer(?: is| should be|:|\":)|(?:no|wait|wrong|incorrect|actually)\W+it(?: is|'s| should be)))"
    r"[:*\s\"]*(?=(?P<word>[a-zA-Z ]*?)\W*\Z)",
    re.MULTILINE,
)
DENIED_BEFORE = re.compile(r"(?:\bnot|n't|\b(?:more|less|greater|fewer) than) \Z")
DENIED_AFTER = re.compile(r"(?:\W+(?:no|wait|but|that|this))*(?: is|'s| was) (?:wrong|incorrect)\b", re.IGNORECASE)
ALTERNATIVE = re.compile(r",? ?(?:or(?: (?:maybe|perhaps|possibly|it|is|could|might|be))*|and|to) ?")
DIGITS_MATTER = re.compile(r"\d\d?:\d\d|\d{4}-\d\d-\d\d|\d+_\{?\d+\}?")  # a time, a date, or a number with its base
OPERATION = re.compile(r"[\d)]\s*(?:[-+*^]|\\times|\\cdot|\\div)\s*(?:\\left)?[-({]*\d")
DIVISION = re.compile(r"\d\s*/\s*\d|\\[dt]?frac")

stock_numbers_agree = grader.sympy_numeric_eq


def normalise(text: str) -> str:
    """Rewrite Markdown, Unicode signs, "5 million" and scientific notation as plain LaTeX, and tag the units."""
    text = re.sub("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+", r"^{\g<0>}", text)
    text = re.sub(r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])", " ", text)  # or one and a half would become 11/2
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(SIGNS))
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    text = re.sub(rf"(?i)(?<=\d) ({'|'.join(POWERS)})\b", lambda word: f"e{POWERS[word[1].lower()]}", text)
    text = SCIENTIFIC.sub(lambda found: format(Decimal(f"{found[1]}e{found[found.lastindex or 0]}"), "f"), text)
    return TEXT_OUTSIDE_BOXES.sub(r"\g<words>", UNIT.sub(_marked_unit, text))


def _marked_unit(found: re.Match[str]) -> str:
    number = next(number for number, unit in enumerate(UNITS) if re.fullmatch(unit, found["unit"], re.IGNORECASE))
    return f"\u00ab{number}{'/' * bool(found['per'])}\u00bb"


class Value(NamedTuple):
    """A value that a text states, with the words on either side of it."""

    before: str
    latex: str
    after: str
    is_boxed: bool


def values_in(text: str) -> list[Value]:
    """Return the values in a text, in order, without those that it calls wrong."""
    spans: list[tuple[int, int, str, bool]] = []
    for found in VALUE.finditer(text):
        if found["box"] is not None:
            spans.append((found.start(), found.end(), found["box"].removeprefix("{").removesuffix("}"), True))
        elif IS_MATHEMATICS.search(latex := found[0].strip(" ,").removesuffix("!" if found.start() else "")):
            start = found.start() + found[0].index(latex)
            spans.append((start, start + len(latex), latex, False))
    ends, starts = [0, *(span[1] for span in spans)], [*(span[0] for span in spans), len(text)]
    words = [text[end:start] for end, start in zip(ends, starts, strict=True)]
    values: list[Value] = []
    for (_, _, latex, is_boxed), before, after in zip(spans, words, words[1:], strict=False):
        if DENIED_AFTER.match(after) or DENIED_BEFORE.search(before):
            values = [value for value in values if value.is_boxed or value.latex != latex]
        else:
            values.append(Value(before, latex, after, is_boxed))
    return values


def claims(text: str, may_be_words: bool = False, is_cut_off: bool = False) -> list[str]:
    """Return the LaTeX of a text's final value, and of any alternatives that it lists with it, as in "3 or 4".

    The final value is the last one that is boxed or announced as the answer, or else the last of all.
    """
    values, numerals = values_in(text), NUMERALS.split()
    stated = [place for place, value in enumerate(values) if value.is_boxed]
    if ending := MARK.search(values[-1].after if values else text if MARK.search(text) else f"A: {text}"):
        if (word := ending["word"]).lower() in numerals:
            return [str(numerals.index(word.lower()))]
        if not (word and values) or (may_be_words and not stated):
            return [rf"\text{{{word}}}" if len(word) > 1 else word] if 0 < len(word.split()) <= 3 else []
    has_box = bool(stated)
    for place, (value, following) in enumerate(zip_longest(values, values[1:])):
        is_announced = (mark := MARK.search(value.before)) and mark.end() == len(value.before)
        goes_on = following and "\n" not in value.after and following.latex.startswith(("+", "*", "=", r"\times"))
        if is_announced and not goes_on and (not has_box or re.fullmatch(r"[-\d,./]+", value.latex)):
            stated.append(place)
    if is_cut_off and not stated and len(values) > 1 and not re.search(r"[.!\n]", values[-1].after):
        return []  # it ended in the middle of a step
    first = last = max(stated, default=len(values) - 1)
    while first > 0 and _belong_together(values[first - 1], values[first]):
        first -= 1
    while last + 1 < len(values) and _belong_together(values[last], values[last + 1]):
        last += 1
    return [value.latex if value.is_boxed else _result(value.latex) for value in values[first : last + 1]]


def _belong_together(left: Value, right: Value) -> bool:
    """Return whether two neighbouring values are parts of one list, such as a hedge or the roots of an equation."""
    if left.is_boxed and right.is_boxed:
        return "." not in left.after
    if left.is_boxed or right.is_boxed:
        return "or" in left.after and "=" not in left.latex + right.latex and bool(ALTERNATIVE.fullmatch(left.after))
    return bool(ALTERNATIVE.fullmatch(left.after)) and not left.before.endswith("from ")


def _result(latex: str) -> str:
    """Return what follows the last "=" of a calculation, without stray brackets. An equation is kept whole."""
    latex = re.sub(r"^(?:[a-zA-Z*] )+(?=\d)", "", latex)  # a word of one letter, or a bullet
    left, equals, right = latex.rpartition("=")
    if equals and not re.search(r"(?<![\\a-z])[a-wyz](?![a-z])|x(?! \d)|[<>]", left, re.IGNORECASE):
        latex = right.strip()
    surplus = sum(map(latex.count, "([")) - sum(map(latex.count, ")]"))
    return latex.strip("([ " if surplus > 0 else ")] " if surplus else " ")


@lru_cache(maxsize=4096)
def read(latex: str) -> list[Any]:
    """Parse a value with math-verify. The list holds its expression, if it has one, and then its text."""
    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)


def agrees(gold: str, answer: str) -> bool:
    """Return whether two values are equal. Their units must be the same, unless only one of them has any."""
    units = [re.findall("\u00ab.*?\u00bb", side) for side in (gold, answer)]
    gold, answer = (re.sub("\u00ab.*?\u00bb", "", re.sub(r"\u00bb(?= \d)", "\u00bb,", s)) for s in (gold, answer))
    if all(units) and set(units[0]) != set(units[1]):
        return False
    if DIGITS_MATTER.fullmatch(gold) and DIGITS_MATTER.fullmatch(answer):
        return list(map(int, re.findall(r"\d+", gold))) == list(map(int, re.findall(r"\d+", answer)))
    if re.match("[1-9]", gold) and gold.removesuffix(r"\%") == answer.removesuffix(r"\%"):
        return True
    return verify(read(gold), read(answer), timeout_seconds=None) and not is_unevaluated(gold, answer)


def is_unevaluated(gold: str, answer: str) -> bool:
    """Return whether the gold is a number and the answer is still an operation, such as the question repeated."""
    if not re.fullmatch(r"-?[\d,]*\.?\d+", gold):
        return False
    result = answer.rpartition("=")[2]
    if re.fullmatch(r"\s*10\^\{?-?\d+\}?\s*", result):  # scientific notation without its factor of 1
        return False
    return bool(OPERATION.search(result) or ("." not in gold and DIVISION.search(result)))


def numbers_agree(first: Any, second: Any, *precision: int) -> bool:
    """Compare two numbers at any magnitude, in place of math-verify, which rounds both to six decimal places.

    A decimal with enough digits also agrees with a fraction or an irrational number that rounds to it.
    """
    sides = (first, second)
    is_integer = [grader.is_atomic_or_pct_atomic(side, sympy.Integer) for side in sides]  # math-verify takes 9% for 9
    if all(is_integer) or any(isinstance(side, sympy.MatrixBase | sympy.MatrixExpr) for side in sides):
        return stock_numbers_agree(first, second, *precision)  # it comes back here for each entry of a matrix
    x, y = (side.xreplace({own: sympy.Rational(str(own)) for own in side.atoms(sympy.Float)}).doit() for side in sides)
    if not (x.is_number and y.is_number):
        return bool(sympy.expand(x - y) == 0)
    decimals = [Decimal(str(own)).normalize() for side in sides for own in side.atoms(sympy.Float)]
    digits = max((len(own.as_tuple().digits) for own in decimals), default=0)
    tolerance = sympy.Integer(0) if x.is_Rational and y.is_Rational else abs(x.evalf(50)) / 10**40
    if EXACT_DIGITS < digits <= EXACT_DIGITS + 2:
        tolerance = abs(x.evalf(50)) / 10**EXACT_DIGITS
    elif len(decimals) == 1 and digits >= ROUNDED_DIGITS:
        rounded, other = (x, y) if first.has(sympy.Float) else (y, x)
        if rounded.is_Rational and not (other.is_Rational and 10**EXACT_DIGITS % other.q == 0):
            last_digit = sympy.Rational(1, int("".join(map(str, decimals[0].as_tuple().digits))))
            tolerance = abs(rounded) * last_digit / 2
    return bool(abs((x - y).evalf(50)) <= tolerance)


def grade(gold_text: str, answer_text: str, is_cut_off: bool = False) -> tuple[float | None, str, str]:
    """Return 1 or 0 for an answer, or None if the gold has no value, and the two texts that were compared."""
    grader.sympy_numeric_eq = numbers_agree
    if not (gold := ", ".join(claims(normalise(gold_text)))):
        return None, "", ""
    parts = claims(normalise(answer_text), gold.startswith(r"\text") or gold.isalpha(), is_cut_off)
    answer = ", ".join(parts)
    is_right = bool(answer) and (all(agrees(gold, part) for part in parts) or (len(parts) > 1 and agrees(gold, answer)))
    return float(is_right), gold, answer


def grade_as_trl(gold_text: str, answer_text: str) -> tuple[float | None, str, str]:
    """Grade as `grade` does, but with math-verify alone, set up as in TRL's accuracy reward."""
    grader.sympy_numeric_eq = stock_numbers_agree
    if not (gold := parse(gold_text, parsing_timeout=None)):
        return None, "", ""
    units = NormalizationConfig(units=True)
    config = LatexExtractionConfig(try_extract_without_anchor=False, boxed_match_priority=0, normalization_config=units)
    answer = parse(answer_text, [config], extraction_mode="first_match", parsing_timeout=None)
    # The last item of a parse is the matched text. Printing the expression could itself take for ever.
    return float(verify(gold, answer, timeout_seconds=None)), str(gold[-1]), str(answer[-1]) if answer else ""


def main() -> None:
    logging.disable(logging.WARNING)  # math-verify warns that its own time limits are off
    replies, sys.stdout = sys.stdout, sys.stderr
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        gold, answer, as_trl, is_cut_off = json.loads(line)
        verdict = grade_as_trl(gold, answer) if as_trl else grade(gold, answer, is_cut_off)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main()
