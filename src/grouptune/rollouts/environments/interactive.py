"""Play one episode with a person in the policy's place, for `grouptune play`. No model is loaded."""

import ast
import json
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from grouptune.core.episodes import Chat, Row, Stop
from grouptune.core.errors import InputError, TrainingError, first_line
from grouptune.core.redaction import redacted
from grouptune.core.samples import content_text
from grouptune.data.chat.messages import read_messages, read_objects
from grouptune.data.layouts.template import prompt_templates
from grouptune.data.settings import DataSettings
from grouptune.rollouts.environments.protocol import (
    TOTAL_REWARD,
    Unavailable,
    final_observation,
    read_observation,
    read_step,
)
from grouptune.rollouts.environments.registry import environment_factory, find_tools
from grouptune.rollouts.environments.settings import EnvironmentSettings
from grouptune.rollouts.environments.tools import Toolbox, name_of, reply, tools_of
from grouptune.usercode.calling import Importer
from grouptune.usercode.threads import Caller, CallTimeout

log = logging.getLogger(__name__)


class InteractiveEpisode:
    """Show a person an environment's observations and rewards, and pass it the turns that they type."""

    def __init__(self, settings: EnvironmentSettings, data: DataSettings, show: Callable[[str], None]) -> None:
        self._settings, self._templates, self._show = settings, prompt_templates(data), show
        importer = Importer()
        self._make = environment_factory(self._settings, importer, cache(log.warning))
        self._tools = find_tools(self._settings, importer)
        self._caller = Caller(self._settings.time_limit, self._settings.threads)
        self._parts: dict[str, float] = {}

    def play(self, seed: int, row: Row, turns: Iterator[str]) -> None:
        """Show the first observation and then the reply to each turn, until the episode or the turns run out."""
        environment: Any = None
        try:
            environment = self._make and self._call(self._make)
            seen = self._call(partial(environment.reset, seed, dict(row))) if self._make else None
            tools = tools_of(environment, self._tools)
            toolbox = Toolbox(tools, read_objects(row, "tools") if tools else ())
            self._show_messages(self._opening(row, [] if seen is None else read_observation(seen)))
            for schema in toolbox.schemas:
                self._show(f"You can call {_signature(schema['function'])}")
            ending = self._converse(environment, toolbox, turns)
        except (InputError, TrainingError, BrokenPipeError):
            raise
        except Unavailable as error:
            raise TrainingError(f"The environment is unavailable: {first_line(error)}") from error
        except Exception as error:
            trace = redacted("".join(traceback.format_exception(error)).rstrip())
            raise TrainingError(
                f"The environment failed, so training would count this episode as an error.\n{trace}"
            ) from None
        finally:
            if close := getattr(environment, "close", None):
                with suppress(Exception):  # which would hide the episode's own failure
                    self._call(close)
            self._caller.close()
        self._show(f"Ended by {ending}." + (f" Total {_describe(self._parts)}" if self._parts else ""))

    def _converse(self, environment: Any, toolbox: Toolbox, turns: Iterator[str]) -> str:
        for number, text in enumerate(turns, 1):
            is_last = number == self._settings.max_turns
            if call := _typed_call(text, toolbox):
                self._show_messages([reply(name_of(call), self._use_tool(toolbox, call))])
            elif hasattr(environment, "step"):
                step = read_step(self._call(partial(environment.step, text)))
                self._show_messages((final_observation if step.done or is_last else read_observation)(step.observation))
                self._show(_describe(dict(step.reward)))
                self._parts |= {name: self._parts.get(name, 0) + value for name, value in step.reward.items()}
                if step.done:
                    return Stop.DONE
            else:
                return Stop.TOKEN
            if is_last:
                return Stop.TURNS
        return "the end of the input"

    def _use_tool(self, toolbox: Toolbox, call: Any) -> Any:
        try:
            return self._call(partial(toolbox.run, call))
        except CallTimeout:
            raise
        except Exception as error:  # as in training, it is the call's result
            return error

    def _call(self, function: Callable[[], Any]) -> Any:
        return self._caller.start(function).result()

    def _opening(self, row: Row, observation: Chat) -> Chat:
        """Return the first messages as training does: `data.prompt` and the observation, or else the row's prompt."""
        if opening := [*({"role": role, "content": text.fill(row)} for role, text in self._templates), *observation]:
            return opening
        if not (own := row.get("prompt")):
            raise InputError("reset gave no observation, and there is no data.prompt or column 'prompt' to open with")
        return read_observation(own) if isinstance(own, str) else read_messages(own, "prompt")

    def _show_messages(self, messages: Chat) -> None:
        for message in messages:
            text = content_text(message["content"])
            self._show("\n".join([f"{message['role']}:", *(f"    | {line}" for line in text.split("\n"))]))


def _typed_call(text: str, toolbox: Toolbox) -> dict[str, Any] | None:
    """Parse a typed tool call such as `add(a=2, b=3)`. Return None if the text does not begin like one."""
    name, bracket, _ = text.strip().partition("(")
    if not bracket or name not in toolbox:
        return None
    arguments: Any = "not literals by name"  # which the toolbox answers as it would a policy's malformed call
    with suppress(SyntaxError, ValueError, TypeError, RecursionError):
        if isinstance(call := ast.parse(text.strip(), mode="eval").body, ast.Call) and not call.args:
            arguments = json.loads(json.dumps({word.arg: ast.literal_eval(word.value) for word in call.keywords}))
    return {"function": {"name": name, "arguments": arguments}}


def _signature(function: dict[str, Any]) -> str:
    properties = (function.get("parameters") or {}).get("properties", {})
    arguments = (f"{name}=<{kind.get('type', 'any')}>" for name, kind in properties.items())
    return f"{function['name']}({', '.join(arguments)}): {function.get('description', '')}"


def _describe(parts: dict[str, float]) -> str:
    named = ", ".join(f"{name} {value:g}" for name, value in parts.items())
    return f"reward {sum(parts.values()):g}" + (f" ({named})" if parts.keys() - {TOTAL_REWARD} else "")
