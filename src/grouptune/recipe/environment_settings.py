"""The keys of [environment]."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from grouptune.recipe.fields import LONGEST_WAIT, Code, Count, NonNegative, Section, Text, is_address


class EnvironmentSettings(Section):
    use: Code | None = None
    tools: list[Code] = []
    response_template: dict[str, Any] | None = None
    max_turns: Count = 8
    max_tokens: Count | None = None
    timeout: Annotated[float, Field(gt=0, le=LONGEST_WAIT)] = 60.0
    max_outage: NonNegative = 300.0
    threads: bool = True
    eval_episodes: Annotated[int, Field(gt=0, le=100_000)] | None = None
    eval_seed: Annotated[int, Field(ge=0, le=500_000)] = 0
    action_field: Text | None = None
    observation: Text | None = None

    @model_validator(mode="after")
    def _check_use_and_tools(self) -> Self:
        if self.use is None and not self.tools:
            raise ValueError("name an environment with 'use', or give 'tools'")
        if (self.action_field or self.observation) and not is_address(self.use):
            raise ValueError("action_field and observation are for an OpenEnv server, which 'use' names by its address")
        if bare := [tool for tool in self.tools if isinstance(tool, str) and ".py:" not in tool]:
            raise ValueError(f'name a tool as "file.py:function", not {bare[0]!r}')
        return self
