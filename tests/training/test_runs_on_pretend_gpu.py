"""Every method trains and resumes on the pretend GPU, without a network."""

import inspect
import math
import shutil
import socket

import pytest
import tiny
import tiny_vision
import torch
from pretend_gpu import PretendGpu

import grouptune
from grouptune.backends.reference import attention

PAIRS = [{"prompt": f"Q{n}:", "chosen": " yes" * n, "rejected": f" no {n}"} for n in (1, 2)]
ROWS = {
    "dpo": PAIRS,
    "reward": PAIRS,
    "kto": [{"prompt": row["prompt"], "completion": row["chosen"], "label": n} for n, row in enumerate(PAIRS)],
    "sft": [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS],
}
LORA = ["adapter.rank=2"]
QLORA = [*LORA, "model.quantization=4bit"]
# The method, the model's family, overrides, and the pretend GPU's options.
CASES = {
    "grpo": ("grpo", "qwen3", ["objective.beta=0.1", "objective.passes=2"], {}),
    "grpo-triton-lora": ("grpo", "qwen3", LORA, {"triton": True}),
    "grpo-triton-hybrid": ("grpo", "qwen3_5_text", [], {"triton": True}),
    "grpo-4bit": ("grpo", "llama", QLORA, {}),
    "grpo-int8": ("grpo", "llama", [*LORA, "model.quantization=int8"], {}),
    "grpo-images": ("grpo", "smolvlm", [], {}),
    "grpo-padded": ("grpo", "bloom", ["sampling.top_p=0.9"], {}),
    "rloo-experts": ("rloo", "qwen2_moe", ["objective.beta=0.1"], {}),
    "sft": ("sft", "gemma2", ["run.activation_checkpointing=true"], {}),
    "sft-float16": ("sft", "llama", [], {"bfloat16": False}),
    "sft-8bit-adam": ("sft", "llama", ["optimizer.name=adamw_8bit"], {}),
    "sft-trained-tower": ("sft", "idefics3", ["images.tower=trained"], {}),
    "sft-padded-images": ("sft", "gemma3", LORA, {}),
    "dpo-hybrid": ("dpo", "granitemoehybrid", LORA, {}),
    "kto": ("kto", "lfm2", [], {}),
    "reward": ("reward", "llama", LORA, {}),
    "distill": ("distill", "llama", [], {}),
}


def spread(completion_ids, **_):
    return [sum(ids) % 11 for ids in completion_ids]


def recipe_of(folder, method, family, **sizes):
    rows, model = ROWS.get(method, [{"prompt": row["prompt"]} for row in PAIRS]), folder / "model"
    if family in tiny_vision.SHARING | tiny_vision.NOT_SHARING:
        tiny_vision.save_model(model, family)
        tiny_vision.photo(0, (16, 16)).save(folder / "photo.png")
        rows = [{**row, "image": str(folder / "photo.png")} for row in rows]
    else:
        tiny.save_model(model, family, **sizes, **{"num_hidden_layers": 1} if family in tiny.SHARING else {})
    sampling = {"sampling": {"group_size": 2, "max_tokens": 3, "batch_size": 4}}
    own = {
        **{name: {**sampling, "rewards": [{"use": spread}]} for name in ("grpo", "rloo")},
        "distill": {**sampling, "distillation": {"teacher": str(folder / "teacher")}},
    }
    if method == "distill":
        tiny.save_model(folder / "teacher", seed=1, num_hidden_layers=1)
    return {
        "method": method,
        "output_dir": str(folder / "run"),
        "model": {"name": str(model)},
        "data": {"train": rows, "eval": [{**rows[0], "prompt": "Another:"}]},
        "optimizer": {"learning_rate": 1e-2},
        "run": {"steps": 2, "prompts_per_step": 2, "save_every": 1, "keep_checkpoints": 2},
        **own.get(method, {}),
    }


@pytest.fixture(autouse=True)
def connections(monkeypatch):
    """Refuses every connection, and fails the test even if the refusal is swallowed."""

    def refuse(*arguments):
        tried.append(arguments)
        raise OSError("there is no network")

    tried = []
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not tried


def steps(history):
    return [(row["step"], row["loss"], row["grad_norm"]) for row in history if "grad_norm" in row]


@pytest.mark.parametrize("case", [pytest.param(name, marks=[pytest.mark.slow] * (name != "grpo")) for name in CASES])
def test_a_run_trains_and_resumes(case, tmp_path, caplog):
    method, family, overrides, options = CASES[case]
    recipe = recipe_of(tmp_path, method, family, **{"hidden_size": 64} if "int8" in case else {})
    with PretendGpu(**options) as gpu:
        whole = steps(grouptune.train(recipe, *overrides).log_history)
        for folder in [tmp_path / "run" / "final", *(tmp_path / "run").glob("checkpoint-[2-9]")]:
            shutil.rmtree(folder)
        assert (tmp_path / "run" / "checkpoint-1").is_dir()
        resumed = steps(grouptune.train(recipe, *overrides).log_history)
    assert resumed == whole
    assert all(math.isfinite(loss) for _, loss, _ in whole)
    assert max(norm for *_, norm in whole) > 0
    assert gpu.peak > (tmp_path / "model" / "model.safetensors").stat().st_size / 2
    assert "is not used" not in caplog.text


def test_a_rewards_thread_uses_its_workers_gpu(monkeypatch, tmp_path):
    def reward(completion_ids, **_):
        devices.add(torch.ones(1, device="cuda").device)
        return spread(completion_ids)

    devices, recipe = set(), recipe_of(tmp_path, "grpo", "llama") | {"rewards": [{"use": reward}]}
    monkeypatch.setenv("LOCAL_RANK", "1")
    with PretendGpu(devices=2):
        grouptune.train(recipe, "run.steps=1")
    assert devices == {torch.device("cuda", 1)}


def test_a_missing_move_to_the_device_fails(monkeypatch, tmp_path):
    source = inspect.getsource(attention)
    assert source.count("(key_nodes).to(device)") == 1
    exec(source.replace("(key_nodes).to(device)", "(key_nodes)"), planted := {})
    monkeypatch.setattr(attention.BlockPlan, "__init__", planted["BlockPlan"].__init__)
    recipe = recipe_of(tmp_path, "sft", "llama")
    with pytest.raises((AssertionError, RuntimeError), match="to be on the same device"), PretendGpu():
        grouptune.train(recipe)
