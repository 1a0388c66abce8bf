"""Warm-start a model on random play, train it with GRPO, and set it beside the baselines on held-out scenarios."""

import json
import math
import sys
import time
from pathlib import Path
from statistics import fmean, stdev

import grouptune
from grouptune.rollouts.environments.baselines import expert_policy, fixed_policy, play, random_policy
from grouptune.rollouts.environments.protocol import FIRST_TRAINING_SEED

ROOT = Path(__file__).resolve().parent.parent
WARM_START_EPISODES = 128
TEST_SEEDS = range(100)


def write_random_play(file: Path) -> None:
    seeds = range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + WARM_START_EPISODES)
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps({"messages": play(seed, random_policy(seed))[0]}) + "\n" for seed in seeds))


def main() -> None:
    start, recipe = time.monotonic(), ROOT / "recipes" / "consulting.toml"
    write_random_play(ROOT / "runs" / "consulting-random.jsonl")
    grouptune.train(recipe.with_stem("consulting-sft"))
    grouptune.train(recipe, *sys.argv[1:])

    for name, policy in (("Random", random_policy), ("Best fixed sequence", fixed_policy), ("Expert", expert_policy)):
        rewards = [play(seed, policy(seed))[1] for seed in TEST_SEEDS]
        print(f"{name}: {fmean(rewards):.3f} ± {stdev(rewards) / math.sqrt(len(rewards)):.3f}")
    test = f"environment.eval_episodes={len(TEST_SEEDS)}", f"environment.eval_seed={TEST_SEEDS[0]}"
    for name, model in (("After the warm start", "consulting-sft"), ("After GRPO", "consulting")):
        scores = grouptune.evaluate(recipe, *test, f"model.name=../runs/{model}")
        print(f"{name}: {scores['eval_reward']:.3f} ± {scores['eval_reward_stderr']:.3f}")
    print(f"{(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
