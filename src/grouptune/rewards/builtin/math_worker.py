"""Grades maths in a process of its own, which can be killed: no signal stops a huge integer power.

Reads a line of JSON, [gold, answer, as_trl], and writes one: [verdict, parsed gold, parsed answer].
"""

import json
import logging
import re
import sys
from functools import lru_cache
from typing import Any

from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

BOLD = re.compile(r"(?<![\w)])\*\*([^*]+)\*\*")
ANSWER_MARK = re.compile(r"(?:^A:|####|\b[Aa]nswer:)\s*(\S.*)", re.MULTILINE)
WORD = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,}(?![A-Za-z}])")
MONEY = re.compile(r"(?<!\\)\$(?=\d[\d,.]*(?:\s+[A-Za-z]{2}|\W*$))")
OPERATION = re.compile(r"[\d)]\s*(?:[-+*\u00d7\u00f7^]|\\times|\\cdot|\\div)\s*(?:\\left)?[-({]*\d")
DIVISION = re.compile(r"\d\s*/\s*\d|\\[dt]?frac")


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
    if not WORD.search(text) and "$" not in text and "\\(" not in text and "\\[" not in text:
        text = f"\\boxed{{{text.rstrip('.')}}}"  # a bare expression, which math-verify reads only as LaTeX
    return parse(text, parsing_timeout=None)


def is_unevaluated(gold: str, answer: str) -> bool:
    """True if `gold` is a number and `answer` is still an operation, such as the question "47 + 38" repeated."""
    if not re.fullmatch(r"-?[\d,]*\.?\d+", gold):
        return False
    result = answer.rpartition("=")[2]
    return bool(OPERATION.search(result) or ("." not in gold and DIVISION.search(result)))


def read_as_trl(text: str) -> list[Any]:
    config = LatexExtractionConfig(
        try_extract_without_anchor=False, boxed_match_priority=0, normalization_config=NormalizationConfig(units=True)
    )
    return parse(text, [config], extraction_mode="first_match", parsing_timeout=None)


def grade(gold_text: str, answer_text: str, as_trl: bool) -> tuple[float | None, str, str]:
    gold = parse(gold_text, parsing_timeout=None) if as_trl else read(gold_text)
    if not gold:
        return None, "", ""
    answer = read_as_trl(answer_text) if as_trl else read(answer_text)
    # The last item is the matched text. Printing the expression could itself take for ever.
    texts = str(gold[-1]), str(answer[-1]) if answer else ""
    return float((as_trl or not is_unevaluated(*texts)) and verify(gold, answer, timeout_seconds=None)), *texts


def main() -> None:
    logging.disable(logging.WARNING)  # math-verify warns that its own time limits are off
    replies, sys.stdout = sys.stdout, sys.stderr
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(grade(*json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
