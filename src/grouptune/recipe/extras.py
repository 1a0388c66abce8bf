"""Settings that only a TRL script makes. They travel with its recipe, but are no keys of one."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, le=1)]


class Extras(BaseModel):
    """The names and defaults are TRL's, except for the last five."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    cast_lm_head_to_fp32: bool = False
    neftune_noise_alpha: Annotated[float, Field(ge=0)] = 0.0
    label_smoothing_factor: Share = 0.0

    sync_ref_model: bool = False
    ref_model_mixup_alpha: Share = 0.6
    ref_model_sync_steps: Annotated[int, Field(gt=0)] = 512

    top_entropy_quantile: Share = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2

    is_script: bool = False  # as in TRL, a last turn's tool calls are not run, and prompts ignore a `tools` column
    uses_dft: bool = False  # SFT weighs each token's loss by its probability
    evaluates_loss: bool = False  # GRPO reports its loss on the held-out groups
    rollout: Callable[..., Mapping[str, Any]] | None = None  # writes the answers, as in methods/grpo/own_rollouts.py

    @property
    def has_entropy_bonus(self) -> bool:
        return bool(self.entropy_coef) or self.use_adaptive_entropy
