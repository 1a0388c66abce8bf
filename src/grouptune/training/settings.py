"""The keys of [run]."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from grouptune.core.fields import (
    Count,
    Epochs,
    Section,
    Size,
    Steps,
    Text,
)


class RunSettings(Section):
    steps: Steps | None = None
    epochs: Epochs | None = None
    prompts_per_step: Size = 8
    save_every: Count | Literal["epoch"] = 50
    keep_checkpoints: Count = 2
    eval_every: Count | Literal["epoch"] | None = None
    log_every: Count = 1
    keep_best: Text | None = None
    print_samples: Annotated[int, Field(ge=0)] = 0
    report_to: list[Text] | Text = []
    project: Text = "grouptune"
    stop_on: list[str] = []
    diagnostics: bool = False
    activation_checkpointing: bool = False
    token_budget: Annotated[int, Field(gt=0, le=10**9)] | None = None
    shard: bool | Literal["auto"] = "auto"

    @model_validator(mode="after")
    def _check_steps_or_epochs(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self
