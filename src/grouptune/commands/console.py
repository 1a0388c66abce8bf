"""Reads what the user types, prints notices and errors, and chooses a command's exit status."""

import errno
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import typer

from grouptune.core.errors import InputError, TrainingError, system_error, system_fault
from grouptune.core.interrupts import Interrupted
from grouptune.report.terminal import printable

WRONG_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP)
NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)


def is_first_worker() -> bool:
    """Return whether this process prints results: it runs alone, or is the first of several workers."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


class _StderrHandler(logging.Handler):
    """Prints each distinct message once, because the runs of a sweep, for one, would all give the same ones."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = ("warning: " if record.levelno >= logging.WARNING else "") + printable(self.format(record))
        # The other workers would only repeat the first.
        if text not in self._printed and (is_first_worker() or getattr(record, "is_local", False)):
            self._printed.add(text)
            typer.echo(text, err=True)


@contextmanager
def report_errors() -> Iterator[None]:
    """Print log records, and turn an expected error into one message and an exit status."""
    logger, handler = logging.getLogger("grouptune"), _StderrHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    except (InputError, TrainingError) as error:
        typer.echo(f"error: {printable(str(error))}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except Interrupted as stop:
        raise typer.Exit(128 + stop.number) from None
    except BrokenPipeError:  # as under `| head`. typer ends quietly
        raise
    except Exception as error:
        if not isinstance(refusal := system_error(error) or error, OSError):
            raise
        typer.echo(f"error: {printable(system_fault(refusal))}", err=True)
        raise typer.Exit(2 if refusal.errno in (*WRONG_PATH, *NOT_ALLOWED) else 1) from None
    finally:
        logger.removeHandler(handler)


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
