"""Collects how a run prompted and stopped its model, which an export must reproduce."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

from grouptune.core.episodes import Chat
from grouptune.core.samples import SHOWN_GROUPS
from grouptune.data.layouts.template import Template
from grouptune.models.loading.sources import Source
from grouptune.runs.record import SavedRun
from grouptune.runs.samples import SAMPLES_FOLDER


@dataclass(frozen=True)
class Usage:
    """Describes how a model was prompted and stopped in training. The defaults suit a model that no recipe trained."""

    is_chat: bool
    prompt: Chat = field(default_factory=list)  # its texts have {column} fields
    completion: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    stop: Sequence[str] = ()
    call_format: str | Mapping[str, Any] | None = None  # if the recipe sets one
    tools: Sequence[Any] = ()  # JSON schemas
    # Of a mixture, by name. The fields above then hold only what suits all tasks.
    tasks: Mapping[str, "Usage"] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, run: SavedRun | None, has_chat_template: bool) -> Self:
        """Describe the model in the folder `name` by the run that trained it, or by what an earlier export noted."""
        if run is None:
            return cls(has_chat_template, stop=Source(name).stop_texts())
        is_chat, tools = has_chat_template and not run.has_plain_prompts, _sampled_tools(run.path) or run.tools
        tasks = {task: cls._of_task(recipe, is_chat) for task, recipe in run.tasks.items()}
        first, *others = map(vars, tasks.values())
        shared = {key: value for key, value in first.items() if all(other[key] == value for other in others)}
        shared["stop"] = [text for text in first["stop"] if all(text in other["stop"] for other in others)]
        shared["call_format"] = next((own.call_format for own in tasks.values() if own.call_format), None)
        return replace(cls(**shared), tools=tools, tasks=tasks if others else {})

    @classmethod
    def _of_task(cls, recipe: Mapping[str, Any], is_chat: bool) -> Self:
        data, prompt = recipe["data"], recipe["data"]["prompt"]
        return cls(
            is_chat,
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or [],
            data["completion"],
            data["chat_template_kwargs"],
            recipe["sampling"]["stop"],
            (recipe.get("environment") or recipe.get("agent") or {}).get("response_template"),
        )

    @property
    def system(self) -> str | None:
        """The recipe's system message, or None if it has none or it differs between rows."""
        if not self.is_chat or not self.prompt or self.prompt[0]["role"] != "system":
            return None
        template = Template(self.prompt[0]["content"], "data.prompt")
        return None if template.columns else template.fill({})


def _sampled_tools(run: Path) -> list[Any]:
    """Return the schemas of the tools that a run's latest saved prompts all offered, an environment's included."""
    try:
        with max((run / SAMPLES_FOLDER).glob("*.jsonl")).open("rb") as lines:
            offers = [tools for line in islice(lines, SHOWN_GROUPS) if (tools := json.loads(line).get("tools"))]
    except (OSError, ValueError):  # the run sampled nothing, or its samples were deleted
        return []
    return [tool for tool in offers[0] if all(tool in offer for offer in offers)] if offers else []
