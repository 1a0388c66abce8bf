"""The settings of a run that the doctor and the report need, and that a log does not hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from grouptune.core.tasks import task_setting
from grouptune.runs.record import stored_tasks


@dataclass(frozen=True)
class KnownSettings:
    """What is known of how a run was set up. For the log of another trainer, most fields are empty."""

    max_tokens: int | None = None
    beta: float | None = None
    dtype: str = "auto"
    reward_weights: Mapping[str, float] = field(default_factory=dict)  # by the name that each reward has in the log
    reward_uses: Mapping[str, str] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)  # by dotted key; a reward's keys are under its name
    digests: Mapping[str, str] = field(default_factory=dict)  # of the rows of data.train and data.eval
    is_trial: bool = False  # the few steps of `check`, which change no weight and save nothing
    tasks: Mapping[str, "KnownSettings"] = field(default_factory=dict)  # of a mixture, by name

    @classmethod
    def of_recipe(cls, recipe: Mapping[str, Any], digests: Mapping[str, str] | None = None) -> Self:
        """Take the settings from a recipe in the form in which a run saves it, with all defaults filled in."""
        rewards: dict[str, Any] = {}
        for reward in recipe["rewards"]:  # named as in rewards/registry.py
            name = base = reward["name"] or reward["use"].rpartition(":")[2].removeprefix("<function ").strip(">")
            copy = 1
            while name in rewards:
                copy += 1
                name = f"{base}_{copy}"
            rewards[name] = reward
        dotted: dict[str, Any] = {"rewards": list(rewards)}
        for name, value in (dict(recipe) | {f"rewards.{name}": keys for name, keys in rewards.items()}).items():
            if isinstance(value, dict):  # the table's own entry tells a run that has it from one that does not
                dotted |= {name: True} | {f"{name}.{key}": item for key, item in value.items()}
            elif name not in ("rewards", "tasks", "output_dir"):
                dotted[name] = value
        digests, tasks = {key: str(digest) for key, digest in (digests or {}).items()}, {}
        for task, alone in zip(recipe.get("tasks", ()), stored_tasks(recipe).values(), strict=False):
            prefix = task_setting(task["name"], "")
            own_digests = {key.removeprefix(prefix): digests[key] for key in digests if key.startswith(prefix)}
            own = tasks[task["name"]] = cls.of_recipe(alone, own_digests)
            dotted |= {prefix + key: value for key, value in own.recipe.items() if key.partition(".")[0] in task}
            dotted[f"{prefix}weight"] = task["weight"]
        return cls(
            max_tokens=int(dotted["sampling.max_tokens"]),
            beta=float(dotted["objective.beta"]),
            dtype=str(dotted["model.dtype"]),
            reward_weights={name: float(reward["weight"]) for name, reward in rewards.items()},
            reward_uses={name: str(reward["use"]) for name, reward in rewards.items()},
            recipe=dotted,
            digests=digests,
            tasks=tasks,
        )

    def weight(self, reward: str) -> float:
        """Return the weight of the reward function with this name, or 1 if it is not known."""
        return self.reward_weights.get(reward, 1)


UNKNOWN = KnownSettings()
