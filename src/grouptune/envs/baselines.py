"""Baseline policies for the consulting environment."""

import random
from collections.abc import Sequence
from functools import cache
from itertools import combinations, product
from statistics import fmean

from grouptune.core.episodes import Chat
from grouptune.rollouts.environments.consulting import MAX_ACTIONS, PROBLEMS, SOURCES, Consulting, scenario
from grouptune.rollouts.environments.protocol import FIRST_TRAINING_SEED

__all__ = ["expert_policy", "fixed_policy", "play", "random_policy"]

SEARCH_SCENARIOS = 300


def play(seed: int, actions: Sequence[str]) -> tuple[Chat, float]:
    """Play actions in the consulting scenario of `seed` until it ends, and return the chat and its total reward."""
    environment, chat, total = Consulting(), [], 0.0
    observation = environment.reset(seed, {})
    for action in actions:
        chat += [{"role": "user", "content": observation}, {"role": "assistant", "content": action}]
        observation, reward, done = environment.step(action)
        total += sum(reward.values())
        if done:
            break
    return chat, total


def random_policy(seed: int) -> list[str]:
    """Return a random legal action for each turn, chosen with no regard to the brief or its limits."""
    environment, rng, actions, done = Consulting(), random.Random(f"actions {seed}"), [], False
    environment.reset(seed, {})
    while not done:
        actions.append(rng.choice(environment.legal_actions()))
        done = environment.step(actions[-1])[2]
    return actions


def expert_policy(seed: int) -> list[str]:
    """Return the actions of an expert that knows what suits the brief, and reviews the work when that pays."""
    start = [scenario(seed).specialist, scenario(seed).method, "analyse"]
    return max([*start, "present"], [*start, "review", "present"], key=lambda actions: play(seed, actions)[1])


def fixed_policy(seed: int) -> list[str]:
    """Return the one sequence of actions that does best on average, whatever the scenario."""
    return _best_sequence()


@cache
def _best_sequence() -> list[str]:
    """Search for the fixed action sequence with the best mean reward on training scenarios.

    An action out of order only costs, so the search keeps the phases in order.
    """
    teams, methods = ([c for n in (1, 2, 3) for c in combinations(options, n)] for options in (PROBLEMS, SOURCES))
    endings = (["analyse", "present"], ["analyse", "review", "present"])
    plans = ([*team, *research, *ending][:MAX_ACTIONS] for team, research, ending in product(teams, methods, endings))
    seeds = range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + SEARCH_SCENARIOS)
    return max(plans, key=lambda plan: fmean(play(seed, plan)[1] for seed in seeds))
