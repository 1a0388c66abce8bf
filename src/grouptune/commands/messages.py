"""Prints a command's notices and errors to standard error, and chooses its exit status."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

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
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        if is_first_worker() or getattr(record, "is_local", False):  # the others would only repeat the first
            typer.echo(prefix + printable(self.format(record)), err=True)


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
