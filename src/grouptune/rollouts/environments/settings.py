"""The settings in a recipe's [environment] table."""

import os
import re
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, field_serializer, field_validator, model_validator

from grouptune.core.errors import InputError
from grouptune.core.fields import Code, Count, LocalPath, NonNegative, Seconds, Section, Text, is_address
from grouptune.core.redaction import HIDDEN
from grouptune.rewards.settings import OnFailure
from grouptune.usercode.threads import TimeLimit

VARIABLE = re.compile(r"\$\{(\w+)\}")
HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")


class ToolSettings(Section):
    """A tool that is given with a JSON schema of its own."""

    model_config = ConfigDict(serialize_by_alias=True)

    use: Code
    """The function that runs the tool, as `"file.py:function"`."""
    given_schema: LocalPath | dict[str, Any] = Field(alias="schema")
    """What the model is shown of the tool: its name, description and parameters, as a table or a JSON file."""


class EnvironmentSettings(Section):
    """The environment and the tools with which a policy holds conversations of many turns."""

    use: Code | None = None
    """The environment: `"file.py:Class"`, the built-in `"consulting"`, or the address of an OpenEnv server."""
    kwargs: dict[str, Any] = {}
    """Arguments for the environment's class. Each episode gets its own copy of their lists and tables."""
    tools: list[Code | ToolSettings] = []
    """Functions that the policy may call, each as `"file.py:function"` or as `{ use = ..., schema = ... }`."""
    response_template: Text | dict[str, Any] | None = None
    """How to read tool calls: the name of a format, or a template for transformers' `parse_response`. Without this
    key, the format is found from the chat template."""
    trl_tools: bool = False
    """Treat tools as TRL does: show each one's docstring as its schema, with a `"return"` key and in place of the
    row's, and do not run the calls of the last turn."""
    max_turns: Count = 8
    """The most turns that the policy may take. Each has up to `sampling.max_tokens`."""
    max_tokens: Count | None = None
    """The most tokens after the prompt, observations included. The model's context is always a limit too."""
    timeout: Seconds = 60.0
    """The seconds that one call of the environment or of a tool may take."""
    on_failure: OnFailure = "worst"
    """What an episode scores if the environment fails after the policy has acted. `"worst"` is the batch's worst
    score and no better than 0, a number is the environment's reward, and `"unscored"` leaves the episode out."""
    max_outage: NonNegative = 300.0
    """The seconds for which a run waits for an environment that is down, before it saves and stops."""
    threads: bool = True
    """Run each episode's calls in a thread of its own. Turn it off for code that uses signals or global state: plain
    functions then run one at a time in the main thread, with no time limit."""
    eval_episodes: Annotated[int, Field(gt=0, le=100_000)] | None = None
    """How many seeds to evaluate on, in a recipe without `data.train`."""
    eval_seed: Annotated[int, Field(ge=0, le=500_000)] = 0
    """The first seed of the evaluation."""
    action_field: Text | None = None
    """For OpenEnv: the action's field that gets a turn's text. Without this key, a turn must be a JSON object."""
    observation: Text | None = None
    """For OpenEnv: a template of the observation's fields, such as `"{text}"`. Without this key, the policy sees all
    but `metadata`, as JSON."""
    image_fields: list[Text] = []
    """For OpenEnv: the observation's fields that hold a picture or a list of them, each in base64, as a data URL or as
    rows of pixels. They are shown before the text. Data URLs in a field `images` are shown without this key."""
    headers: dict[str, str] = Field({}, repr=False)
    """For OpenEnv: HTTP headers to send. `${NAME}` in a value stands for that environment variable."""

    @property
    def time_limit(self) -> TimeLimit:
        return TimeLimit(self.timeout, "environment.timeout")

    def filled_headers(self) -> dict[str, str]:
        """Return the headers to send, with each ${NAME} replaced by that environment variable."""
        filled = {}
        for name, given in self.headers.items():
            key = f"environment.headers.{name}"
            if given == HIDDEN:
                raise InputError(f"{key} is not saved with a run. Give it again, or as ${{NAME}} of a variable")
            if unset := [variable for variable in VARIABLE.findall(given) if not os.environ.get(variable)]:
                raise InputError(f"{key} needs the environment variable {unset[0]}, which is not set")
            filled[name] = VARIABLE.sub(lambda found: os.environ[found[1]].strip(), given).strip()
            if not re.fullmatch(r"[ -~]+", filled[name]):  # the client's own complaint would quote the value
                raise InputError(f"{key} must be one line of ASCII text")
        return filled

    @field_validator("headers", mode="before")
    @classmethod
    def _check_headers(cls, headers: Any) -> Any:
        """Refuse malformed headers without quoting them, as pydantic's own message would."""
        if not isinstance(headers, dict) or not all(
            HEADER_NAME.fullmatch(str(name)) and isinstance(value, str) for name, value in headers.items()
        ):
            raise ValueError('give a table of names and texts, as in { Authorization = "Bearer ${NAME}" }')
        return headers

    @field_serializer("headers")
    def _hide_values(self, headers: dict[str, str]) -> dict[str, str]:
        """Hide each header's value when the settings are saved, unless it only names an environment variable."""
        safe = rf"(?i:bearer |basic |token )?{VARIABLE.pattern}"
        return {name: value if re.fullmatch(safe, value) else HIDDEN for name, value in headers.items()}

    @model_validator(mode="after")
    def _check_use_and_tools(self) -> Self:
        if self.use is None and not self.tools:
            raise ValueError("name an environment with 'use', or give 'tools'")
        if (self.action_field or self.observation or self.image_fields or self.headers) and not is_address(self.use):
            raise ValueError(
                "headers, image_fields, action_field and observation are for an OpenEnv server, "
                "which 'use' names by its address"
            )
        if self.kwargs and (self.use is None or is_address(self.use)):
            raise ValueError("kwargs are for the class that 'use' names. For a server, give them to `grouptune serve`")
        if self.use is None and not isinstance(self.on_failure, str):
            raise ValueError("a number for on_failure is the reward of an environment, and 'use' names none")
        functions = [tool.use if isinstance(tool, ToolSettings) else tool for tool in self.tools]
        if bare := [function for function in functions if isinstance(function, str) and ".py:" not in function]:
            raise ValueError(f'name a tool as "file.py:function", not {bare[0]!r}')
        return self
