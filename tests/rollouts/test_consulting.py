from itertools import product
from statistics import fmean

import pytest

from grouptune.envs.baselines import expert_policy, fixed_policy, play, random_policy
from grouptune.rollouts.environments.consulting import ACTIONS, Consulting, scenario


def test_an_engagement_by_hand():
    seed = next(seed for seed in range(999) if (scenario(seed).budget, scenario(seed).deadline) == (70, 14))
    wrong = next(action for action in ("survey", "audit") if action != scenario(seed).method)
    environment = Consulting()
    environment.reset(seed, {})
    actions = ["analyse", f" {scenario(seed).specialist.upper()}.", wrong, "analyse", "review", "present"]
    observations, rewards, done = zip(*map(environment.step, actions), strict=True)
    assert (observations[0], observations[-1]) == ("No research yet.", "Presented. 0k, -2 days left.")
    totals = {name: sum(reward[name] for reward in rewards) for name in rewards[0]}
    assert totals == pytest.approx({"order": 0.15, "quality": 0.2, "budget": 0.15, "time": 0})
    assert done == (False,) * 5 + (True,)


@pytest.mark.parametrize("seed", [0, 1])
def test_no_sequence_beats_the_expert(seed):
    endings = product(ACTIONS, repeat=3)
    best = max(play(seed, [*start, *end])[1] for end in endings for start in product(list(ACTIONS)[:6], repeat=2))
    assert play(seed, expert_policy(seed))[1] == pytest.approx(best)


def test_the_brief_matters_and_held_out_scenarios_are_new():
    means = [
        fmean(play(seed, policy(seed))[1] for seed in range(100))
        for policy in (random_policy, fixed_policy, expert_policy)
    ]
    assert means[0] + 0.25 < means[1] < means[2] - 0.3
    training = {scenario(1_000_000 + seed).brief for seed in range(5000)}
    assert training.isdisjoint(scenario(seed).brief for seed in range(5000))
