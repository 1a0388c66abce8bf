"""The keys of [distillation]."""

from typing import Annotated, Literal

from pydantic import Field

from grouptune.core.fields import (
    SecondModel,
    Section,
)


class DistillationSettings(Section):
    teacher: SecondModel = None
    answers: Literal["sampled", "given"] = "sampled"
    beta: Annotated[float, Field(ge=0, le=1)] = 1.0
