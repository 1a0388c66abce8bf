"""Experiment trackers, such as TensorBoard or Weights & Biases, reached through transformers' own callbacks."""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from transformers.integrations import (
    INTEGRATION_TO_CALLBACK,
    MLflowCallback,
    TensorBoardCallback,
    TrackioCallback,
    WandbCallback,
    get_reporting_integration_callbacks,
)
from transformers.utils.generic import flatten_dict

from grouptune.core.errors import InputError, first_line, suggestion
from grouptune.core.files import to_json
from grouptune.core.redaction import redacted
from grouptune.core.samples import SavedGroup
from grouptune.core.state import TrainerState
from grouptune.recipe.settings import Recipe
from grouptune.report.terminal import describe_samples

log = logging.getLogger(__name__)

TENSORBOARD_FOLDER = "tensorboard"


@dataclass
class _Arguments(transformers.TrainingArguments):
    """What the callbacks expect. They record the recipe's keys in place of options that the run does not have."""

    recipe: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """transformers' own would choose a device and start a process group, which the run has done."""

    def to_dict(self) -> dict[str, Any]:
        return dict(self.recipe)

    to_sanitized_dict = to_dict


def tracker_callbacks(recipe: Recipe) -> list[transformers.TrainerCallback]:
    """The callbacks of `run.report_to`, not yet started. Raises InputError if one is unknown or not installed."""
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
        settings = redacted(json.loads(to_json(recipe.model_dump())))
        settings["rewards"] = {str(number): reward for number, reward in enumerate(settings["rewards"])}
        self._arguments = _Arguments(
            output_dir=str(run), run_name=run.name, project=recipe.run.project, recipe=flatten_dict(settings)
        )
        self._state, self._control = transformers.TrainerState(), transformers.TrainerControl()
        self._is_running = False
        for callback in callbacks:
            if isinstance(callback, TensorBoardCallback):  # one folder, so that a resumed run goes on in its curves
                callback.logging_dir = str(
                    Path(callback.logging_dir, run.name) if callback.logging_dir else run / TENSORBOARD_FOLDER
                )

    @contextmanager
    def open(self) -> Iterator[None]:
        """End the trackers' runs however the block ends, so that the next recipe or run of a sweep gets its own."""
        has_wandb = any(isinstance(callback, WandbCallback) for callback in self._callbacks)
        starts_wandb = has_wandb and sys.modules["wandb"].run is None
        try:
            yield
        finally:
            if self._is_running:
                self._announce("train_end")
            if starts_wandb:  # its callback leaves that to the script
                sys.modules["wandb"].finish()

    def on(self, event: str, state: TrainerState, **details: Any) -> None:
        """Handle an event of `Host.on`."""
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


def send_samples(callback: Any, groups: Sequence[SavedGroup], step: int, each: int | None = None) -> None:
    """Send the first `each` answers of each group to the tracker that `callback` has started, if it takes text."""
    rows = [
        {
            "step": step,
            "prompt": group.prompt if isinstance(group.prompt, str) else to_json(group.prompt),
            "completion": answer.text,
            **answer.rewards,
            **answer.extra,
            "reward": answer.reward,
        }
        for group in groups
        for answer in group.answers[:each]
    ]
    if isinstance(callback, WandbCallback | TrackioCallback):
        client, columns = sys.modules["wandb" if isinstance(callback, WandbCallback) else "trackio"], list(rows[0])
        table = client.Table(columns=columns, data=[[row.get(key) for key in columns] for row in rows])
        client.log({"completions": table})
    elif isinstance(callback, MLflowCallback):  # its log_table reads the run, which races with the metrics' writer
        sys.modules["mlflow"].log_dict(json.loads(to_json(rows)), f"completions/{step:06d}.json")
    elif isinstance(callback, TensorBoardCallback) and callback.tb_writer:
        # Indented, because TensorBoard reads Markdown.
        text = "\n".join(f"    {line}" for line in describe_samples(groups, len(rows)).split("\n"))
        callback.tb_writer.add_text("completions", text, step)
