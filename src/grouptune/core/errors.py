"""The two ways in which grouptune gives up."""

import difflib
import errno
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from grouptune.core.redaction import redacted

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
RUST_ERROR = re.compile(r"\(os error (\d+)\)")


class InputError(ValueError):
    """A recipe, data file, model or reward that the user must correct. Exit status 2."""


class RowError(InputError):
    """A row that cannot be used. If a run meets one, the weights are sound, so the loop saves them before it stops."""


class TrainingError(RuntimeError):
    """A run that started but cannot usefully go on. Exit status 1."""


class Outage(TrainingError):
    """An environment or a reward is gone. The weights are sound, so the loop saves them before it stops."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of the known words, or else lists them."""
    by_folded = {name.casefold(): name for name in known}
    if nearest := difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.7):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Found: {', '.join(repr(name[:80]) for name in list(by_folded.values())[:20])}."


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside a message of our own."""
    return redacted(str(error).strip().partition("\n")[0]) or type(error).__name__


def system_error(error: BaseException) -> OSError | None:
    """The operating system's refusal that `error` is, or was raised from."""
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno:
            return cause
        if number := RUST_ERROR.search(str(cause)):  # safetensors and tokenizers give it as text only
            return OSError(int(number[1]), os.strerror(int(number[1])))
    return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, the error that it was raised from, and so on."""
    while error:
        yield error
        error = error.__cause__


def system_fault(error: OSError) -> str:
    """The system's reason in words, after the file that it is about."""
    reason = error.strerror or first_line(error)
    return f"{error.filename}: {reason}" if error.filename else reason


def cache_fault(error: BaseException, **caches: str | os.PathLike[str]) -> str | None:
    """What to do if `error` is a cache's fault. Each folder is given under the variable that moves it."""
    if not (refusal := system_error(error)):
        return None
    file = Path(os.path.abspath(os.fsdecode(refusal.filename))) if isinstance(refusal.filename, str | bytes) else None
    for variable, name in caches.items():
        folder = Path(os.path.abspath(name))
        is_above = file is not None and folder.is_relative_to(file)  # so the folder itself could not be made
        is_inside = str(folder) in str(file or refusal) and refusal.errno != errno.ENOENT
        if is_above or is_inside or (refusal.errno in NO_ROOM and not file):
            return (
                f"the cache {folder} cannot be used: {os.strerror(refusal.errno or 0)}. "
                f"Set {variable}, or HF_HOME, to a folder that has room and that you may write to."
            )
    return None


def json_fault(error: json.JSONDecodeError) -> str:
    """What is wrong with the JSON: a common slip by its name, or else in the parser's words."""
    if error.doc.startswith(("]", "}"), error.pos) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma after the last item"
    if error.doc.startswith(("//", "/*", "#", "```"), error.pos):
        return "a comment or a code fence"
    return error.msg.removesuffix(" at")
