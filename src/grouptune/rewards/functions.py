"""Users' own functions, with TRL's reward signature."""

import asyncio
import importlib.util
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from grouptune.episodes import Answer
from grouptune.errors import InputError, first_line, suggestion
from grouptune.rewards.protocol import Context

PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class FunctionReward:
    def __init__(self, function: Callable[..., Any], name: str, columns: Collection[str]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._takes = None if takes_all else {parameter.name for parameter in named}
        self._wants_lead_ins = "lead_ins" in {parameter.name for parameter in named}  # TRL has no such argument
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        available = [*PASSED, "lead_ins", *(column for column in columns if column != "prompt")]
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in available:
                raise InputError(
                    f"reward {name!r} takes {parameter.name!r}, which is neither a column of the data nor "
                    f"passed by the trainer. {suggestion(parameter.name, available)}"
                )

    def __call__(self, answers: Sequence[Answer], context: Context) -> Any:
        columns = dict.fromkeys(column for answer in answers for column in answer.prompt.row if column != "prompt")
        arguments: dict[str, Any] = {
            **{column: [answer.prompt.row.get(column) for answer in answers] for column in columns},
            "prompts": [answer.prompt.content for answer in answers],
            "completions": [_completion(answer) for answer in answers],
            "completion_ids": [answer.episode.chosen_tokens for answer in answers],
            "trainer_state": context.trainer_state,
            "log_metric": lambda name, value: context.metrics.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: context.columns.setdefault(column, []).extend(values),
        }
        if self._wants_lead_ins:
            arguments["lead_ins"] = [answer.prompt.lead_in for answer in answers]
        if self._takes is not None:
            arguments = {name: value for name, value in arguments.items() if name in self._takes}
        result = self._function(**arguments)
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()).result()
        return result


def _completion(answer: Answer) -> str | list[dict[str, str]]:
    plain = isinstance(answer.prompt.content, str)
    return answer.text if plain else [{"role": "assistant", "content": answer.text}]


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """In a thread, because a notebook runs its own loop; lasting, because users' clients bind to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def import_function(source: str, modules: dict[str, ModuleType]) -> Callable[..., Any]:
    """From "file.py:name". `modules` holds the files that this run has executed already."""
    file, _, name = source.rpartition(":")
    if file not in modules:
        modules[file] = _execute(Path(file))
    functions = {key: value for key, value in vars(modules[file]).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{file}: there is no function {name!r}. {suggestion(name, functions)}")
    function: Callable[..., Any] = functions[name]
    return function


def _execute(path: Path) -> ModuleType:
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
