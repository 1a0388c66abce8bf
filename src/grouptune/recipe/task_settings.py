"""The keys of [[tasks]], and how a recipe's other tables and its overrides apply to the tasks."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from grouptune.core.errors import InputError, suggestion
from grouptune.core.fields import Count, Positive, Section, Text
from grouptune.core.image_settings import ImageSettings
from grouptune.data.settings import DataSettings
from grouptune.rewards.settings import RewardSettings
from grouptune.rollouts.agents.settings import AgentSettings
from grouptune.rollouts.environments.settings import EnvironmentSettings
from grouptune.rollouts.settings import SamplingSettings

OWN_KEYS = ("data.train", "data.eval", "rewards", "environment", "agent")  # which only a task may set, in a mixture
CHOICE = "task"  # the override that keeps one task of a mixture


def _task_name(name: str) -> str:
    if not re.fullmatch(r"[^\W\d][\w-]{0,39}", name):  # it is a part of keys and of files' names
        raise ValueError(f"a task's name is a letter and up to 39 more letters, digits, _ or -, not {name!r:.80}")
    return name


def _refuse_shared_keys(values: Any, own: type[Section], whole: type[Section], table: str) -> Any:
    for key in values if isinstance(values, Mapping) else ():
        if key in whole.model_fields and key not in own.model_fields:
            raise ValueError(f"{key} is the same for all tasks. Set it in the recipe's [{table}]")
    return values


class TaskSampling(Section):
    """The keys of [sampling] that a task may set for itself."""

    max_tokens: Count | None = None
    """The longest answer, or turn of a conversation."""
    stop: list[Text] = []
    """Strings that end an answer, beside those of [sampling]."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        return _refuse_shared_keys(values, cls, SamplingSettings, "sampling")


class TaskImages(Section):
    """The keys of [images] that a task may set for itself."""

    column: str | None = None
    """The column with the pictures."""
    boxes: Text | None = None
    """The column with the gold boxes."""
    box_format: Literal["xyxy", "xywh"] | None = None
    """How the gold boxes are written."""
    augment: list[Literal["horizontal_flip", "vertical_flip", "crop", "color"]] | None = None
    """Random changes to make to the training pictures."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        return _refuse_shared_keys(values, cls, ImageSettings, "images")


class TaskSettings(Section):
    """One task of a mixture, with its own rows and its own way of scoring answers."""

    name: Annotated[str, AfterValidator(_task_name)]
    """The task's name in the log, in overrides and in messages."""
    weight: Positive = 1.0
    """Steps draw rows from the tasks in proportion to their weights, however many rows each has."""
    data: DataSettings = DataSettings()
    """Any keys of `[data]`. The recipe's own `[data]` gives defaults for all tasks."""
    rewards: list[RewardSettings] = []
    """The task's rewards, each with the keys of `[[rewards]]`."""
    environment: EnvironmentSettings | None = None
    """The task's environment or tools, with the keys of `[environment]`."""
    agent: AgentSettings | None = None
    """The task's agent, with the keys of `[agent]`."""
    sampling: TaskSampling = TaskSampling()
    """`max_tokens`, in place of that in `[sampling]`, and `stop`, whose strings are added to those there."""
    images: TaskImages = TaskImages()
    """`column`, `boxes`, `box_format` and `augment`, in place of those in `[images]`."""

    @model_validator(mode="after")
    def _check_stop(self) -> Self:
        if self.agent and self.sampling.stop:
            raise ValueError("an agent sends its own stop strings with each call, so leave out sampling.stop")
        return self

    def tables(self, sampling: SamplingSettings, images: ImageSettings) -> dict[str, Any]:
        """Return the tables of a recipe that has this task alone, given the run's [sampling] and [images]."""
        own = {name: table for name, table in self if name not in ("name", "weight")}
        for name, shared in (("sampling", sampling), ("images", images)):
            own[name] = shared.changed(**own[name].model_dump(exclude_none=True))
        return own | {"sampling": own["sampling"].changed(stop=[*sampling.stop, *self.sampling.stop])}


def task_tables(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the tasks of a recipe that has not been checked yet. There are none if [[tasks]] is malformed."""
    tasks = values.get("tasks")
    return tasks if isinstance(tasks, list) and all(isinstance(task, dict) for task in tasks) else []


def hand_down_data(values: dict[str, Any]) -> None:
    """Move the keys of a mixture's [data] into each task's own data table, so that each of those is checked whole."""
    if not (tasks := task_tables(values)) or not isinstance(data := values.get("data"), dict):
        return
    for key in [key for key in data if f"data.{key}" not in OWN_KEYS]:
        value, takers = data.pop(key), [task["data"] for task in tasks if _can_use(task, f"data.{key}")]
        if not takers:
            raise InputError(f"data.{key} stands outside [[tasks]], and no task's rows can use it")
        for own in takers:
            own.setdefault(key, copy.copy(value))  # an override may change one task's


def chosen_places(values: Mapping[str, Any], name: Any) -> list[int]:
    """Return the place in [[tasks]] of the task that an override has chosen by name, or else of every task."""
    if name is not None and not task_tables(values):
        raise InputError(f"{CHOICE}={name} chooses one of a recipe's [[tasks]], and this recipe has none")
    return list(range(len(task_tables(values)))) if name is None else [_place(values, str(name))]


def override_targets(values: Mapping[str, Any], key: str, chosen: Sequence[int]) -> list[str]:
    """Return the dotted keys that an override sets. A key that names no task is for all the `chosen` ones."""
    (table, *rest), tasks = key.split("."), task_tables(values)
    if tasks and table == "tasks" and rest and not rest[0].isdigit():
        return [".".join([table, str(_place(values, rest[0])), *rest[1:]])]
    if tasks and table in ("sampling", "images") and rest:
        places = [n for n in chosen if isinstance(own := tasks[n].get(table), dict) and rest[0] in own]
        return [key, *(f"tasks.{place}.{key}" for place in places)]
    if not tasks or table not in ("data", *OWN_KEYS):
        return [key]
    places = [place for place in chosen if _can_use(tasks[place], key) or len(chosen) == 1]
    is_shared = table != "rewards" and rest and rest[0] not in ("train", "eval", "use", "command")
    if not places or not (is_shared or len(chosen) == 1):
        raise InputError(f"override {key!r}: say which task it is for, as in tasks.{tasks[0].get('name')}.{key}")
    return [f"tasks.{place}.{key}" for place in places]


def _can_use(task: Mapping[str, Any], key: str) -> bool:
    """Return whether a dotted key that is given for all tasks applies to this one."""
    table = task.get(key.partition(".")[0])
    return isinstance(table, dict) and not (key == "data.hold_out" and "eval" in table)


def _place(values: Mapping[str, Any], name: str) -> int:
    names = [str(task.get("name")) for task in task_tables(values)]
    if name not in names:
        raise InputError(f"there is no task {name!r:.80}. {suggestion(name, names)}")
    return names.index(name)
