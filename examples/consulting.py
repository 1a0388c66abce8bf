"""Warm-start a model on random play, train it with GRPO, and set it beside the baselines on held-out scenarios."""

import math
import sys
import time
from importlib.resources import files
from pathlib import Path
from statistics import fmean, stdev

import grouptune
from grouptune.envs.baselines import expert_policy, fixed_policy, play, random_policy

ROOT = Path(__file__).resolve().parent.parent
RUNS = ROOT / "runs"
STARTER = Path(str(files("grouptune.recipe"))) / "starters" / "consulting"
TEST_SEEDS = range(100)


def main() -> None:
    start, warm_start, run = time.monotonic(), RUNS / "consulting-sft", RUNS / "consulting"
    grouptune.train(STARTER / "consulting-sft.toml", f"output_dir={warm_start}")
    grouptune.train(STARTER / "consulting.toml", f"model.name={warm_start}", f"output_dir={run}", *sys.argv[1:])

    for name, policy in (("Random", random_policy), ("Best fixed sequence", fixed_policy), ("Expert", expert_policy)):
        rewards = [play(seed, policy(seed))[1] for seed in TEST_SEEDS]
        print(f"{name}: {fmean(rewards):.3f} ± {stdev(rewards) / math.sqrt(len(rewards)):.3f}")
    test = f"environment.eval_episodes={len(TEST_SEEDS)}", f"environment.eval_seed={TEST_SEEDS[0]}"
    for name, model in (("After the warm start", warm_start), ("After GRPO", run)):
        scores = grouptune.evaluate(run, *test, f"model.name={model}")
        print(f"{name}: {scores['eval_reward']:.3f} ± {scores['eval_reward_stderr']:.3f}")
    print(f"{(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
