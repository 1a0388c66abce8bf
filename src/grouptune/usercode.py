"""Import users' files and run their coroutines, for rewards, tools and environments."""

import asyncio
import importlib.util
import sys
import threading
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from grouptune.errors import InputError, first_line, suggestion


class Importer:
    """Executes each file once, so that a reward and an environment in one file share its state."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def find(self, source: str, kind: str = "function") -> Callable[..., Any]:
        """The callable that `source`, of the form "file.py:name", refers to. `kind` names it in the error message."""
        file, _, name = source.rpartition(":")
        if file not in self._modules:
            self._modules[file] = _import_file(Path(file))
        known: dict[str, Callable[..., Any]] = {k: v for k, v in vars(self._modules[file]).items() if callable(v)}
        if name not in known:
            raise InputError(f"{file}: there is no {kind} {name!r}. {suggestion(name, known)}")
        return known[name]


class CoroutineTimeout(TimeoutError):
    """A coroutine was cancelled at its time limit, as opposed to raising a TimeoutError of its own."""


def finished(result: Any, timeout: float | None = None) -> Any:
    """`result` itself or, if it is awaitable, its value once run. Raises CoroutineTimeout after `timeout` seconds."""
    if not isinstance(result, Awaitable):
        return result
    return asyncio.run_coroutine_threadsafe(_await_guarded(result, timeout), _event_loop()).result()


async def _await_guarded(result: Awaitable[Any], timeout: float | None) -> Any:
    try:
        async with asyncio.timeout(timeout) as limit:
            return await result
    except TimeoutError:
        if limit.expired():
            raise CoroutineTimeout from None
        raise
    except (SystemExit, KeyboardInterrupt) as error:  # these would end the loop that all coroutines share
        raise RuntimeError(f"it raised {error!r}") from error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The event loop that all users' coroutines share.

    It has its own thread, because a notebook runs its own loop, and is never closed, because users' clients bind to
    it.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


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
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{path}: importing it raised {type(error).__name__}: {first_line(error)}") from error
    return module
