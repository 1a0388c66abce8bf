"""Users' own functions, with TRL's reward signature."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from grouptune.episodes import Answer, Chat
from grouptune.errors import InputError, suggestion
from grouptune.rewards.protocol import Context
from grouptune.usercode import finished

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
            "completion_ids": [list(answer.episode.tokens[answer.episode.chosen[0] :]) for answer in answers],
            "trainer_state": context.trainer_state,
            "log_metric": lambda name, value: context.metrics.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: context.columns.setdefault(column, []).extend(values),
        }
        if any(answer.conversation and answer.conversation.environment is not None for answer in answers):
            arguments["environments"] = [answer.conversation and answer.conversation.environment for answer in answers]
        if self._wants_lead_ins:
            arguments["lead_ins"] = [answer.prompt.lead_in for answer in answers]
        if self._takes is not None:
            arguments = {name: value for name, value in arguments.items() if name in self._takes}
        return finished(self._function(**arguments))


def _completion(answer: Answer) -> str | Chat:
    if answer.conversation:
        return answer.conversation.messages
    return answer.text if isinstance(answer.prompt.content, str) else [{"role": "assistant", "content": answer.text}]
