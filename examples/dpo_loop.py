"""DPO as a loop of your own: teach SmolLM2-135M-Instruct to prefer the larger of two numbers."""

import random
import sys

import torch

import grouptune

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, PAIRS_PER_STEP, HELD_OUT, BETA = 20, 16, 100, 0.1


def encode(engine, pairs):
    """Return the chosen and the rejected episode of each pair in turn. Their shared question is computed once."""
    chats = [[{"role": "user", "content": f"Which is larger, {a} or {b}?"}] for a, b in pairs]
    answers = [[f"{pick(pair)} is larger." for pick in (max, min)] for pair in pairs]
    return [engine.encode(chat, text) for chat, texts in zip(chats, answers, strict=True) for text in texts]


def margins(logprobs):
    """Return how much likelier each chosen answer is than its rejected one, in nats."""
    sums = torch.stack([values.sum() for values in logprobs])
    return sums[0::2] - sums[1::2]


def train_step(engine, episodes):
    reference = margins(engine.logprobs(episodes, reference=True))
    loss = engine.forward_backward(
        episodes, lambda logprobs: -torch.nn.functional.logsigmoid(BETA * (margins(logprobs) - reference)).mean()
    )
    engine.step()
    return loss


if __name__ == "__main__":
    pairs = [(a, b) for a in range(10, 100) for b in range(10, a)]
    (rng := random.Random(0)).shuffle(pairs)
    pairs = [rng.sample(pair, 2) for pair in pairs]
    engine = grouptune.Engine(MODEL, optimizer={"learning_rate": 2e-5})
    held_out, pairs = encode(engine, pairs[:HELD_OUT]), pairs[HELD_OUT:]
    print(f"held-out accuracy before: {(margins(engine.logprobs(held_out)) > 0).float().mean():.1%}")
    for step in range(STEPS):
        loss = train_step(engine, encode(engine, pairs[step * PAIRS_PER_STEP :][:PAIRS_PER_STEP]))
        print(f"step {step + 1}: loss {loss:.4f}")
    print(f"held-out accuracy after: {(margins(engine.logprobs(held_out)) > 0).float().mean():.1%}")
