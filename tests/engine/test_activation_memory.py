"""The token budget and `check`'s estimate, against the bytes that the pretend GPU counts."""

import random
from dataclasses import replace

import pytest
import tiny
import torch
from pretend_gpu import PretendGpu

import grouptune
from grouptune.backends.choice import choose_backend
from grouptune.engine.plan import EnginePlan
from grouptune.engine.startup.memory import activation_bytes
from grouptune.engine.startup.starting import load_engine
from grouptune.models.loading.pretrained import load_info
from grouptune.models.settings import ModelSettings

# Qwen3-1.7B, Gemma 3 1B and Qwen3.5-2B, with their proportions and a sixteenth or so of their widths.
SHAPES = {
    "qwen3": {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 4},
    "gemma3_text": {
        **{"hidden_size": 72, "intermediate_size": 432, "head_dim": 16, "num_key_value_heads": 1},
        **{"num_hidden_layers": 6, "sliding_window": 32},
    },
    "qwen3_5_text": {
        **{"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_key_value_heads": 1},
        **{"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]},
        **{"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 2},
    },
}


def words(rng, count):
    return "".join(rng.choices("cdefgh ", k=count))


@pytest.mark.parametrize("checkpointed", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", SHAPES)
def test_the_measured_bytes_are_what_a_longer_pass_takes(family, checkpointed):
    rng = random.Random(0)
    episodes = [tiny.episode([first], rng.choices(range(9, 260), k=192)) for first in range(4, 8)]
    with PretendGpu() as gpu:
        model, backend = tiny.make_model(family, **SHAPES[family]).to("cuda"), choose_backend(torch.device("cuda", 0))
        measured = activation_bytes(tiny.engine(model, backend).scorer, checkpointed)
        engine = tiny.engine(model, backend, checkpointed=checkpointed)
        tiny.logprobs(engine, [tiny.episode([4], [5])]).sum().backward()  # which makes the gradients
        before = gpu.peak = gpu.allocated
        tiny.logprobs(engine, episodes).sum().backward()
    taken = (gpu.peak - before) / (4 * 192)
    assert measured == pytest.approx(taken, rel=0.2)


def recipe_of(folder, family, method, rows_per_step):
    rng = random.Random(0)
    rows = [{"prompt": words(rng, 20), "completion": words(rng, rng.choice([10, 20, 150]))} for _ in range(128)]
    sampled = {
        "sampling": {"group_size": 4, "max_tokens": 24, "batch_size": 16},
        "rewards": [{"use": lambda completion_ids, **_: [sum(ids) % 11 for ids in completion_ids]}],
    }
    return {
        "method": method,
        "output_dir": str(folder / "run"),
        "model": {"name": tiny.save_model(folder / "model", family, **SHAPES[family])},
        "data": {"train": rows if method == "sft" else [{"prompt": row["prompt"]} for row in rows]},
        "run": {"steps": 4, "prompts_per_step": rows_per_step},
        **(sampled if method == "grpo" else {}),
    }


def test_activation_checkpointing_allows_a_larger_token_budget(tmp_path):
    def budget(is_checkpointed):
        with PretendGpu(capacity=80 * 2**20):
            return load_engine(replace(plan, activation_checkpointing=is_checkpointed)).executor.budget.size

    folder = tiny.save_model(tmp_path, "qwen3", **SHAPES["qwen3"])
    plan = EnginePlan(model=ModelSettings(name=folder), info=load_info(folder), samples=False)
    assert 2 * 256 < 2 * budget(False) < budget(True)


@pytest.mark.slow
def test_a_hybrid_on_a_small_gpu_does_not_run_out_of_memory(tmp_path, caplog):
    recipe = recipe_of(tmp_path, "qwen3_5_text", "sft", 32)
    with PretendGpu(capacity=80 * 2**20) as gpu:
        grouptune.train(recipe, "run.steps=1")
    assert "out of memory" not in caplog.text
    assert gpu.peak > 0.5 * gpu.capacity


@pytest.mark.slow
@pytest.mark.parametrize(("method", "rows_per_step"), [("sft", 4), ("sft", 64), ("grpo", 12)])
@pytest.mark.parametrize("family", SHAPES)
def test_check_estimates_the_peak_within_a_fifth(tmp_path, family, method, rows_per_step):
    recipe = recipe_of(tmp_path, family, method, rows_per_step)
    with PretendGpu():
        estimate = grouptune.check(recipe).estimate.memory
    with PretendGpu() as gpu:
        grouptune.train(recipe)
    print(f"{family}, {method}, {rows_per_step} rows: {estimate / gpu.peak:.2f} of the peak")
    assert estimate == pytest.approx(gpu.peak, rel=0.2)
