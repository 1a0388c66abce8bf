"""The top level of a recipe, and the checks that span several of its tables."""

from operator import attrgetter
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, create_model, field_validator, model_validator

from grouptune.core.errors import InputError, suggestion
from grouptune.core.fields import LocalPath, Section
from grouptune.core.image_settings import ImageSettings
from grouptune.core.tasks import SOLE_TASK, naming_task
from grouptune.data.settings import DataRequest, DataSettings
from grouptune.engine.settings import OptimizerSettings
from grouptune.methods.distillation.settings import DistillationSettings
from grouptune.methods.grpo.settings import ObjectiveSettings
from grouptune.methods.preference.settings import PreferenceSettings
from grouptune.methods.settings import METHODS, MethodSpec
from grouptune.models.settings import AdapterSettings, ModelSettings
from grouptune.recipe.task_settings import CHOICE, OWN_KEYS, TaskSettings
from grouptune.rewards.settings import RewardSettings
from grouptune.rollouts.agents.settings import AgentSettings
from grouptune.rollouts.environments.settings import EnvironmentSettings
from grouptune.rollouts.settings import SamplingSettings
from grouptune.training.settings import RunSettings


def _known_method(name: str) -> str:
    if name not in (names := [spec.name for spec in METHODS]):
        raise ValueError(f"there is no method {name!r:.80}. {suggestion(name, names)}")
    return name


class Recipe(Section):
    """All the settings of one run, checked and with their defaults filled in. Each package owns one table."""

    method: Annotated[str, AfterValidator(_known_method)] = "grpo"
    """The way to train: `"grpo"`, `"rloo"`, `"sft"`, `"dpo"`, `"kto"`, `"reward"` or `"distill"`."""
    output_dir: LocalPath
    """The folder for the run's log, checkpoints and final model. A stopped run in it is resumed."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides the order of rows, the sampled answers and dropout."""
    model: ModelSettings
    adapter: AdapterSettings | None = None
    """With an `[adapter]` table, even an empty one, LoRA is trained in place of the model's weights."""
    tasks: list[TaskSettings] = []
    """Write one `[[tasks]]` table for each task of a [mixture](../guide/mixtures.md)."""
    data: DataSettings = DataSettings()
    environment: EnvironmentSettings | None = None
    """With an `[environment]` table, the model acts over several turns, or calls tools."""
    agent: AgentSettings | None = None
    """With an `[agent]` table, your own agent plays each episode, and calls the model as it would call OpenAI's."""
    images: ImageSettings = ImageSettings()
    sampling: SamplingSettings = SamplingSettings()
    rewards: list[RewardSettings] = []
    """Write one `[[rewards]]` table for each reward. An answer's total is their weighted sum."""
    objective: ObjectiveSettings = ObjectiveSettings()
    preference: PreferenceSettings = PreferenceSettings()
    distillation: DistillationSettings = DistillationSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    run: RunSettings = RunSettings()

    @property
    def by_task(self) -> dict[str, Self]:
        """Each task as a recipe without [[tasks]], by name. Code that reads rows or rewards takes one of these."""
        own = {task.name: self.changed(tasks=[], **task.tables(self.sampling, self.images)) for task in self.tasks}
        return own or {SOLE_TASK: self}

    def only_task(self) -> Self:
        """Return the recipe of the one task, for a command that cannot take a mixture."""
        if len(recipes := self.by_task) > 1:
            raise InputError(f"the recipe has several tasks. Choose one with {CHOICE}=NAME: {', '.join(recipes)}")
        return next(iter(recipes.values()))

    @property
    def data_seed(self) -> int:
        """The seed for the order of rows, which is `data.seed` if that is set, and otherwise `seed`."""
        return self.seed if self.data.seed is None else self.data.seed

    @property
    def data_request(self) -> DataRequest:
        """Return what the data package needs to know of this recipe in order to load and check its rows."""
        environment, spec = self.environment, self.method_spec
        rewards = self.rewards if spec.samples or self.has_held_out else []  # SFT uses them on held-out rows
        columns = [name for reward in rewards for name in (reward.gold_column, *reward.field_columns)]
        return DataRequest(
            self.data,
            self.images,
            self.data_seed,
            spec.rows,
            reward_columns=tuple(filter(None, columns)),
            has_own_code=spec.samples and any(callable(r.use) or ".py:" in r.use or r.use == "judge" for r in rewards),
            has_environment=self.has_own_episodes,
            has_rewards=bool(rewards) or spec.samples,
            has_score_head=spec.head == "score",
            episodes=(
                self.run.prompts_per_step if environment and self.data.train is None else 0,
                (environment and environment.eval_episodes) or 0,
            ),
        )

    @property
    def has_own_episodes(self) -> bool:
        """Whether an environment or an agent makes the prompts of the rows, and may give a reward."""
        return bool(self.agent or (self.environment and self.environment.use))

    @property
    def has_held_out(self) -> bool:
        """Whether the recipe asks for held-out rows or episodes to evaluate on, in any of its tasks."""
        if self.tasks:
            return any(task.has_held_out for task in self.by_task.values())
        generated = self.environment and self.environment.eval_episodes
        return self.data.eval is not None or self.data.hold_out is not None or bool(generated)

    @property
    def agent_settings(self) -> AgentSettings | None:
        """The [agent] table with its `output` decided: the reward if the method needs one and has no other."""
        if not self.agent or self.agent.output:
            return self.agent
        return self.agent.changed(output="reward" if self.method_spec.needs_rewards and not self.rewards else "text")

    @property
    def method_spec(self) -> MethodSpec:
        """Return the declaration of the recipe's method, which says what that method reads and needs."""
        named = (spec for spec in METHODS if spec.name == self.method)
        return next(spec for spec in named if spec.when.items() <= vars(getattr(self, spec.table)).items())

    @field_validator("data", mode="before")
    @classmethod
    def _check_one_data_table(cls, data: Any) -> Any:
        if isinstance(data, list) and len(data) > 1 and isinstance(data[0], dict):
            raise ValueError(
                "[[data]] appears more than once. To train on several sources, use [[tasks]], "
                "or list the files in data.train"
            )
        return data

    @model_validator(mode="after")
    def _set_default_rate(self) -> Self:
        rate = self.method_spec.learning_rates[self.adapter is not None]
        vars(self)["optimizer"] = self.optimizer.or_rate(rate)  # a recipe is frozen to everything else
        return self

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        if self.tasks:
            self._check_mixture()
        for name, task in self.by_task.items():
            with naming_task(name):
                task._check_data_source()
                task._check_agent()
                task._check_task_settings()
        return self

    def _check_mixture(self) -> None:
        for key in OWN_KEYS:
            table, _, name = key.rpartition(".")
            if getattr(getattr(self, table) if table else self, name, None) not in (None, []):
                raise ValueError(f"{key} stands outside [[tasks]], where no task reads it. Move it into a task")
        names = [task.name.casefold() for task in self.tasks]  # some file systems ignore case
        if twice := [task.name for task in self.tasks if names.count(task.name.casefold()) > 1]:
            raise ValueError(f"two tasks are named {twice[0]!r}")
        if any(task.data.drop_last for task in self.tasks):
            raise ValueError("data.drop_last does nothing in a mixture, all of whose steps are full")

    def _check_data_source(self) -> None:
        environment = self.environment
        if "train" in self.data.model_fields_set:
            if environment and environment.eval_episodes:
                raise InputError(
                    "environment.eval_episodes is for a recipe without rows; set data.eval or data.hold_out"
                )
        elif not environment or environment.use is None:
            raise InputError("the key 'data.train' is missing")
        elif not self.run.steps or self.data.hold_out:
            raise InputError("without data.train there are no rows to count epochs in or to hold out; set run.steps")

    def _check_agent(self) -> None:
        if not self.agent:
            return
        if not self.method_spec.samples:
            raise InputError('[agent] is for a method that samples answers, such as method = "grpo"')
        others = {"[environment]": self.environment, "data.prompt": self.data.prompt}
        if clash := [name for name, own in (others | {"sampling.rollout": self.sampling.rollout}).items() if own]:
            raise InputError(f"an agent writes its own prompts and runs its own tools, so leave out {clash[0]}")
        if self.agent.output == "text" and self.method_spec.needs_rewards and not self.rewards:
            raise InputError('with agent.output = "text", a [[rewards]] table must score that text')

    def _check_task_settings(self) -> None:
        if self.environment and not self.method_spec.samples:
            raise InputError('[environment] is for method = "grpo"')
        if self.method_spec.needs_rewards and not self.rewards and not self.has_own_episodes:
            raise InputError(f"{self.method.upper()} needs at least one [[rewards]] table, an environment or an agent")
        if not self.images.boxes and any(reward.use in ("iou", "detection") for reward in self.rewards):
            raise InputError("the rewards iou and detection need images.boxes, the column of the gold boxes")
        if self.images.boxes and not self.images.box_format:  # a task may set one, and the recipe the other
            raise InputError("images.boxes needs images.box_format")

    @model_validator(mode="after")
    def _check_method_settings(self) -> Self:
        if self.method_spec.needs_rewards and self.sampling.group_size < 2:
            raise ValueError("sampling.group_size: an answer is weighed against its group, which needs at least 2")
        if missing := [key for key in self.method_spec.required if attrgetter(key)(self) is None]:
            raise ValueError(f"the key {missing[0]!r} is missing")
        if self.optimizer.tower_learning_rate and self.images.tower == "frozen":
            raise ValueError('optimizer.tower_learning_rate needs images.tower = "trained"')
        if self.run.keep_best and not self.has_held_out:
            raise ValueError("run.keep_best needs held-out rows; set data.eval or data.hold_out")
        return self


# Add a field for each method's own table of settings, so that a new method needs no edit here.
_TABLES: dict[str, Any] = {
    spec.table: (spec.settings, spec.settings()) for spec in METHODS if spec.table not in Recipe.model_fields
}
Recipe = create_model("Recipe", __base__=Recipe, __doc__=Recipe.__doc__, __module__=__name__, **_TABLES)  # type: ignore[misc]
