"""Import users' files, and call their functions so that a failure or `sys.exit()` becomes an ordinary exception."""

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from grouptune.core import interrupts
from grouptune.core.errors import InputError, first_line, suggestion

T = TypeVar("T")


class Importer:
    """Find callables named as "file.py:name". Each file runs once, so a reward and an environment can share state."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def find(self, source: str, kind: str = "function") -> Callable[..., Any]:
        """Return the callable that "file.py:name" refers to, or raise InputError, which calls it a `kind`."""
        file, _, name = source.rpartition(":")
        if file not in self._modules:
            self._modules[file] = _import_file(Path(file))
        known: dict[str, Callable[..., Any]] = {k: v for k, v in vars(self._modules[file]).items() if callable(v)}
        if name not in known:
            raise InputError(f"{file}: there is no {kind} {name!r}. {suggestion(name, known)}")
        return known[name]


class Aborted(RuntimeError):
    """User code raised SystemExit, or something else that `except Exception` would not catch."""


def contained(function: Callable[[], T]) -> T:
    """Call user code, and turn `sys.exit()` and the like into the exception Aborted. A real Ctrl-C passes through."""
    process = os.getpid()  # a process that the code forks must be able to exit
    try:
        with interrupts.interruptible():
            return function()
    except BaseException as error:
        if isinstance(error, Exception) or interrupts.is_from_signal(error) or os.getpid() != process:
            raise
        raise Aborted(f"it raised {error!r}") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    spec = importlib.util.spec_from_file_location(f"grouptune_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    try:
        contained(partial(spec.loader.exec_module, module))
    except Aborted as error:
        advice = 'Put what a script does under if __name__ == "__main__":'
        raise InputError(f"{path}: importing it raised {error.__cause__!r:.200}. {advice}") from error
    except Exception as error:
        raise InputError(f"{path}: importing it raised {type(error).__name__}: {first_line(error)}") from error
    return module
