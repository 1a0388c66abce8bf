"""Episodes of the consulting environment in which each action is a random legal one."""

from grouptune.envs.baselines import play, random_policy
from grouptune.envs.protocol import FIRST_TRAINING_SEED


def conversations(episodes: int = 128) -> list[dict[str, object]]:
    seeds = range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + episodes)  # no held-out scenario has one of these
    return [{"messages": play(seed, random_policy(seed))[0]} for seed in seeds]
