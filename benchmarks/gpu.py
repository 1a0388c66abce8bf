"""The GPU workloads beside TRL, and the peak memory of QLoRA at 7B. All models are random, so it needs no network."""

import argparse
import importlib.util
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

STEPS, RANK = 4, 16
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


WORKLOADS = {
    "gpu-long": Workload("1.5B", 100, 1024),
    "gpu-context": Workload("1.5B", 2000, 128),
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
    return grouptune.train(recipe).log_history[1:STEPS], choose_backend(choose_device()).peak_memory()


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
        max_steps=STEPS,
        save_strategy="no",
        disable_tqdm=True,
    )
    adapter = LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    data = Dataset.from_list(rows(workload))
    GRPOTrainer(str(model), random_reward, config, data, peft_config=adapter, callbacks=[stopwatch]).train()
    return median(stopwatch.step_times[1:]), choose_backend(device).peak_memory()


def bandwidth() -> float:
    """Bytes read in a second."""
    backend = choose_backend(choose_device())
    block, times = torch.ones(2**28, device=backend.device), []
    for _ in range(6):
        start = time.perf_counter()
        block.sum()
        backend.synchronize()
        times.append(time.perf_counter() - start)
    return block.nbytes / min(times)


def apart(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--tiny", action="store_true", help="a toy size, to try this script on any machine")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    speed, use_vllm = apart(bandwidth), bool(importlib.util.find_spec("vllm"))
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.workloads:
            workload = replace(WORKLOADS[name], shape="tiny", prompt=9, answer=6) if options.tiny else WORKLOADS[name]
            if not (model := Path(temporary, workload.shape)).exists():
                apart(save_model, model, workload.shape)
            history, peak = apart(with_grouptune, model, workload, Path(temporary, name))
            step, sampling = (median(row[key] for row in history) for key in ("step_time", "time/sample"))
            print(f"{name}: grouptune {step:.2f} s a step, peak {peak / 1e9:.1f} GB", flush=True)
            if workload.quantization:
                continue
            weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
            share = workload.answer * weights / sampling / speed
            print(f"{name}: sampling reads the weights at {share:.0%} of the measured {speed / 1e9:.0f} GB/s")
            theirs, peak = apart(with_trl, model, workload, Path(temporary, f"{name}-trl"), use_vllm)
            peer = "TRL with vLLM" if use_vllm else "TRL without vLLM"
            print(f"{name}: {peer} {theirs:.2f} s a step, peak {peak / 1e9:.1f} GB: {theirs / step:.1f}x", flush=True)


if __name__ == "__main__":
    main()
