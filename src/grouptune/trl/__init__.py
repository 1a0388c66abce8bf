"""TRL's GRPO and SFT interface on grouptune's loop. docs/switching.md lists what differs."""

from grouptune.trl.configs import GRPOConfig, SFTConfig
from grouptune.trl.doctor import DoctorCallback
from grouptune.trl.trainers import GRPOTrainer, SFTTrainer

__all__ = ["DoctorCallback", "GRPOConfig", "GRPOTrainer", "SFTConfig", "SFTTrainer"]
