"""The keys of [distillation], and the declarations of its two variants."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from grouptune.core.fields import SecondModel, Section
from grouptune.methods.spec import SUPERVISED_RATES, MethodSpec, keys_of


class DistillationSettings(Section):
    """The teacher, and how the student is compared with it."""

    teacher: SecondModel = None
    """The model to learn from: a hub id, a model folder or an earlier run. Distillation requires it."""
    answers: Literal["sampled", "given"] = "sampled"
    """Whether the student writes the answers on which the two are compared, or the rows give them as in SFT."""
    beta: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The teacher's share of the mixture in the generalised Jensen-Shannon loss. 0 gives KL(teacher || student), and 1
    gives KL(student || teacher)."""
    stop_at_teacher_end: bool = True
    """End the student's answers at the teacher's end tokens as well as its own, and save them as its stop tokens."""


SAMPLED = MethodSpec(
    name="distill",
    implementation="grouptune.methods.distillation.method:SampledDistillation",
    rows="prompts",
    table="distillation",
    settings=DistillationSettings,
    learning_rates=SUPERVISED_RATES,
    when={"answers": "sampled"},
    second_model="distillation.teacher",
    required=["distillation.teacher"],
)
GIVEN = replace(
    SAMPLED,
    implementation="grouptune.methods.distillation.method:GivenDistillation",
    rows="answers",
    keys=keys_of("distillation", DistillationSettings) | {"sampling.temperature"},
    when={"answers": "given"},
)
METHODS = [SAMPLED, GIVEN]
