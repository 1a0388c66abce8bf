"""Adapt users' own functions, which have TRL's reward signature, to the interface of a reward."""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from difflib import get_close_matches
from typing import Any

from grouptune.core.episodes import Answer, Chat
from grouptune.core.errors import InputError, suggestion
from grouptune.rewards.calls import QUICK_RETRIES, as_list
from grouptune.rewards.final_answer import messages_of
from grouptune.rewards.protocol import Context, Reward
from grouptune.rewards.settings import RewardSettings
from grouptune.usercode.threads import Caller, TimeLimit, finished

PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
KEYS = ("options", "timeout", "retries", "per_answer", "concurrency")  # of its [[rewards]] table


class FunctionReward(Reward):
    """Adapts a user's function to `Reward`. It passes the arguments that the function names, checked at start-up."""

    def __init__(
        self, function: Callable[..., Any], name: str, columns: Collection[str], settings: RewardSettings
    ) -> None:
        self._function, self._options, self._timeout = function, settings.options, settings.time_limit(default=0)
        self.retries = QUICK_RETRIES if settings.retries is None else settings.retries
        self.per_answer, self.concurrency = settings.per_answer, settings.concurrency or 1
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._takes = None if takes_all else {parameter.name for parameter in named}
        self.columns = [parameter.name for parameter in named if parameter.name in set(columns) - {"prompt"}]
        self._wants_lead_ins = "lead_ins" in {parameter.name for parameter in named}  # TRL has no such argument
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        available = [*PASSED, "lead_ins", *(column for column in columns if column != "prompt")]
        own = [parameter.name for parameter in named if parameter.name not in available]
        for option in self._options:
            if option in available:
                raise InputError(f"reward {name!r}: the option {option!r} would hide a column or a trainer's argument")
            # TRL's functions take **kwargs to ignore them, so a misspelt option would silently keep its default.
            is_misspelt = get_close_matches(option, set(own) - self._options.keys(), cutoff=0.8)
            if option not in own and (is_misspelt or not takes_all):
                raise InputError(f"reward {name!r} has no option {option!r}. {suggestion(option, own) * bool(own)}")
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in (*available, *self._options):
                raise InputError(
                    f"reward {name!r} takes {parameter.name!r}, which is not a column of the data, one of its options, "
                    f"or passed by the trainer. {suggestion(parameter.name, available)}"
                )

    def __call__(self, answers: Sequence[Answer], context: Context) -> Any:
        columns = dict.fromkeys(column for answer in answers for column in answer.prompt.row if column != "prompt")
        arguments: dict[str, Any] = {
            **{column: [answer.prompt.row.get(column) for answer in answers] for column in columns},
            "prompts": [answer.prompt.content for answer in answers],
            "completions": [_completion(answer) for answer in answers],
            "completion_ids": [_completion_ids(answer) for answer in answers],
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
        arguments |= self._options
        if not self._timeout:  # in this thread, where a function may use signals
            return finished(self._function(**arguments))
        limit = TimeLimit(self._timeout, "rewards.timeout")
        with closing(Caller(limit)) as caller:
            return caller.start(lambda: as_list(finished(self._function(**arguments), limit))).result()


def _completion_ids(answer: Answer) -> list[int]:
    """Return the tokens from the first sampled one on, with any observations, for one branch after another."""
    return [token for branch in answer.episode.branches for token in branch.tokens[branch.loss_positions[0] :]]


def _completion(answer: Answer) -> str | Chat:
    return answer.text if isinstance(answer.prompt.content, str) and not answer.conversation else messages_of(answer)
