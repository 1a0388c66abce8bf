"""Measure what `model.quantization = "int8"` costs in accuracy. See docs/reference/benchmarks.md."""

import argparse
import tempfile

import torch
from workloads import LORA_RANK, MODEL, WORKLOADS, rows

import grouptune

PROMPTS, ANSWERS, ANSWER_TOKENS = 4, 4, 48


def held_out_loss(options: argparse.Namespace, quantization: str | None) -> float:
    """Train `sft-lora` at a learning rate at which it learns, and return the loss on the rows that come next."""
    workload = WORKLOADS["sft-lora"]
    chats, trained = rows("sft-lora", options.steps + options.held_out), options.steps * workload.prompts_per_step
    data = {"train": chats[:trained], "eval": chats[trained:][: options.held_out], "max_length": workload.max_length}
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "method": "sft",
            "output_dir": folder,
            "model": {"name": options.model, "quantization": quantization},
            "adapter": {"rank": LORA_RANK},
            "data": data,
            "optimizer": {"learning_rate": 1e-3},
            "run": {"steps": options.steps, "prompts_per_step": workload.prompts_per_step},
        }
        return [row["eval_loss"] for row in grouptune.train(recipe).log_history if "eval_loss" in row][-1]


def disagreement(options: argparse.Namespace, quantization: str | None) -> float:
    """Return the mean gap between the sampler's and the scorer's log-prob of a token, in nats."""
    engine = grouptune.Engine(options.model, quantization=quantization, adapter={"rank": LORA_RANK})
    prompts = [row["prompt"] for row in rows("long", PROMPTS)[:PROMPTS]]
    episodes = [episode for group in engine.sample(prompts, n=ANSWERS, max_tokens=ANSWER_TOKENS) for episode in group]
    sampled = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
    return (sampled - torch.cat(engine.logprobs(episodes)).cpu()).abs().mean().item()


def main() -> None:
    measures = {"loss": held_out_loss, "agreement": disagreement}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--held-out", type=int, default=50, help="rows")
    options = parser.parse_args()
    for quantization in (None, "int8"):
        print(f"{quantization or 'unrounded'}: {measures[options.measure](options, quantization):.4f}", flush=True)


if __name__ == "__main__":
    main()
