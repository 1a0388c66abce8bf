r"""Finds backslashes that were meant as text, as in "\frac", but that a double-quoted TOML string reads as escapes."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any

ADVICE = "Put the string in single quotes, '...' or '''...''', in which a backslash is plain text."
# \t and \n are often meant, so they count only as the start of a LaTeX command.
LATEX = (
    "text(?:bf|it|rm|tt|sf|sc|style|color|normal|width|su(?:per|b)script)?"
    "|t(?:imes|heta|anh?|au|ag|frac|binom|ilde|iny|riangle(?:q|left|right)?|herefore|op?)"
    "|n(?:eq|abla|ot(?:in|ag)?|eg|ewline|ewcommand|leq|geq|mid|oindent|onumber|exists|parallel|subseteq)"
    # A line may start with the letter e or u, as in "one\ne = 2".
    r"|n[eu](?=[\d_^{}$]|\\[^n]| [^=:])|(?<=[ $(]\\)n[eu](?= )"
)
SUSPECT = re.compile(rf"\\\\|\\(?P<word>[bf][a-zA-Z]*|r[a-zA-Z]+|(?:{LATEX})(?![a-zA-Z]))")
MARK = "\ufdd1"  # a noncharacter, which no text has


def misread_backslash(toml: str) -> str | None:
    """A message about the first such backslash in the valid TOML text `toml`, if there is one."""
    # The parser says which strings are double-quoted: only there does the escape put in here become MARK.
    marked = SUSPECT.sub(lambda match: rf"\uFDD1{match['word']}\uFDD1" if match["word"] else match[0], toml)
    for key, text in _strings(tomllib.loads(marked) if marked != toml else {}):
        if MARK in text:
            word = text.split(MARK)[1]
            return f"{key}: in double quotes, the \\{word[0]} of \\{word[:40]} is a control character. {ADVICE}"
    return None


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _strings(item, f"{key}.{name}" if key else str(name))
