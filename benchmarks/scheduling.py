"""Runs the CUDA sampler's host code against a simulated GPU. docs/reference/devices.md has the method and the results.

`host` measures how long the device would stand idle for each decode step. `memory` counts the work that a full KV
cache costs. The scheduler, the tree, the attention tables and the tokenizer are real, and the kernels are left out.
"""

import argparse
import gc
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"  # before the kernels are defined

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config
from triton.runtime.interpreter import InterpretedFunction
from workloads import MODEL

from grouptune.backends.cuda.backend import cuda_backend
from grouptune.backends.cuda.cards import Card
from grouptune.backends.cuda.runtime import CudaRuntime
from grouptune.backends.protocol import Draws
from grouptune.data.chat.codec import Codec
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import sample
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.engine.sampling.tree_sampler import TreeSampler
from grouptune.models.head import Head
from grouptune.models.policy import Policy
from grouptune.models.tree_model import TreeModel

STEP = 2e-3  # seconds that a decode step takes on the device: the fast end of what an H100 should need
LAUNCHES = 0.15e-3  # seconds of the host's for a step's launches of the graph and the draw, which are left out here
STOP, GROUP_SIZE, PROMPT_TOKENS = "</answer>", 8, 100
# Qwen3-1.7B with every width divided by this, so that the cache and the logits take that share of their true bytes.
SCALE = 128
TAKEN_BYTES = 3.4e9 + 2.8e9 + 1e9  # the weights, their merged copy, and the adapter with CUDA's own memory
VOCABULARY = 151936 // SCALE


class SimulatedGpu(CudaRuntime):
    """Keeps the time of one queue of decode steps beside the host's, which is this thread's CPU time and its waits."""

    def __init__(self, total_bytes: float) -> None:
        super().__init__(torch.device("cpu"))
        self.backend = cuda_backend(self, torch.bfloat16, Card(90, 227 * 1024, 132))
        vars(self.backend.kernels).update(linear=self.linear, draw_tokens=self.draw_tokens)
        vars(self.backend.capture).update(record=self.record)
        self.free_bytes = total_bytes - TAKEN_BYTES
        self._cache_bytes: dict[int, int] = {}
        self._logits, self._zeros = torch.zeros(128, VOCABULARY), torch.zeros(128)
        self.reset()

    def reset(self) -> None:
        self.steps = self.peak_bytes = 0
        self.idle = self.waited = self._queue_ends = 0.0
        self._added = -time.thread_time()

    def now(self) -> float:
        return time.thread_time() + self.waited + self._added

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return self._queue_step

    def download(self, tensor: Tensor) -> Callable[[], Any]:
        arrival = self._queue_ends

        def wait() -> Any:
            self.waited += max(0.0, arrival - self.now())
            return tensor.numpy()

        return wait

    def linear(self, inputs: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor:
        return self._logits[: len(inputs)]  # only the head comes here

    def draw_tokens(
        self, logits: Tensor, temperature: float, candidates: Any, rows: Tensor, noise: Tensor, _: Any
    ) -> Draws:
        return Draws(noise, self._zeros[: len(rows)], self._zeros[: len(rows)])  # the "noise" is the next token

    def free_memory(self) -> int:
        return int(self.free_bytes / SCALE) - sum(self._cache_bytes.values())

    def resize_cache(self, cache: Tensor, rows: int) -> Tensor:
        new_bytes = rows * cache.shape[1:].numel() * cache.itemsize
        self.peak_bytes = max(self.peak_bytes, sum(self._cache_bytes.values()) + new_bytes)
        self._cache_bytes[id(cache)], start = new_bytes, time.thread_time()
        resized = super().resize_cache(cache, rows)
        self._added -= time.thread_time() - start  # a GPU would do this copy
        return resized

    def _queue_step(self) -> None:
        self._added += LAUNCHES
        now = self.now()
        self.idle += max(0.0, now - self._queue_ends) if self.steps else 0.0
        self.steps, self._queue_ends = self.steps + 1, max(now, self._queue_ends) + STEP


class Simulation:
    """A sampler on the simulated GPU, whose answers are passages of this project's manual."""

    def __init__(self, total_bytes: float) -> None:
        self.gpu, self.codec = SimulatedGpu(total_bytes), Codec(AutoTokenizer.from_pretrained(MODEL), frozenset())
        shape = {"hidden_size": 2048 // SCALE, "head_dim": 1024 // SCALE, "intermediate_size": 6144 // SCALE}
        layers = {"num_hidden_layers": 28, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = Qwen3Config(vocab_size=len(self.codec.tokenizer), **shape, **layers)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self._sampler = TreeSampler(TreeModel(Policy(model, self.gpu.backend, Head.of(model, VOCABULARY))))
        pages = sorted((Path(__file__).parents[1] / "docs" / "guide").glob("*.md"))
        self._text = self.codec.tokenizer.encode(
            " ".join(page.read_text() for page in pages).replace(STOP, ""), verbose=False
        )
        self.run(1, 2, [])  # captures the steps
        gc.collect()  # the garbage of start-up

    def run(self, answers: int, max_tokens: int, strings: Sequence[str], stop_every: int = 0) -> int:
        """Sample answers in groups at most 128 at a time, and return how many tokens they have."""
        ids, stop, rng = torch.tensor(self._text), self.codec.tokenizer.encode(f" {STOP} "), random.Random(0)
        for start in range(0, len(ids) - len(stop), stop_every) if stop_every else ():
            ids[start : start + len(stop)] = torch.tensor(stop)
        prompts = [tuple(rng.sample(range(VOCABULARY), PROMPT_TOKENS)) for _ in range(-(-answers // GROUP_SIZE))]
        keys = rng.sample(range(len(ids)), answers)
        requests = [Request(prompts[number // GROUP_SIZE], max_tokens, key) for number, key in enumerate(keys)]
        self.gpu.reset()
        rules = StopRules(frozenset(), strings, self.codec.decode)
        with mock.patch("grouptune.engine.sampling.bursts.draw_noise", lambda key, at, _: ids[(key + at) % len(ids)]):
            episodes = sample(self._sampler, requests, Distribution(), rules, 128)
            self.seconds = self.gpu.now()
        return sum(len(episode.loss_positions) for episode in episodes)


def report_host_time(simulation: Simulation, repeats: int) -> None:
    print(f"Milliseconds a decode step, at 128 rows and {STEP * 1e3:g} ms on the device (median of {repeats})\n")
    print("| Answers | Host's work | Device idle between steps | Idle in the whole call |\n| --- | --- | --- | --- |")
    cases = {
        "128 of 1,024 tokens": (128, 1024, []),
        "The same, with a stop string": (128, 1024, [STOP]),
        "128 of 256 tokens, with a stop string": (128, 256, [STOP]),
        "512 that reach the string after 1 to 500 tokens": (512, 1024, [STOP], 500),
    }
    for name, case in cases.items():
        runs, gpu = [], simulation.gpu
        for _ in range(repeats):
            simulation.run(*case)
            seconds = simulation.seconds - gpu.waited, gpu.idle, simulation.seconds - gpu.steps * STEP
            runs.append([1e3 * each / gpu.steps for each in seconds])
        print(f"| {name} |", " | ".join(f"{median(column):.3f}" for column in zip(*runs, strict=True)), "|", flush=True)


def report_memory(simulation: Simulation) -> None:
    print(f"Tokens for Qwen3-1.7B with {simulation.gpu.free_bytes / 1e9:.1f} GB free\n")
    print("| Answers of 2,048 tokens | Kept | Decoded | Prefilled | Steps | Peak cache |\n" + "| --- " * 6 + "|")
    for answers in (64, 128):
        with counted_tokens() as counts:
            kept = simulation.run(answers, 2048, [])
        figures = " | ".join(f"{each:,}" for each in (kept, counts["decode"], counts["compute"], simulation.gpu.steps))
        print(f"| {answers} | {figures} | {simulation.gpu.peak_bytes * SCALE / 1e9:.1f} GB |", flush=True)


@contextmanager
def counted_tokens() -> Iterator[Counter[str]]:
    """Count the tokens that the runner computes in bursts ("decode") and in other passes ("compute")."""
    counts = Counter[str]()

    def counting(name: str) -> Callable[..., None]:
        def method(runner: ModelRunner, runs: Any, *rest: Any) -> None:
            counts[name] += sum(run.new_count for run in runs)
            own(runner, runs, *rest)

        own = getattr(ModelRunner, name)
        return method

    with mock.patch.multiple(ModelRunner, decode=counting("decode"), compute=counting("compute")):
        yield counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["host", "memory"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)  # so that this thread's CPU time is all of the host's work
    with mock.patch.object(InterpretedFunction, "run", lambda *_, **__: None):  # noqa: PT008 (a Mock keeps calls)
        if options.what == "host":
            report_host_time(Simulation(80e9), options.repeats)
        else:
            report_memory(Simulation(24e9))


if __name__ == "__main__":
    main()
