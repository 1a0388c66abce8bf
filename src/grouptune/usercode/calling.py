"""Import users' files and run their functions and coroutines, so that these cannot end the process."""

import asyncio
import importlib.util
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TypeVar

from grouptune.core import interrupts
from grouptune.core.errors import InputError, first_line, suggestion

T = TypeVar("T")

_running: list[int] = []  # the process id, once for each call of `contained` that has not returned
_running_lock = threading.Lock()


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


class Aborted(RuntimeError):
    """User code tried to exit, or raised something else that is not an Exception."""


def contained(function: Callable[[], T]) -> T:
    """Call user code. Whatever it raises, and sys.exit() or os._exit() as in code that a model wrote, is an Exception.

    Only a real interrupt passes through.
    """
    try:
        with _running_lock:
            _running.append(os.getpid())
            os._exit = _refuse_exit
        return function()
    except BaseException as error:
        if isinstance(error, Exception) or interrupts.is_from_signal(error) or os.getpid() not in _running:
            raise
        raise Aborted(f"it raised {error!r}") from error
    finally:
        with _running_lock:
            del _running[-1:]
            os._exit = _refuse_exit if _running else interrupts.exit_now


def _refuse_exit(status: int) -> NoReturn:
    if os.getpid() in _running:  # a forked process ends with this call, and must
        raise SystemExit(f"os._exit({status})")
    interrupts.exit_now(status)


class CoroutineTimeout(TimeoutError):
    """A coroutine was cancelled at its time limit, as opposed to raising a TimeoutError of its own."""


def finished(result: Any, timeout: float | None = None) -> Any:
    """`result` itself or, if it is awaitable, its value once run. Raises CoroutineTimeout after `timeout` seconds."""
    if not isinstance(result, Awaitable):
        return result
    future = asyncio.run_coroutine_threadsafe(_await_guarded(result, timeout), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after an interrupt


async def _await_guarded(result: Awaitable[Any], timeout: float | None) -> Any:
    try:
        async with asyncio.timeout(timeout) as limit:
            return await result
    except TimeoutError:
        if limit.expired():
            raise CoroutineTimeout from None
        raise
    except (SystemExit, KeyboardInterrupt) as error:  # asyncio would not pass these to the waiting thread
        raise Aborted(f"it raised {error!r}") from error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The event loop that all users' coroutines share.

    It has its own thread, because a notebook runs its own loop, and is never closed, because users' clients bind to
    it.
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a task that a coroutine started, which has it too
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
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
        contained(partial(spec.loader.exec_module, module))
    except Aborted as error:
        advice = 'Put what a script does under if __name__ == "__main__":'
        raise InputError(f"{path}: importing it raised {error.__cause__!r:.200}. {advice}") from error
    except Exception as error:
        raise InputError(f"{path}: importing it raised {type(error).__name__}: {first_line(error)}") from error
    return module
