"""Offers TRL's trainers, configs and helpers on grouptune's loop. docs/guide/switching.md lists what differs."""

import sys

from grouptune.trl import rewards
from grouptune.trl.cli.arguments import (
    DatasetConfig,
    DatasetMixtureConfig,
    ModelConfig,
    ScriptArguments,
    get_dataset,
    get_kbit_device_map,
    get_peft_config,
    get_quantization_config,
    init_zero_verbose,
)
from grouptune.trl.cli.parser import TrlParser
from grouptune.trl.configs.classes import (
    DistillationConfig,
    DPOConfig,
    GRPOConfig,
    KTOConfig,
    RewardConfig,
    RLOOConfig,
    SFTConfig,
)
from grouptune.trl.data_utils import (
    apply_chat_template,
    extract_prompt,
    is_conversational,
    is_conversational_from_value,
    maybe_apply_chat_template,
    maybe_convert_to_chatml,
    maybe_extract_prompt,
    maybe_unpair_preference_dataset,
    unpair_preference_dataset,
)
from grouptune.trl.doctor import DoctorCallback
from grouptune.trl.run.models import clone_chat_template
from grouptune.trl.trainers.preference import DPOTrainer, KTOTrainer, RewardTrainer
from grouptune.trl.trainers.sampling import DistillationTrainer, GRPOTrainer, RLOOTrainer
from grouptune.trl.trainers.sft import SFTTrainer
from grouptune.trl.trainers.user_functions import generate_rollout_completions

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DatasetConfig",
    "DatasetMixtureConfig",
    "DistillationConfig",
    "DistillationTrainer",
    "DoctorCallback",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "ModelConfig",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
    "ScriptArguments",
    "TrlParser",
    "apply_chat_template",
    "clone_chat_template",
    "extract_prompt",
    "generate_rollout_completions",
    "get_dataset",
    "get_kbit_device_map",
    "get_peft_config",
    "get_quantization_config",
    "init_zero_verbose",
    "is_conversational",
    "is_conversational_from_value",
    "maybe_apply_chat_template",
    "maybe_convert_to_chatml",
    "maybe_extract_prompt",
    "maybe_unpair_preference_dataset",
    "unpair_preference_dataset",
]

# Scripts also import these names from TRL's inner modules, so each of those paths leads here.
_METHODS = [name.removesuffix("Trainer").lower() for name in __all__ if name.endswith("Trainer")]
_INNER_MODULES = [
    *("chat_template_utils", "models", "scripts", "scripts.utils", "trainer", "trainer.utils", "trainer.model_config"),
    *(f"trainer.{method}_{part}" for method in _METHODS for part in ("config", "trainer")),
    *("experimental", "experimental.openenv", *(f"experimental.{method}" for method in _METHODS)),
]
sys.modules.update({f"{__name__}.{path}": sys.modules[__name__] for path in _INNER_MODULES})
for _name in ("accuracy_rewards", "format_rewards", "other_rewards"):
    setattr(rewards, _name, sys.modules.setdefault(f"{rewards.__name__}.{_name}", rewards))
