r"""Finds backslashes that were meant as text, as in "\frac", but that a double-quoted TOML string reads as escapes."""

import re
import tomllib

from grouptune.core.tables import texts_in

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
    """Return a message about the first backslash in valid TOML that was meant as text and is read as an escape."""
    # Let the parser find the double-quoted strings: only in those does the inserted escape become MARK.
    marked = SUSPECT.sub(lambda match: rf"\uFDD1{match['word']}\uFDD1" if match["word"] else match[0], toml)
    for key, text in texts_in(tomllib.loads(marked) if marked != toml else {}):
        if MARK in text:
            word = text.split(MARK)[1]
            return f"{key}: in double quotes, the \\{word[0]} of \\{word[:40]} is a control character. {ADVICE}"
    return None
