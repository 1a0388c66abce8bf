"""Times the GPU workloads beside TRL, and measures QLoRA's peak memory at 7B, on random models and with no network.

Each result is a line of three cells between tabs, which gpu_check.py puts in its table.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config
from workloads import GROUP_SIZE, LEARNING_RATE, random_reward

import grouptune
from grouptune.backends.choice import choose_backend, choose_device, choose_dtype

STEPS, RANK = 3, 16
FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {  # Qwen2.5's, and last the key heads and whether the head is tied
    "1.5B": (151936, 1536, 8960, 28, 12, 2, True),
    "7B": (152064, 3584, 18944, 28, 28, 4, False),
    "tiny": (512, 64, 128, 2, 4, 2, True),
}


@dataclass(frozen=True)
class Workload:
    shape: str
    prompt: int  # tokens
    answer: int
    prompts: int = 8
    quantization: str | None = None
    least_gain: float | None = None  # over TRL without vLLM
    least_bandwidth: float | None = None  # the share that decoding must reach


WORKLOADS = {
    "gpu-long": Workload("1.5B", 100, 1024, least_gain=3, least_bandwidth=0.5),
    "gpu-context": Workload("1.5B", 2000, 128, least_gain=6),
    "qlora-7b": Workload("7B", 100, 256, prompts=2, quantization="4bit"),
}


def save_model(folder: Path, shape: str) -> None:
    *sizes, key_heads, tied = SHAPES[shape]
    config = Qwen2Config(**dict(zip(FIELDS, sizes, strict=True)), num_key_value_heads=key_heads)
    config.tie_word_embeddings = tied
    with choose_device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    # Every id has a token, so the whole head is in use. A prompt of n letters has n tokens.
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    pieces += [f"w{number}" for number in range(config.vocab_size - len(pieces))]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>").save_pretrained(folder)


def rows(workload: Workload) -> list[dict[str, str]]:
    rng = random.Random(0)
    return [{"prompt": "".join(rng.choices("abcdefgh", k=workload.prompt))} for _ in range(STEPS * workload.prompts)]


def with_grouptune(model: Path, workload: Workload, output: Path) -> tuple[list[dict[str, float]], int]:
    recipe = {
        "output_dir": output,
        "model": {"name": model, "quantization": workload.quantization},
        "adapter": {"rank": RANK},
        "data": {"train": rows(workload), "shuffle": False},
        "sampling": {"group_size": GROUP_SIZE, "max_tokens": workload.answer},
        "rewards": [{"use": random_reward}],
        "optimizer": {"learning_rate": LEARNING_RATE},
        "run": {"steps": STEPS, "prompts_per_step": workload.prompts},
    }
    return grouptune.train(recipe).log_history[1:STEPS], choose_backend(choose_device()).runtime.peak_memory()


def with_trl(model: Path, workload: Workload, output: Path, use_vllm: bool) -> tuple[float, int]:
    from time_trl import GRPOConfig, GRPOTrainer, Stopwatch

    device, stopwatch = choose_device(), Stopwatch()
    dtype = choose_dtype("auto", device)
    config = GRPOConfig(
        str(output),
        model_init_kwargs={"dtype": dtype},
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=device.type == "cpu",
        use_vllm=use_vllm,
        vllm_mode="colocate",
        activation_checkpointing=False,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=workload.prompts * GROUP_SIZE // 2,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.answer,
        learning_rate=LEARNING_RATE,
        max_steps=2,  # a step of `gpu-long` takes it most of a minute
        save_strategy="no",
        disable_tqdm=True,
    )
    adapter = LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    data = Dataset.from_list(rows(workload))
    GRPOTrainer(str(model), random_reward, config, data, peft_config=adapter, callbacks=[stopwatch]).train()
    return median(stopwatch.step_times[1:]), choose_backend(device).runtime.peak_memory()


def bandwidth() -> float:
    """Measure how many bytes of its memory the device reads in a second."""
    backend = choose_backend(choose_device())
    block, times = torch.ones(2**28, device=backend.device), []
    for _ in range(6):
        start = time.perf_counter()
        block.sum()
        backend.runtime.synchronize()
        times.append(time.perf_counter() - start)
    return block.nbytes / min(times)


def apart(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def decoded_bytes(workload: Workload, model: Path) -> float:
    """Return the bytes that a step's decoding must read: the weights and the whole KV cache, for each token."""
    *_, width, _, layers, heads, key_heads, _ = SHAPES[workload.shape]
    nodes = workload.prompts * (workload.prompt + GROUP_SIZE * workload.answer / 2)  # on average
    cache = nodes * layers * 2 * key_heads * (width // heads) * torch.bfloat16.itemsize
    return workload.answer * (sum(file.stat().st_size for file in model.glob("*.safetensors")) + cache)


def report(what: str, found: str, value: float = 0.0, target: float | None = None) -> None:
    verdict = "" if target is None else "ok" if value >= target else f"SHORT of {target}"
    print(what, found, verdict, sep="\t", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--tiny", action="store_true", help="a toy size, to try this script on any machine")
    parser.add_argument("--vllm", action="store_true", help="give TRL vLLM, which must be installed")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    speed, peer = apart(bandwidth), "TRL with vLLM" if options.vllm else "TRL without vLLM"
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.workloads:
            workload = replace(WORKLOADS[name], shape="tiny", prompt=9, answer=6) if options.tiny else WORKLOADS[name]
            if not (model := Path(temporary, workload.shape)).exists():
                apart(save_model, model, workload.shape)
            history, peak = apart(with_grouptune, model, workload, Path(temporary, name))
            step, sampling = (median(row[key] for row in history) for key in ("step_time", "time/sample"))
            report(f"{name}: grouptune", f"{step:.2f} s a step, {sampling:.2f} of it sampling, {peak / 1e9:.1f} GB")
            if workload.least_bandwidth:
                share = decoded_bytes(workload, model) / sampling / speed
                report(f"{name}: decoding", f"{share:.0%} of {speed / 1e9:.0f} GB/s", share, workload.least_bandwidth)
            if workload.least_gain:
                theirs, peak = apart(with_trl, model, workload, Path(temporary, f"{name}-trl"), options.vllm)
                found = f"{theirs:.2f} s a step, {peak / 1e9:.1f} GB: {theirs / step:.1f} times as long"
                report(f"{name}: {peer}", found, theirs / step, None if options.vllm else workload.least_gain)


if __name__ == "__main__":
    main()
