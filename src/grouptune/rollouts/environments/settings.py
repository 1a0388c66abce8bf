"""The keys of [environment]."""

import os
import re
from typing import Annotated, Any, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from grouptune.core.errors import InputError
from grouptune.core.fields import Code, Count, NonNegative, Seconds, Section, Text, is_address
from grouptune.core.redaction import HIDDEN

VARIABLE = re.compile(r"\$\{(\w+)\}")
HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")


class EnvironmentSettings(Section):
    use: Code | None = None
    kwargs: dict[str, Any] = {}
    tools: list[Code] = []
    response_template: Text | dict[str, Any] | None = None
    max_turns: Count = 8
    max_tokens: Count | None = None
    timeout: Seconds = 60.0
    max_outage: NonNegative = 300.0
    threads: bool = True
    eval_episodes: Annotated[int, Field(gt=0, le=100_000)] | None = None
    eval_seed: Annotated[int, Field(ge=0, le=500_000)] = 0
    action_field: Text | None = None
    observation: Text | None = None
    headers: dict[str, str] = Field({}, repr=False)

    def filled_headers(self) -> dict[str, str]:
        """The headers to send, with each ${NAME} replaced by that environment variable."""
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
        """pydantic's own complaint would quote the value."""
        if not isinstance(headers, dict) or not all(
            HEADER_NAME.fullmatch(str(name)) and isinstance(value, str) for name, value in headers.items()
        ):
            raise ValueError('give a table of names and texts, as in { Authorization = "Bearer ${NAME}" }')
        return headers

    @field_serializer("headers")
    def _hide_values(self, headers: dict[str, str]) -> dict[str, str]:
        """Any value may be a secret, so only the name of a variable is ever written."""
        safe = rf"(?i:bearer |basic |token )?{VARIABLE.pattern}"
        return {name: value if re.fullmatch(safe, value) else HIDDEN for name, value in headers.items()}

    @model_validator(mode="after")
    def _check_use_and_tools(self) -> Self:
        if self.use is None and not self.tools:
            raise ValueError("name an environment with 'use', or give 'tools'")
        if (self.action_field or self.observation or self.headers) and not is_address(self.use):
            raise ValueError(
                "headers, action_field and observation are for an OpenEnv server, which 'use' names by its address"
            )
        if self.kwargs and (self.use is None or is_address(self.use)):
            raise ValueError("kwargs are for the class that 'use' names. For a server, give them to `grouptune serve`")
        if bare := [tool for tool in self.tools if isinstance(tool, str) and ".py:" not in tool]:
            raise ValueError(f'name a tool as "file.py:function", not {bare[0]!r}')
        return self
