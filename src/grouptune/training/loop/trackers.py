"""Sends a run's log to trackers such as TensorBoard or Weights & Biases, through transformers' own callbacks."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers
from transformers.integrations import (
    INTEGRATION_TO_CALLBACK,
    CometCallback,
    MLflowCallback,
    SwanLabCallback,
    TensorBoardCallback,
    TrackioCallback,
    WandbCallback,
    get_reporting_integration_callbacks,
)
from transformers.utils.generic import flatten_dict

from grouptune.core.errors import InputError, first_line, suggestion
from grouptune.core.files import to_json
from grouptune.core.redaction import redacted, without_secrets
from grouptune.core.samples import SavedGroup
from grouptune.core.state import TrainerState
from grouptune.recipe.settings import Recipe
from grouptune.report.terminal import describe_samples
from grouptune.training.settings import DEFAULT_PROJECT

log = logging.getLogger(__name__)

TENSORBOARD_FOLDER = "tensorboard"
# Only Trackio's callback reads the project from its arguments. The others read these variables.
PROJECT_VARIABLES = ("WANDB_PROJECT", "COMET_PROJECT_NAME", "CLEARML_PROJECT", "SWANLAB_PROJECT")
# These may have to be a path, on Databricks and on Neptune, so they never get the default project.
PATH_VARIABLES = ("MLFLOW_EXPERIMENT_NAME", "NEPTUNE_PROJECT")


@dataclass
class _Arguments(transformers.TrainingArguments):
    """Replaces TrainingArguments for the trackers' callbacks, so that they record the recipe's keys."""

    recipe: dict[str, Any] = field(default_factory=dict)
    # Trackio would make a public Space, and then a public copy of it, with the run's prompts and answers.
    hub_private_repo: bool = True
    trackio_static_space_id: bool = False

    def __post_init__(self) -> None:
        """Skip transformers' set-up of a device and a process group, which the run has already done."""

    def to_dict(self) -> dict[str, Any]:
        return dict(self.recipe)

    to_sanitized_dict = to_dict


def tracker_callbacks(recipe: Recipe) -> list[transformers.TrainerCallback]:
    """Make the callbacks that `run.report_to` names. Raise InputError if a tracker is unknown or not installed."""
    wanted = recipe.run.report_to
    names = [name for name in ([wanted] if isinstance(wanted, str) else wanted) if name != "none"]
    for name in names:
        if name not in (*INTEGRATION_TO_CALLBACK, "all"):
            raise InputError(
                f"run.report_to: there is no tracker {name!r}. {suggestion(name, INTEGRATION_TO_CALLBACK)}"
            )
    try:
        kinds = get_reporting_integration_callbacks("all" if "all" in names else names)
        return [kind() for kind in dict.fromkeys(kinds)]
    except (RuntimeError, ImportError, ValueError) as error:
        raise InputError(f"run.report_to: {first_line(error)}") from None


class Trackers:
    """Passes the events of a recipe's run on to the trackers. Only the first worker has any."""

    def __init__(self, recipe: Recipe, callbacks: Sequence[transformers.TrainerCallback], model: Any) -> None:
        self._callbacks, self._model, run = list(callbacks), model, Path(recipe.output_dir)
        self._sends_samples = recipe.run.print_samples > 0
        settings = redacted(without_secrets(json.loads(to_json(recipe.model_dump()))))
        for level in (settings, *settings["tasks"]):
            level["rewards"] = {str(number): reward for number, reward in enumerate(level["rewards"])}
        settings["tasks"] = {task["name"]: task for task in settings["tasks"]}
        self._arguments = _Arguments(
            output_dir=str(run), run_name=run.name, project=recipe.run.project, recipe=flatten_dict(settings)
        )
        self._state, self._control = transformers.TrainerState(), transformers.TrainerControl()
        self._is_running = False
        self._variables = _naming_variables(recipe.run.project, run.name) if callbacks else {}
        for callback in callbacks:
            if isinstance(callback, TensorBoardCallback):  # one folder, so that a resumed run extends its curves
                callback.logging_dir = str(
                    Path(callback.logging_dir, run.name) if callback.logging_dir else run / TENSORBOARD_FOLDER
                )

    @contextmanager
    def open(self) -> Iterator[None]:
        """Name the trackers' runs, and end them however the block ends, so that the next run gets its own."""
        with ExitStack() as ending:
            ending.callback(
                os.environ.update, {name: os.environ[name] for name in self._variables if name in os.environ}
            )
            for name, value in self._variables.items():
                os.environ[name] = value
                ending.callback(os.environ.pop, name, None)
            self._each(lambda callback: _end_run_later(callback, ending))
            try:
                yield
            finally:
                if self._is_running:
                    self._announce("train_end")

    def on(self, event: str, state: TrainerState, **details: Any) -> None:
        """Pass one of the training loop's events on to every tracker."""
        vars(self._state).update(vars(state))
        if event == "train_begin":
            self._announce("init_end")
            self._announce(event)
            self._is_running = True
        elif event == "samples" and self._sends_samples:
            self._each(lambda callback: send_samples(callback, details["groups"], state.global_step))
        elif event == "log":
            self._announce(event, logs={name: value for name, value in details["logs"].items() if name != "step"})
        elif event not in ("samples", "checkpoint", "train_end"):
            self._announce(event, **details)

    def _announce(self, event: str, **details: Any) -> None:
        given = self._arguments, self._state, self._control
        self._each(lambda callback: getattr(callback, f"on_{event}")(*given, model=self._model, **details))

    def _each(self, call: Callable[[Any], Any]) -> None:
        for callback in list(self._callbacks):
            try:
                call(callback)
            except Exception as error:  # each tracker's client has errors of its own
                problem = f"run.report_to: {type(callback).__name__.removesuffix('Callback')}: {first_line(error)}"
                if not self._is_running:
                    raise InputError(problem) from error
                log.warning(f"{problem}. The run goes on without this tracker, and its own log is whole.")
                self._callbacks.remove(callback)


def _naming_variables(project: str, run: str) -> dict[str, str]:
    """Return the environment variables that give trackers the names of the project and the run.

    A project that the recipe names replaces the user's variables. The defaults only fill those that are not set.
    """
    defaults = dict.fromkeys(PROJECT_VARIABLES, project) | {"CLEARML_TASK": run}
    chosen = dict.fromkeys(PROJECT_VARIABLES + PATH_VARIABLES, project) if project != DEFAULT_PROJECT else {}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | chosen


def _end_run_later(callback: Any, ending: ExitStack) -> None:
    """Close a tracker's run when training ends, which its callback does not. A run that the user began stays open."""
    if isinstance(callback, WandbCallback) and (client := import_module("wandb")).run is None:
        ending.callback(client.finish)
    elif isinstance(callback, CometCallback) and (client := import_module("comet_ml")).get_running_experiment() is None:
        ending.callback(client.end)
    elif isinstance(callback, SwanLabCallback) and (client := import_module("swanlab")).get_run() is None:
        ending.callback(lambda: client.get_run() and client.finish())


def send_samples(callback: Any, groups: Sequence[SavedGroup], step: int, each: int | None = None) -> None:
    """Send the first `each` answers of each group to the tracker that `callback` has started, if it takes text."""
    rows = [
        {
            "step": step,
            "prompt": group.prompt if isinstance(group.prompt, str) else to_json(group.prompt),
            "completion": answer.text,
            **answer.rewards,
            **redacted(answer.extra),
            "reward": answer.reward,
        }
        for group in groups
        for answer in group.answers[:each]
    ]
    if isinstance(callback, WandbCallback | TrackioCallback):
        client = import_module("wandb" if isinstance(callback, WandbCallback) else "trackio")
        columns = list(dict.fromkeys(name for row in rows for name in row))
        table = client.Table(columns=columns, data=[[row.get(key) for key in columns] for row in rows])
        client.log({"completions": table})
    elif isinstance(callback, MLflowCallback):  # its log_table reads the run, which races with the metrics' writer
        import_module("mlflow").log_dict(json.loads(to_json(rows)), f"completions/{step:06d}.json")
    elif isinstance(callback, TensorBoardCallback) and callback.tb_writer:
        # Indented, because TensorBoard reads Markdown.
        text = "\n".join(f"    {line}" for line in describe_samples(groups, len(rows)).split("\n"))
        callback.tb_writer.add_text("completions", text, step)
