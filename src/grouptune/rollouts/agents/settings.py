"""The settings in a recipe's [agent] table."""

from typing import Any, Literal, Self

from pydantic import model_validator

from grouptune.core.fields import Code, Count, LocalPath, NonNegative, Seconds, Section, Text
from grouptune.rewards.settings import OnFailure
from grouptune.usercode.threads import TimeLimit


class AgentSettings(Section):
    """Your own agent, which plays each episode by calling the model at an OpenAI-compatible address."""

    use: Code | None = None
    """The agent as `"file.py:function"`. It is called as `function(row, base_url, api_key)`, and may be async."""
    command: list[str] = []
    """The agent as a program and its arguments, which no shell reads. It gets the row as JSON on standard input, and
    the variables `OPENAI_BASE_URL` and `OPENAI_API_KEY`."""
    folder: LocalPath | None = None
    """The folder in which `command` runs. Without this key, it is the recipe's."""
    output: Literal["reward", "text"] | None = None
    """What the agent must give: a reward, or its final text for `[[rewards]]` to score. Without this key, it is the
    reward if the run has no other. A function may return a reward in either case."""
    response_template: Text | dict[str, Any] | None = None
    """How to read tool calls, as for `environment.response_template`."""
    max_turns: Count = 32
    """The most calls that the agent may make in an episode. Each answer has up to `sampling.max_tokens`."""
    timeout: Seconds = 120.0
    """The seconds that the agent may take until its next call, or its end. Waiting for the model does not count."""
    on_failure: OnFailure = "worst"
    """What an episode scores if the agent raises or hangs after the policy has answered. `"worst"` is the batch's worst
    score and no better than 0, a number is the agent's reward, and `"unscored"` leaves the episode out."""
    max_outage: NonNegative = 300.0
    """The seconds for which a run waits while the agent fails on every episode, before it saves and stops."""

    @property
    def time_limit(self) -> TimeLimit:
        return TimeLimit(self.timeout, "agent.timeout")

    @model_validator(mode="before")
    @classmethod
    def _complete_command(cls, table: Any) -> Any:
        if not isinstance(table, dict) or not table.get("command"):
            return table
        if isinstance(table["command"], str):
            raise ValueError('write the command as a list of the program and its arguments, as in ["node", "agent.js"]')
        return {"folder": ".", **table}

    @model_validator(mode="after")
    def _check_use_and_command(self) -> Self:
        if (self.use is None) == (not self.command):
            raise ValueError("give either a function as 'use', or a program as 'command'")
        if self.folder and not self.command:
            raise ValueError("folder is for an agent that is a 'command'")
        if isinstance(self.use, str) and ".py:" not in self.use:
            raise ValueError(f'name the agent as "file.py:function", not {self.use!r}')
        return self
