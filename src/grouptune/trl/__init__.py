"""Offers TRL's trainers, configs and helpers on grouptune's loop. docs/guide/switching.md lists what differs."""

import sys

from grouptune.trl import rewards
from grouptune.trl.cli.arguments import DatasetConfig as DatasetConfig
from grouptune.trl.cli.arguments import DatasetMixtureConfig as DatasetMixtureConfig
from grouptune.trl.cli.arguments import ModelConfig as ModelConfig
from grouptune.trl.cli.arguments import ScriptArguments as ScriptArguments
from grouptune.trl.cli.arguments import get_dataset as get_dataset
from grouptune.trl.cli.arguments import get_kbit_device_map as get_kbit_device_map
from grouptune.trl.cli.arguments import get_peft_config as get_peft_config
from grouptune.trl.cli.arguments import get_quantization_config as get_quantization_config
from grouptune.trl.cli.arguments import init_zero_verbose as init_zero_verbose
from grouptune.trl.cli.parser import TrlParser as TrlParser
from grouptune.trl.configs.classes import DistillationConfig as DistillationConfig
from grouptune.trl.configs.classes import DPOConfig as DPOConfig
from grouptune.trl.configs.classes import GRPOConfig as GRPOConfig
from grouptune.trl.configs.classes import KTOConfig as KTOConfig
from grouptune.trl.configs.classes import RewardConfig as RewardConfig
from grouptune.trl.configs.classes import RLOOConfig as RLOOConfig
from grouptune.trl.configs.classes import SFTConfig as SFTConfig
from grouptune.trl.data_utils import apply_chat_template as apply_chat_template
from grouptune.trl.data_utils import extract_prompt as extract_prompt
from grouptune.trl.data_utils import is_conversational as is_conversational
from grouptune.trl.data_utils import is_conversational_from_value as is_conversational_from_value
from grouptune.trl.data_utils import maybe_apply_chat_template as maybe_apply_chat_template
from grouptune.trl.data_utils import maybe_convert_to_chatml as maybe_convert_to_chatml
from grouptune.trl.data_utils import maybe_extract_prompt as maybe_extract_prompt
from grouptune.trl.data_utils import maybe_unpair_preference_dataset as maybe_unpair_preference_dataset
from grouptune.trl.data_utils import unpair_preference_dataset as unpair_preference_dataset
from grouptune.trl.doctor import DoctorCallback as DoctorCallback
from grouptune.trl.run.models import clone_chat_template as clone_chat_template
from grouptune.trl.trainers.preference import DPOTrainer as DPOTrainer
from grouptune.trl.trainers.preference import KTOTrainer as KTOTrainer
from grouptune.trl.trainers.preference import RewardTrainer as RewardTrainer
from grouptune.trl.trainers.sampling import DistillationTrainer as DistillationTrainer
from grouptune.trl.trainers.sampling import GRPOTrainer as GRPOTrainer
from grouptune.trl.trainers.sampling import RLOOTrainer as RLOOTrainer
from grouptune.trl.trainers.sft import SFTTrainer as SFTTrainer
from grouptune.trl.trainers.user_functions import generate_rollout_completions as generate_rollout_completions

__all__ = sorted(name for name, value in globals().items() if callable(value))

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
