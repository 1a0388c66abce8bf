"""Frozen weights in 8 bits: their format, whole models on them, and runs from loading to export."""

import copy
import json
import sys
import weakref

import psutil
import pytest
import tiny
import tiny_vision
import torch
import torch.nn.functional as F
from peft import LoraConfig
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import grouptune
from grouptune.backends.cpu.library import Library
from grouptune.backends.protocol import FastPath
from grouptune.backends.reference.int8 import Int8Weight
from grouptune.engine.engine import TokenEngine
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import sample
from grouptune.models.loading.placing import place, place_in_int8
from grouptune.models.loading.pretrained import load_network
from grouptune.models.lora.adapters import add_adapter, unwrap_model
from grouptune.models.weights import digest_of

WIDE = {"hidden_size": 128, "intermediate_size": 200, "initializer_range": 0.05}
INT8 = ["model.name=wide", "model.quantization=int8", "adapter.rank=4", "optimizer.learning_rate=3e-3"]


@pytest.fixture
def recipe(project):
    tiny.save_model(project.parent / "wide", tie_word_embeddings=True, **WIDE)
    return project


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_a_weight_in_8_bits_acts_as_its_dequantised_values(monkeypatch):
    monkeypatch.setattr("grouptune.backends.reference.int8.CHUNK_VALUES", 1)
    torch.manual_seed(0)
    values = torch.randn(150, 100) * torch.logspace(-2, 2, 150)[:, None] * torch.logspace(-1, 1, 100)
    weight = Int8Weight.of(values, torch.float32)
    plain = weight.dequantised()
    assert max(map(error, plain, values)) < 0.025
    assert error(plain, values) < 0.01

    inputs, bias = torch.randn(2, 3, 100, requires_grad=True), torch.randn(150)
    outputs = [F.linear(inputs, each, bias) for each in (weight, plain)]
    assert error(*outputs) < 1e-5
    assert error(*(torch.autograd.grad(each.square().sum(), inputs)[0] for each in outputs)) < 1e-5
    assert torch.equal(weight.T + 1, plain.T + 1)
    with pytest.raises(RuntimeError, match="cannot be changed"):
        weight.mul_(2)


def test_hashing_the_weights_widens_one_at_a_time(monkeypatch):
    def widen(weight):
        assert all(earlier() is None for earlier in widened)
        widened.append(weakref.ref((values := dequantised(weight)).untyped_storage()))
        return values

    weights = [Int8Weight.of(torch.randn(64, 64), torch.float32) for _ in range(3)]
    widened, dequantised, expected = [], Int8Weight.dequantised, digest_of([each.dequantised() for each in weights])
    monkeypatch.setattr(Int8Weight, "dequantised", widen)
    assert digest_of(weights) == expected
    assert len(widened) == 3


def test_a_layer_can_be_copied_cast_and_moved():
    layer = nn.Linear(64, 64)
    layer.weight = nn.Parameter(Int8Weight.of(layer.weight, torch.float32), requires_grad=False)
    other = copy.deepcopy(layer).double()
    assert error(other(torch.ones(64).double()), layer(torch.ones(64))) < 1e-5
    assert {part.device.type for part in other.to("meta").weight.parts} == {"meta"}


@pytest.mark.parametrize(
    ("tuned", "dtype", "options"),
    [(True, "float32", {}), (True, "bfloat16", {}), (False, "float32", {}), (True, "float32", {"use_dora": True})],
)
def test_sampler_and_scorer_follow_the_unrounded_model(tuned, dtype, options):
    def adapted(network):
        torch.manual_seed(1)
        return add_adapter(network, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options))

    stock, backend = adapted(tiny.make_model("qwen2", **WIDE)), tiny.backend(tuned, dtype)
    model = adapted(place_in_int8(tiny.make_model("qwen2", **WIDE), tiny.DEVICE, backend.dtype, ()))
    assert sum(isinstance(each, Int8Weight) for each in model.parameters()) == 14
    engine, requests = tiny.engine(unwrap_model(model), backend), [Request((40, 41, 42), 9, key) for key in range(5)]
    with engine.one_step(1):
        episodes = sample(engine.sampler, requests, Distribution(), StopRules(frozenset()), 5)
        engine.scorer.score(episodes).logprobs.sum().backward()
    expected = tiny.stock_logprobs(stock, episodes)
    assert [value for item in episodes for value in item.logprobs] == pytest.approx(expected.tolist(), abs=0.06)
    expected.sum().backward()
    pairs = [pair for pair in zip(model.parameters(), stock.parameters(), strict=True) if pair[1].requires_grad]
    assert error(*(torch.cat([each.grad.flatten() for each in side]) for side in zip(*pairs, strict=True))) < 0.06


def test_a_run_resumes_exactly_and_its_export_is_the_trained_policy(recipe, monkeypatch, caplog):
    policies, save = [], TokenEngine.save
    monkeypatch.setattr(TokenEngine, "save", lambda self, folder: (policies.append(self.policy), save(self, folder)))
    settings = [*INT8, 'adapter.modules_to_save=["layers.0.mlp.up_proj"]', "optimizer.schedule=constant"]
    whole = grouptune.train(recipe, *settings, "output_dir=whole")
    grouptune.train(recipe, *settings, "run.steps=1")
    resumed = grouptune.train(recipe, *settings)
    assert "not used" not in caplog.text
    assert_close(*(load_file(run.model_dir / "adapter_model.safetensors") for run in (whole, resumed)), atol=0, rtol=0)
    assert json.loads((resumed.model_dir / "base_quantization.json").read_text())["quant_method"] == "int8"

    grouptune.export(recipe.parent / "run", recipe.parent / "plain")
    ids = torch.arange(4, 24)[None]
    exported, start = (AutoModelForCausalLM.from_pretrained(recipe.parent / n)(ids).logits for n in ("plain", "wide"))
    assert_close(exported, policies[-1].model(ids.to(tiny.DEVICE)).logits.cpu(), atol=1e-4, rtol=0)
    assert (exported - start).abs().max() > 0.1

    grouptune.train(recipe.with_stem("sft"), "model.name=run", "run.steps=1")  # the adapter's folder asks for int8
    assert any(isinstance(each, Int8Weight) for each in policies[-1].model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "argument"), [("int8_linear", 7), ("int8_linear_input_gradient", 6)])
def test_start_up_leaves_out_a_wrong_kernel(recipe, monkeypatch, caplog, kernel, argument):
    def faulty(own, name, *arguments):
        call(own, name, *arguments)
        if name == kernel:
            arguments[argument].data.view(-1)[::2] *= 1.2

    call = Library.call
    monkeypatch.setattr(Library, "call", faulty)
    grouptune.train(recipe, *INT8, "run.steps=1", "model.device=cpu")
    assert [line.partition(" is not")[0] for line in caplog.messages if "is not used" in line] == [FastPath.LINEAR]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_text", []),
        ("qwen2_moe", ["model.dtype=bfloat16"]),
        ("bloom", []),
        ("phi", ["run.activation_checkpointing=true", "adapter.dropout=0.1"]),
    ],
)
def test_other_families_train_and_every_command_takes_the_run(project, caplog, family, settings):
    tiny.save_model(project.parent / "wide", family, hidden_size=64, initializer_range=0.05)
    assert grouptune.check(project, *INT8, *settings).estimate.memory > 0
    history = grouptune.train(project, *INT8, *settings).log_history
    assert "not used" not in caplog.text
    assert history[1]["grad_norm"] > 0
    run = project.parent / "run"
    assert grouptune.evaluate(run)["eval_entropy"] == pytest.approx(history[-2]["eval_entropy"], rel=1e-3)
    assert "prediction" in grouptune.generate(run, [{"text": "new"}])[0]


@pytest.mark.slow
def test_a_vision_tower_in_8_bits_trains_its_adapter(tmp_path):
    config = AutoConfig.from_pretrained(folder := tiny_vision.save_model(tmp_path / "wide", "smolvlm"))
    for part in (config.text_config, config.vision_config):
        part.hidden_size = part.intermediate_size = 64
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_vision.photo(0, (16, 16)).save(photo := tmp_path / "photo.png")
    chat = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A blur"}]
    recipe = {"method": "sft", "data": {"train": [{"messages": chat, "image": str(photo)}]}, "run": {"steps": 2}}
    settings = (
        f"model.name={folder}",
        f"output_dir={tmp_path / 'run'}",
        "images.tower=trained",
        "run.prompts_per_step=1",
    )
    adapter = load_file(grouptune.train(recipe, *INT8[1:], *settings).model_dir / "adapter_model.safetensors")
    assert any(values.any() for name, values in adapter.items() if "vision_model" in name and "lora_B" in name)


def test_int8_is_refused_where_it_would_train_or_save_nothing(recipe):
    with pytest.raises(grouptune.InputError, match="needs an adapter"):
        grouptune.train(recipe, *INT8[:2])
    with pytest.raises(grouptune.InputError, match="layers of 64 x 64 or more"):
        grouptune.train(recipe, *INT8[1:], "output_dir=narrow")


@pytest.mark.skipif(sys.platform != "linux", reason="only there are the pages unmapped")
@pytest.mark.parametrize(
    "placed", [place, lambda *given: place_in_int8(*given, torch.float32, ())], ids=["all", "int8"]
)
def test_loading_lets_go_of_the_files_pages_as_it_goes(tmp_path, placed):
    folder = tiny.save_model(tmp_path, hidden_size=512, intermediate_size=2048)
    model = load_network(folder, None)
    mapped = model.model.norm.weight.data  # keeps the file open
    placed(model, tiny.DEVICE)
    held = sum(each.rss for each in psutil.Process().memory_maps() if each.path.startswith(folder))
    assert 0 < held < (tmp_path / "model.safetensors").stat().st_size / 2
    assert torch.equal(mapped, model.model.norm.weight.cpu())


@pytest.mark.parametrize(("dtype", "is_copied"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_weight_is_copied_off_its_file_but_not_again_after_a_cast(tmp_path, dtype, is_copied):
    model = load_network(tiny.save_model(tmp_path), None, dtype=dtype)
    loaded = model.model.norm.weight.data
    assert (place(model, torch.device("cpu")).model.norm.weight.data_ptr() != loaded.data_ptr()) == is_copied
