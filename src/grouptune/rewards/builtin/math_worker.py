"""Grade mathematical answers. This script has a process of its own, since only a kill stops a huge integer power.

It reads lines of JSON, [gold, answer, as_trl], and replies to each with [verdict, parsed gold, parsed answer].
math-verify does the parsing and the algebra. This file finds the final answer for it, and compares the numbers.
"""

import json
import logging
import re
import sys
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy  # type: ignore[import-untyped]
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, grader, parse, verify

ROUNDED_DIGITS = 6  # the significant digits from which a decimal may stand for a value such as 1/3
EXACT_DIGITS = 15  # those of a float, after which a spreadsheet's or a program's 0.30000000000000004 is noise

SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207b"
PLAIN_SIGNS = str.maketrans(dict(zip(f"{SUPERSCRIPTS}\u2212", "0123456789--", strict=True)) | {"\u03c0": r"\pi "})
SCIENTIFIC = re.compile(
    r"(?<![\w.^/)}])(?<!\^[-{])(?<!\d,)(\d+(?:\.\d*)?|\.\d+)"
    r"(?:[eE]([-+]?\d{1,3})(?![\w^]|\.\d)|"
    r"(?:\s|\\,)*(?:[x*\u00d7\u00b7]|\\times|\\cdot)(?:\s|\\,)*10(?:\^|\*\*)"
    r"(?:\{\s*([-+]?\d{1,3})\s*\}|\(([-+]?\d{1,3})\)|([-+]?\d{1,3})(?!\.?\d))(?![\^!]))"
)
BOLD = re.compile(r"(?<![\w)])\*\*([^*]+)\*\*")
BOX = re.compile(r"\\boxed\s*")
NUMBER = r"\$?-?\d[\d,./]*(?<![,.])\$?"
EMPTY_ANSWER = re.compile(r"(?:####|\banswer(?: is|:))[:*\s]*\Z", re.IGNORECASE)
CORRECTION = re.compile(
    r"(?:####|\banswer(?: is| should be|:)|\b(?:no|wrong|incorrect|actually)\W+it(?: is|'s| should be))"
    rf"[:*\s]*({NUMBER})\**(?:\.(?!\d)|[ ]*$)",
    re.IGNORECASE | re.MULTILINE,
)
HEDGE = re.compile(rf"(?:\bnot |n't |(?P<other>{NUMBER}),? or (?:maybe |perhaps )?)(?P<last>{NUMBER})\D*\Z")
BETWEEN_WORDS = re.compile(r"(?:(?<!\S)(?![A-Za-z']{2,}\W*(?!\S))\S+ ?)+(?<![ .,])")
POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
ANSWER_MARK = re.compile(r"(?:^A:|####|\b[Aa]nswer:)\s*(\S.*)", re.MULTILINE)
WORD = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,}(?![A-Za-z}])")
MONEY = re.compile(r"(?<!\\)\$(?=\d[\d,.]*(?:\s+[A-Za-z]{2}|\W*$))")
OPERATION = re.compile(r"[\d)]\s*(?:[-+*\u00d7\u00f7^]|\\times|\\cdot|\\div)\s*(?:\\left)?[-({]*\d")
DIVISION = re.compile(r"\d\s*/\s*\d|\\[dt]?frac")

stock_numbers_agree = grader.sympy_numeric_eq


def normalise(text: str) -> str:
    """Rewrite Unicode signs, "5 million" and scientific notation, of which math-verify would read only a part."""
    text = re.sub(f"[{SUPERSCRIPTS}]+", lambda power: f"^{{{power[0]}}}", text).translate(PLAIN_SIGNS)
    text = re.sub(r"\u221a(\d+|\([^()]*\))", r"\\sqrt{\1}", text)
    text = re.sub(r"\bis (?:minus|negative) (?=\d)", "is -", text.replace(r"\$", ""))
    text = re.sub(rf"(?<=\d) ({'|'.join(POWERS)})\b", lambda word: f"e{POWERS[word[1]]}", text)
    return SCIENTIFIC.sub(lambda found: format(Decimal(f"{found[1]}e{found[found.lastindex or 0]}"), "f"), text)


def claims(text: str) -> list[list[Any]]:
    """Parse each value that an answer finally stands by. One that was cut off, emptied or denied gives no value."""
    if boxes := list(BOX.finditer(text)):
        rest, depth = text[boxes[-1].end() :], 0
        for end, character in enumerate(rest, 1):  # noqa: B007
            if not (depth := depth + (character == "{") - (character == "}")):
                break
        if not rest or (depth and rest[0] == "{") or not rest[:end].strip("{} "):
            return [[]]
        return [read(text), *map(read, CORRECTION.findall(rest[end:])[-1:])]
    if EMPTY_ANSWER.search(text):
        return [[]]
    if hedge := HEDGE.search(text, max(0, len(text) - 200)):
        if not hedge["other"]:  # as in "It is 13, not 12"
            return claims(text[: hedge.start()])
        return [read(text), read(hedge["other"]), read(hedge["last"])]
    return [read(text)]


@lru_cache(maxsize=4096)
def read(text: str) -> list[Any]:
    """Parse the answer in `text`: a boxed one, else the last marked one, else what math-verify finds."""
    if "\\boxed" in text:
        return parse(text, [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)
    text = BOLD.sub(r"\1", text).strip()
    # A mark before words, with more lines to come, is a Markdown heading or the start of the reasoning.
    if marked := [
        mark[1] for mark in ANSWER_MARK.finditer(text) if mark.end() == len(text) or not WORD.search(mark[1])
    ]:
        text = marked[-1].strip()
    text = MONEY.sub("", text).replace("nswer:", "nswer")  # math-verify would prefer such a mark to a later answer
    if "$" not in text and "\\(" not in text and "\\[" not in text:  # math-verify reads LaTeX only between marks
        text = BETWEEN_WORDS.sub(_marked_if_latex, text) if WORD.search(text) else f"\\boxed{{{text.rstrip('.')}}}"
    return parse(text, parsing_timeout=None)


def _marked_if_latex(stretch: re.Match[str]) -> str:
    return f"${stretch[0]}$" if re.search(r"\\[a-z]|\^\{", stretch[0]) else stretch[0]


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
    is_integer = [grader.is_atomic_or_pct_atomic(side, sympy.Integer) for side in sides]  # there, 9% is 9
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


def grade(gold_text: str, answer_text: str, as_trl: bool) -> tuple[float | None, str, str]:
    """Return 1 or 0 for an answer, or None if the gold cannot be parsed, and the two texts that were compared."""
    grader.sympy_numeric_eq = stock_numbers_agree if as_trl else numbers_agree
    if not (gold := parse(gold_text, parsing_timeout=None) if as_trl else read(normalise(gold_text))):
        return None, "", ""
    if as_trl:
        units = NormalizationConfig(units=True)
        config = LatexExtractionConfig(
            try_extract_without_anchor=False, boxed_match_priority=0, normalization_config=units
        )
        answers = [parse(answer_text, [config], extraction_mode="first_match", parsing_timeout=None)]
    else:
        answers = claims(normalise(answer_text))
    # The last item of a parse is the matched text. Printing the expression could itself take for ever.
    texts = str(gold[-1]), str(answers[0][-1]) if answers[0] else ""
    is_right = all(verify(gold, answer, timeout_seconds=None) for answer in answers)
    return float(is_right and (as_trl or not is_unevaluated(*texts))), *texts


def main() -> None:
    logging.disable(logging.WARNING)  # math-verify warns that its own time limits are off
    replies, sys.stdout = sys.stdout, sys.stderr
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(grade(*json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
