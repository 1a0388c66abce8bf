"""The interface that an environment implements, and the seed at which its training scenarios begin."""

from grouptune.rollouts.environments.protocol import FIRST_TRAINING_SEED, Environment

__all__ = ["FIRST_TRAINING_SEED", "Environment"]
