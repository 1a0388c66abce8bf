"""Loading refuses models that would train wrongly, unpickles nothing, and runs no kernels from the Hub."""

import json
import sys
from pathlib import Path
from unittest import mock

import kernels
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BertConfig,
    BertLMHeadModel,
    Phi3Config,
)

import grouptune
from grouptune.models.loading.pretrained import load_info
from grouptune.models.lora.adapters import import_bitsandbytes
from grouptune.trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer


def refuses(project, message, *overrides):
    with pytest.raises(grouptune.InputError, match=message):
        grouptune.train(project.with_stem("sft"), "model.name=start", *overrides)


def test_weights_that_would_stay_random(project):
    file = f"{tiny.save_model(project.parent / 'start')}/model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if "lm_head" not in name}, file)
    refuses(project, "lack 1 weights .* lm_head.weight")


def test_an_encoder(project):
    config = BertConfig(vocab_size=tiny.VOCABULARY, intermediate_size=8, **tiny.SHAPE)
    BertLMHeadModel(config).save_pretrained(project.parent / "start")
    tiny.make_tokenizer().save_pretrained(project.parent / "start")
    refuses(project, "not a causal language model")


def test_a_token_without_an_embedding(project):
    tokenizer = tiny.make_tokenizer()
    size = len(tokenizer)
    tokenizer.add_tokens(["comment"])
    tiny.save_model(project.parent / "start", tokenizer=tokenizer, vocab_size=size)
    refuses(project, "line 1: the model has no embedding for the token 'comment'")


def test_a_folder_without_a_tokenizer(project):
    tiny.make_model("gpt2").save_pretrained(project.parent / "start")
    refuses(project, "tokenizer")


def test_longrope_is_used_only_where_its_frequencies_are_fixed(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    sizes = {"max_position_embeddings": 256, "original_max_position_embeddings": 64}
    Phi3Config(**tiny.SHAPE, **sizes, rope_parameters=rope).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert load_info(str(tmp_path)).context_length == 64


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def pickled(folder, form, is_classifier):
    """Save a tiny model whose weights are reached as a pickle, in one of the ways that transformers and peft allow."""
    tiny.save_model(folder)
    if is_classifier:
        AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    if form == "adapter":
        adapter = LoraConfig(r=2, task_type="SEQ_CLS" if is_classifier else "CAUSAL_LM")
        loader = AutoModelForSequenceClassification if is_classifier else AutoModelForCausalLM
        get_peft_model(loader.from_pretrained(folder), adapter).save_pretrained(folder / "a", safe_serialization=False)
        return str(folder / "a")
    weights = load_file(folder / "model.safetensors")
    torch.save(weights, folder / ("adapter_model.bin" if form == "named" else "pytorch_model.bin"))
    (folder / "model.safetensors").unlink()
    if form == "named":
        edit_config(folder, transformers_weights="adapter_model.bin")
    if form == "indexed":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)


def grpo(model, reward, folder, **options):
    args = GRPOConfig(str(folder), use_cpu=True, bf16=False, max_steps=1, max_completion_length=2, **options)
    return GRPOTrainer(model, reward, args, [{"prompt": "Q"}])


@pytest.mark.parametrize("form", ["plain", "named", "indexed", "adapter"])
def test_pickled_weights_are_refused_on_every_path(project, model_folder, form, monkeypatch):
    policy, judge = (pickled(project.with_name(name), form, name == "judge") for name in ("policy", "judge"))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a file was unpickled"))
    unsafe = {"model_init_kwargs": {"use_safetensors": False}}
    for load in (
        lambda: grouptune.train(project, f"model.name={policy}"),
        lambda: grouptune.train(project, "rewards.1.use=model", f"rewards.1.model={judge}"),
        lambda: grouptune.export(policy, project.with_name("plain")),
        lambda: grpo(policy, lambda **_: [], project.with_name("script"), **unsafe),
        lambda: grpo(model_folder, judge, project.with_name("script"), **unsafe),
    ):
        with pytest.raises(grouptune.InputError, match=r"Pickled weights .* never loaded"):
            load()


@pytest.fixture
def hub_kernel_calls(monkeypatch):
    """Stands in for a kernel on the Hub that transformers would choose for RMSNorm. Lists the times that it ran."""
    calls = []

    class Norm(torch.nn.Module):
        def forward(self, hidden_states):
            calls.append(self)
            return hidden_states

    repository = kernels.LayerRepository(repo_id="me/norm", layer_name="Norm", version=1)
    monkeypatch.setattr(type(repository), "load", lambda _: Norm)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": repository}}):
        monkeypatch.setattr("transformers.integrations.hub_kernels.register_kernel_mapping_transformers", lambda: None)
        yield calls


@pytest.mark.slow
def test_no_kernel_from_the_hub_runs_in_a_model_that_is_named_or_comes_loaded(project, hub_kernel_calls, caplog):
    folder, judge = tiny.save_model(project.with_name("start")), tiny.save_model(project.with_name("judge"))
    AutoModelForSequenceClassification.from_pretrained(judge, num_labels=1).save_pretrained(judge)
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    loaded(torch.tensor([[5]]))
    assert hub_kernel_calls  # as transformers does by default
    hub_kernel_calls.clear()
    edit_config(folder, attn_implementation="me/attention")  # a checkpoint can name a kernel too

    grouptune.train(project.with_stem("sft"), "model.name=start")
    grouptune.train(project, "model.name=sft", "rewards.1.use=model", "rewards.1.model=judge", "run.steps=1")
    grpo(folder, judge, project.with_name("named"), model_init_kwargs={"use_kernels": False}).train()
    args = SFTConfig(str(project.with_name("loaded")), use_cpu=True, bf16=False, max_steps=1)
    SFTTrainer(loaded, args, None, [{"text": "Some text"}], None, tiny.make_tokenizer()).train()
    assert not hub_kernel_calls
    assert "use_kernels" not in caplog.text


def test_bitsandbytes_is_imported_without_access_to_the_hubs_kernels(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text("from kernels import get_kernel\n")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        sys.modules.pop("bitsandbytes", None)
        assert import_bitsandbytes()
        assert sys.modules["bitsandbytes"].get_kernel is None
    assert callable(kernels.get_kernel)
