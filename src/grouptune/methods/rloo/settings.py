"""The declaration of RLOO, which reads a part of [objective]."""

from grouptune.methods.grpo.settings import RLOO_ONLY, ObjectiveSettings
from grouptune.methods.spec import REFERENCE_SYNC_KEYS, MethodSpec

SHARED_WITH_GRPO = (
    *("beta", "mask_truncated", "passes", "minibatches", "epsilon", "epsilon_high"),
    *("sampler_correction", "sampler_weight_min", "sampler_weight_max"),
)

METHODS = [
    MethodSpec(
        name="rloo",
        implementation="grouptune.methods.rloo.method:Rloo",
        rows="prompts",
        table="objective",
        settings=ObjectiveSettings,
        keys={f"objective.{key}" for key in SHARED_WITH_GRPO} | RLOO_ONLY | REFERENCE_SYNC_KEYS,
        needs_rewards=True,
    )
]
