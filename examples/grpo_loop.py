"""GRPO as a loop of your own: teach SmolLM2-135M-Instruct to pick the largest of four numbers."""

import random
import re
import sys

import torch

import grouptune

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, PROMPTS_PER_STEP, GROUP_SIZE, HELD_OUT = 30, 12, 8, 200


def chat(numbers):
    question = f"Which of these numbers is the largest? {', '.join(map(str, numbers))}"
    return [{"role": "user", "content": question}, {"role": "assistant", "content": "The largest number is"}]


def play(engine, rows, **sampling):
    """Sample answers to the rows, and return them with a reward of 1 for each right one."""
    groups = engine.sample(map(chat, rows), max_tokens=4, **sampling)
    rewards = [
        [re.findall(r"\d+", e.text) == [str(max(row))] for e in group] for row, group in zip(rows, groups, strict=True)
    ]
    return [episode for group in groups for episode in group], torch.tensor(rewards, dtype=torch.float64)


def train_step(engine, rows):
    episodes, rewards = play(engine, rows, n=GROUP_SIZE)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten().tolist()
    tokens = sum(len(episode.loss_tokens) for episode in episodes)
    if kept := [index for index, advantage in enumerate(advantages) if advantage]:  # a tied group has no gradient
        batch, weights = [episodes[index] for index in kept], [advantages[index] / tokens for index in kept]
        engine.forward_backward(batch, lambda logprobs, index: -weights[index] * logprobs.sum(), per_episode=True)
    return rewards.mean().item(), engine.step()["grad_norm"]


if __name__ == "__main__":
    rng = random.Random(0)
    rows = list({frozenset(row): row for row in (rng.sample(range(10, 100), 4) for _ in range(1000))}.values())
    held_out, rows = rows[:HELD_OUT], rows[HELD_OUT:]
    engine = grouptune.Engine(MODEL, optimizer={"learning_rate": 2e-5, "schedule": "linear"}, steps=STEPS)
    print(f"held-out accuracy before: {play(engine, held_out, temperature=0)[1].mean():.1%}")
    for step in range(STEPS):
        reward, norm = train_step(engine, rows[step * PROMPTS_PER_STEP :][:PROMPTS_PER_STEP])
        print(f"step {step + 1}: reward {reward:.2f}, gradient norm {norm:.2f}")
    print(f"held-out accuracy after: {play(engine, held_out, temperature=0)[1].mean():.1%}")
