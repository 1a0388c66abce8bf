"""Decoding alone, beside llama.cpp with the same weights and precision. docs/reference/benchmarks.md has the method."""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM
from workloads import MODEL

from grouptune.backends.choice import choose_backend
from grouptune.data.chat.codec import Codec
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution, random_key
from grouptune.engine.sampling.protocol import Sampler, sample
from grouptune.engine.sampling.tree_sampler import TreeSampler
from grouptune.export.gguf_file import write_gguf
from grouptune.models.head import Head
from grouptune.models.loading.pretrained import load_info
from grouptune.models.policy import Policy
from grouptune.models.tree_model import TreeModel
from grouptune.models.weights import MasterWeights

PROMPT_TOKENS, ANSWER_TOKENS = 128, 32
TRIAL_TOKENS = 4  # for choosing among the peer's settings
SEQUENCES = (8, 32, 128)
TEMPERATURE = 100.0  # so that no two answers begin alike, and nothing is shared but the prompt
PEER = "llama-batched-bench"


def peer_speed(program: str, file: Path, sequences: int, options: list[str], tokens: int = ANSWER_TOKENS) -> float:
    sizes = f"-npp {PROMPT_TOKENS} -ntg {tokens} -npl {sequences} -c {PROMPT_TOKENS + sequences * tokens}"
    common = f"-t {torch.get_num_threads()} -pps -kvu --output-format jsonl"  # -pps shares the prompt
    command = [program, "-m", file, *sizes.split(), *common.split(), *options]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return next(json.loads(line)["speed_tg"] for line in output.splitlines() if line.startswith("{"))


def own_speed(sampler: Sampler, sequences: int) -> float:
    """Tokens a second after the prompt. Unlike the peer's figure, this includes drawing them."""

    def seconds(tokens: int) -> float:
        requests = [Request(tuple(range(1000, 1000 + PROMPT_TOKENS)), tokens, random_key(n)) for n in range(sequences)]
        start = time.perf_counter()
        sample(sampler, requests, Distribution(TEMPERATURE), StopRules(frozenset()), sequences)
        return time.perf_counter() - start

    seconds(3)  # captures the step
    prefill = seconds(1)  # the first token is drawn from the prompt's pass
    return sequences * ANSWER_TOKENS / (seconds(1 + ANSWER_TOKENS) - prefill)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    backend = choose_backend(torch.device("cpu"), options.dtype)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    MasterWeights(model, backend.dtype)
    sampler = TreeSampler(TreeModel(Policy(model, backend, Head.of(model, None))))
    if not (program := shutil.which(os.environ.get("LLAMA_BATCHED_BENCH", PEER))):
        print(f"{PEER} is not on the PATH or in LLAMA_BATCHED_BENCH, so only grouptune is timed. conda-forge has it.")
    cache = "f32" if backend.dtype == torch.float32 else "bf16"
    # Its default cache, fp16, is narrower than ours in fp32. It gets whichever setting is fastest all the same.
    settings = [["-fa", flash, "-ctk", kind, "-ctv", kind] for flash in ("on", "off") for kind in (cache, "f16")]

    print(f"\nDecoding on the {backend.name}, in tokens a second: the median of {options.repeats} runs\n")
    print("| Sequences | grouptune | llama.cpp | Its fastest setting |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        info, file = load_info(MODEL), Path(folder) / "model.gguf"
        write_gguf(file, model, backend.dtype, Codec(info.tokenizer, info.stop_ids), {})
        for sequences in SEQUENCES:
            ours, theirs = median(own_speed(sampler, sequences) for _ in range(options.repeats)), " | "
            if program:
                best = max(settings, key=lambda setting: peer_speed(program, file, sequences, setting, TRIAL_TOKENS))
                speed = median(peer_speed(program, file, sequences, best) for _ in range(options.repeats))
                theirs = f"{speed:.0f} | `{' '.join(best)}`"
            print(f"| {sequences} | {ours:.0f} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
