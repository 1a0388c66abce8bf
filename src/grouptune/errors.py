"""The two ways in which grouptune gives up."""

import difflib
import json
from collections.abc import Iterable

from grouptune.redaction import redacted


class InputError(ValueError):
    """A recipe, data file, model or reward that the user must correct. Exit status 2."""


class RowError(InputError):
    """A row that cannot be used. If a run meets one, the weights are sound, so the loop saves them before it stops."""


class TrainingError(RuntimeError):
    """A run that started but cannot usefully go on. Exit status 1."""


class Outage(TrainingError):
    """The environment is gone. The weights are sound, so the loop saves them before it stops."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of the known words, or else lists them."""
    by_folded = {name.casefold(): name for name in known}
    if nearest := difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.7):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Found: {', '.join(repr(name[:80]) for name in list(by_folded.values())[:20])}."


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside a message of our own."""
    return redacted(str(error).strip().partition("\n")[0]) or type(error).__name__


def json_fault(error: json.JSONDecodeError) -> str:
    """What is wrong with the JSON: a common slip by its name, or else in the parser's words."""
    if error.doc.startswith(("]", "}"), error.pos) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma after the last item"
    if error.doc.startswith(("//", "/*", "#", "```"), error.pos):
        return "a comment or a code fence"
    return error.msg.removesuffix(" at")
