"""The training state's size, counted before loading, against the bytes that a run really holds."""

import re

import pytest
import tiny
import torch
from peft import LoraConfig
from pretend_gpu import PretendGpu
from transformers import AutoModelForCausalLM, Qwen2Config

import grouptune
from grouptune import InputError
from grouptune.backends.choice import choose_backend
from grouptune.backends.reference.int8 import Int8Weight
from grouptune.backends.reference.runtime import Runtime
from grouptune.engine.engine import TokenEngine
from grouptune.engine.optimizer import Optimizer
from grouptune.engine.settings import OptimizerSettings
from grouptune.engine.startup import fit
from grouptune.engine.startup.footprint import StatePlan, count_weights, state_bytes
from grouptune.engine.startup.memory import spare_memory
from grouptune.recipe.loading import load_recipe
from grouptune.trl import GRPOConfig, GRPOTrainer

ROWS = [{"prompt": "a", "completion": "b"}] * 8
# Qwen2.5-7B's shape, which has 7,615,616,512 weights.
SEVEN_BILLION = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Stored in bf16, as most models are, and wide enough for the 8-bit optimizer to round its moments."""
    folder = tmp_path_factory.mktemp("published")
    tiny.make_model(hidden_size=128, intermediate_size=128, tie_word_embeddings=True).bfloat16().save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A config and a tokenizer with no weights, so a refusal shows that none were read."""
    folder = tmp_path_factory.mktemp("large")
    Qwen2Config(**SEVEN_BILLION).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def limit_memory(monkeypatch, size):
    monkeypatch.setattr(Runtime, "memory_limit", lambda _: int(size))


def estimated_and_held(monkeypatch, recipe, *overrides):
    """The estimate that a run makes, and the bytes of the distinct tensors that it holds in its optimizer step."""
    estimates, engines, held = [], [], {}
    start, step = TokenEngine.start_training, Optimizer.step

    def measuring(optimizer, *arguments):
        gradients = list(engines[0].weights.gradients().values())
        metrics = step(optimizer, *arguments)
        moments = [value for state in optimizer.inner[0].state.values() for value in state.values()]
        own = [*engines[0].model.parameters(), *engines[0].weights.tensors.values()]
        for tensor in (*own, *gradients, *moments, *(engines[0].start.reference or {}).values()):
            if isinstance(tensor, Int8Weight):
                held[tensor.parts.tiles.data_ptr()] = sum(part.nbytes for part in tensor.parts[:-1])
            elif torch.is_tensor(tensor) and tensor.ndim:
                held[tensor.data_ptr()] = tensor.nbytes
        return metrics

    monkeypatch.setattr(fit, "state_bytes", lambda *given: estimates.append(state_bytes(*given)) or estimates[-1])
    monkeypatch.setattr(
        TokenEngine, "start_training", lambda engine, *given: engines.append(engine) or start(engine, *given)
    )
    monkeypatch.setattr(Optimizer, "step", measuring)
    grouptune.train(recipe, "run.steps=1", "sampling.max_tokens=2", *overrides)
    return estimates[0], sum(held.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "settings", [[], ["objective.beta=0.1"], ["adapter.rank=4"], ["adapter.rank=4", "objective.beta=0.1"]], ids=str
)
def test_the_estimate_is_the_bytes_held(project, published, monkeypatch, dtype, settings):
    estimate, held = estimated_and_held(
        monkeypatch, project, f"model.name={published}", f"model.dtype={dtype}", *settings
    )
    assert estimate == held


@pytest.mark.parametrize(
    "settings",
    [["optimizer.name=adamw_8bit"], *(["adapter.rank=4", f"model.quantization={bits}"] for bits in ("4bit", "int8"))],
    ids=str,
)
def test_with_rounded_values_the_estimate_is_a_little_under_the_bytes_held(project, published, monkeypatch, settings):
    estimate, held = estimated_and_held(monkeypatch, project, f"model.name={published}", *settings)
    assert 0.95 * held < estimate <= held


def test_a_frozen_tower_counts_as_frozen(photo_project, monkeypatch):
    estimate, held = estimated_and_held(monkeypatch, photo_project)
    assert estimate == held


def test_a_saved_adapter_is_counted_with_its_base(project, monkeypatch):
    adapter = grouptune.train(project.with_stem("sft"), "run.steps=1", "adapter.rank=3").model_dir
    estimate, held = estimated_and_held(monkeypatch, project, f"model.name={adapter}")
    assert estimate == held


def test_the_count_is_the_published_one(large):
    assert count_weights(StatePlan(name=str(large))).trainable == 7_615_616_512


def test_a_run_is_refused_only_beyond_the_last_byte(project, monkeypatch):
    size = 16 * AutoModelForCausalLM.from_pretrained(load_recipe(project).model.name).num_parameters()
    limit_memory(monkeypatch, size - 1)
    with pytest.raises(InputError, match="does not fit"):
        grouptune.train(project.with_stem("sft"))
    limit_memory(monkeypatch, size)
    assert grouptune.train(project.with_stem("sft")).log_history[-1]["step"] == 2


@pytest.mark.parametrize("command", [grouptune.train, grouptune.check])
def test_a_recipe_is_refused_before_loading_with_settings_that_fit(project, large, monkeypatch, command):
    limit_memory(monkeypatch, 16e9)
    with pytest.raises(InputError, match=r"KL reference and optimizer need 152\.3 GB") as refusal:  # 20 bytes each
        command(project, f"model.name={large}", "model.dtype=bfloat16", "objective.beta=0.1")
    int8, qlora = str(refusal.value).splitlines()[1:]
    assert re.fullmatch(r'  an \[adapter\] table, for LoRA and model.quantization = "int8" \(9\.\d GB\)', int8)
    assert re.fullmatch(r'  an \[adapter\] table, for LoRA and model.quantization = "4bit" \(6\.\d GB\)', qlora)


def test_a_script_is_refused_in_its_own_words_and_the_advice_is_accepted(large, monkeypatch):
    def start(peft_config=None, **options):
        config = GRPOConfig("nowhere", bf16=True, use_cpu=True, beta=0.1, **options)
        GRPOTrainer(str(large), lambda **_: [], config, ROWS, peft_config=peft_config)

    limit_memory(monkeypatch, 80e9)
    with pytest.raises(InputError, match=r"need 152\.3 GB") as refusal:
        start()
    assert [line.strip().partition(" (")[0] for line in str(refusal.value).splitlines()[1:]] == [
        'peft_config=LoraConfig(r=16, target_modules="all-linear")',
        "fsdp=True under torchrun or accelerate, on 4 such devices",
    ]
    with pytest.raises(InputError, match="cannot be loaded"):  # past the estimate, to the weights that are not there
        start(LoraConfig(r=16, target_modules="all-linear"))


def test_on_a_gpu_the_limit_is_what_is_free_or_this_processs_own():
    with PretendGpu(capacity=2**20):
        backend, _held = choose_backend(torch.device("cuda", 0)), torch.ones(1024, device="cuda")
        assert (backend.runtime.free_memory(), backend.runtime.memory_limit()) == (2**20 - 4096, 2**20)


@pytest.mark.parametrize(
    ("name", "kwargs", "size"),
    [
        ("sgd", {}, 0),
        ("sgd", {"momentum": 0.9}, 4),
        ("muon", {}, 4),
        ("adamw", {"capturable": True}, 8),
        ("adamw", {"amsgrad": True}, 12),
        ("adafactor", {}, 0),
        ("adamw_8bit", {}, 2),
    ],
)
def test_each_optimizer_is_charged_its_own_state(name, kwargs, size):
    model, backend, settings = tiny.make_model(), tiny.backend(), OptimizerSettings(name=name, kwargs=kwargs)
    backend.runtime.free_memory = lambda: 0
    charged = -spare_memory(model, backend, StatePlan(name="tiny", optimizer=settings))
    assert charged / model.num_parameters() == pytest.approx(4 + size, abs=0.1)  # with the gradient
