"""Reads what a user types into `chat` and `play`."""

import importlib
import sys
from contextlib import suppress

from grouptune.core.errors import InputError


def read_text(label: str = "") -> str | None:
    """Read one message from standard input, or return None at its end. A line that ends in a backslash goes on."""
    if is_terminal := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):  # Windows has none
            importlib.import_module("readline")  # which gives `input` its editing keys
    lines: list[str] = []
    while not lines or lines[-1].endswith("\\"):
        prompt = "... " if lines else f"{label}> "
        try:
            lines.append(input(prompt if is_terminal else "").removesuffix("\r"))
        except EOFError:
            return None
        except UnicodeDecodeError as error:
            raise InputError(f"the input is not {error.encoding} text") from None
    return "\n".join(line.removesuffix("\\") for line in lines)
