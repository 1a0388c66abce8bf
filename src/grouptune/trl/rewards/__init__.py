"""The ready-made rewards of `trl.rewards`."""

from grouptune.trl.rewards.accuracy_rewards import accuracy_reward, get_cosine_scaled_reward, reasoning_accuracy_reward
from grouptune.trl.rewards.format_rewards import think_format_reward
from grouptune.trl.rewards.other_rewards import get_repetition_penalty_reward, get_soft_overlong_punishment

__all__ = [
    "accuracy_reward",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
]
