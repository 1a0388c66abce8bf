"""Defines the keys of a recipe's [run] table."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from grouptune.core.fields import Count, Epochs, Section, Size, Steps, Text

DEFAULT_PROJECT = "grouptune"


class RunSettings(Section):
    """Says how long a run trains, when it logs, evaluates and saves, and how it uses memory."""

    steps: Steps | None = None
    """The number of optimizer steps to train for. Give this or `epochs`; with neither, the run takes one epoch."""
    epochs: Epochs | None = None
    """The number of passes over the training rows. It may be a fraction."""
    prompts_per_step: Size = 8
    """The number of rows in one step, over all workers together. The last step of an epoch may have fewer."""
    save_every: Count | Literal["epoch"] = 50
    """The number of steps between checkpoints, or `"epoch"`. The last step is always saved."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints to keep. The best one by `keep_best` is kept as well."""
    eval_every: Count | Literal["epoch"] | None = None
    """The number of steps between evaluations, or `"epoch"`. A run always evaluates at its start and its end."""
    log_every: Count = 1
    """The number of steps whose metrics are averaged into one row of the log."""
    keep_best: Text | None = None
    """A held-out metric, such as `"eval_reward"`, whose best step becomes the final model.
    Lower is better if the name ends in `loss`."""
    print_samples: Annotated[int, Field(ge=0)] = 0
    """How many sampled answers to print with each row of the log. Above 0, trackers also get the answers."""
    report_to: list[Text] | Text = []
    """The trackers that get the log, such as `"tensorboard"` or `"wandb"`."""
    project: Text = DEFAULT_PROJECT
    """The trackers' project, which MLflow calls an experiment."""
    stop_on: list[str] = []
    """The codes of the doctor's findings that end the run early, such as `"saturated"`."""
    diagnostics: bool = False
    """Log more metrics, at the cost of more passes through the model."""
    baselines: bool = True
    """In the last evaluation, compare the model with baselines that ignore the input. This calls the rewards again."""
    activation_checkpointing: bool = False
    """Compute each layer's activations again in the backward pass, which saves memory and costs time."""
    token_budget: Annotated[int, Field(gt=0, le=10**9)] | None = None
    """The most distinct tokens in one micro-batch. If it is not set, it is chosen from the free memory.
    Lower it to save memory; the update changes only by rounding."""
    shard: bool | Literal["auto"] = "auto"
    """Split the model and the optimizer over the workers. `"auto"` does so if they would not fit on each."""

    @model_validator(mode="after")
    def _check_steps_or_epochs(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self
