"""Which layers get LoRA: for "all-linear" those on which it works, and for named targets all or a refusal."""

import json

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import grouptune
from grouptune.core.errors import InputError
from grouptune.engine.sampling.generate import Batching
from grouptune.models.lora.adapters import add_adapter
from grouptune.models.lora.targets import require_same_settings
from grouptune.models.saving import ADAPTER_FILE

EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "deepseek_v4": {**tiny.SHAPE, **EXPERTS, "head_dim": 32, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2},
    "jamba": {**tiny.GATED, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "phimoe": {**tiny.GATED, "num_local_experts": 4},
    "laguna": {**tiny.GATED, **tiny.EXPERTS, "head_dim": 8, "shared_expert_intermediate_size": 16},
    "falcon": tiny.SHAPE,
    "phi3": tiny.GATED,
    "mixtral": {**tiny.GATED, "num_local_experts": 4},
}


@pytest.fixture(autouse=True)
def more_families(monkeypatch):
    for family, shape in FAMILIES.items():
        monkeypatch.setitem(tiny.NOT_SHARING, family, shape)


@pytest.mark.parametrize(
    ("family", "adapted", "left_out"),
    [
        ("falcon_h1", "in_proj", {"out_proj"}),
        ("nemotron_h", "in_proj", {"out_proj"}),
        ("mamba", "x_proj", {"out_proj", "dt_proj"}),
        ("jamba", "out_proj", {"dt_proj"}),
        ("deepseek_v4", "o_b_proj", {"o_a_proj"}),
        ("phimoe", "q_proj", {"router"}),
        ("falcon", "query_key_value", set()),
        ("qwen3_5_text", "out_proj", set()),
    ],
)
def test_every_adapted_layer_learns_and_plain_peft_loads_them(family, adapted, left_out, tmp_path):
    folder, episodes = tiny.save_model(tmp_path / "base", family), tiny.random_episodes(2, longest=5)[:3]
    network = AutoModelForCausalLM.from_pretrained(folder).to(tiny.DEVICE)
    linear = {name.split(".")[-1] for name, layer in network.named_modules() if isinstance(layer, torch.nn.Linear)}
    model = add_adapter(network, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, Linear)}
    names = {name.split(".")[-1] for name in layers}
    assert adapted in names
    assert linear - names == {"lm_head", *left_out}

    found = tiny.logprobs(tiny.engine(network), episodes)
    found.sum().backward()
    assert [name for name, layer in layers.items() if layer.lora_B.default.weight.grad is None] == []
    model.save_pretrained(tmp_path / "adapter")
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter")
    assert_close(found, tiny.stock_logprobs(plain.to(tiny.DEVICE), episodes), atol=1e-4, rtol=1e-4)


def test_a_kernel_for_a_whole_layer_does_not_skip_its_adapters_in_training(monkeypatch):
    model, episodes = tiny.make_model("mamba"), tiny.random_episodes(2, longest=5)[:3]
    add_adapter(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    engine, expected = tiny.engine(model, batching=Batching.ROWS), tiny.stock_logprobs(model, episodes)
    monkeypatch.setattr(f"{type(model).__module__}.mamba_inner_fn", lambda states, *_, **__: states[:, :32].mT)
    model.train()
    assert not torch.allclose(tiny.stock_logprobs(model, episodes), expected, atol=0.01)
    assert_close(tiny.logprobs(engine, episodes), expected)


def test_a_layer_that_peft_would_not_reload_is_left_out(tmp_path):
    model = add_adapter(tiny.make_model("laguna"), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert_close(PeftModel.from_pretrained(tiny.make_model("laguna"), tmp_path).state_dict(), model.state_dict())


def test_elsewhere_the_adapter_is_pefts_own_with_the_same_random_values():
    own, pefts = (
        add(tiny.make_model("gpt2"), LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=True))
        for add in (add_adapter, get_peft_model)
    )
    assert_close(own.state_dict(), pefts.state_dict(), atol=0, rtol=0)
    assert not own.get_base_model().training


def test_exclusions_are_kept_and_a_named_target_is_not_dropped():
    model = add_adapter(tiny.make_model("mamba"), LoraConfig(target_modules="all-linear", exclude_modules=".*x_proj"))
    assert {name.split(".")[-1] for name in model.targeted_module_names} == {"in_proj"}
    with pytest.raises(InputError, match="out_proj"):
        add_adapter(tiny.make_model("mamba"), LoraConfig(target_modules=["in_proj", "out_proj"]))


LLAMAS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("lfm2", {"target_modules": LLAMAS}, "names down_proj, gate_proj, o_proj, up_proj, .* among in_proj, out_proj"),
        ("phi3", {"target_modules": LLAMAS}, "names gate_proj, k_proj, q_proj, up_proj, v_proj, .*qkv_proj"),
        ("mixtral", {"target_modules": LLAMAS}, "names down_proj, gate_proj, up_proj, "),  # no expert would learn
        ("gpt_oss", {"target_modules": LLAMAS}, "names down_proj, gate_proj, up_proj, "),
        ("llama", {"target_modules": ["q_proj", "v_porj"]}, "names v_porj, "),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "exclude_modules": ".*v_proj"}, "names v_proj, "),
        ("jamba", {"target_modules": ["q_proj", "dt_proj"]}, "names dt_proj, "),  # it would never be called
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["embed_tokens"]}, "modules_to_save names 'embed"),
    ],
)
def test_a_named_layer_that_would_not_learn_is_refused_and_the_model_is_untouched(family, options, cause):
    model = tiny.make_model(family)
    names = list(model.state_dict())
    with pytest.raises(InputError, match=cause):
        add_adapter(model, LoraConfig(r=2, **options))
    assert list(model.state_dict()) == names


@pytest.mark.parametrize(
    ("family", "targets"),
    [("phi3", [*LLAMAS, "qkv_proj", "gate_up_proj"]), ("qwen2_moe", LLAMAS), ("mixtral", ["q_proj", "w1", "w2", "w3"])],
)
def test_a_list_that_covers_the_model_or_names_fused_experts_gives_pefts_own_adapter(family, targets):
    own, pefts = (
        add(tiny.make_model(family), LoraConfig(r=2, target_modules=targets)) for add in (add_adapter, get_peft_model)
    )
    assert_close(own.state_dict(), pefts.state_dict(), atol=0, rtol=0)


def test_a_recipe_is_refused_for_a_missing_layer_unless_it_opts_out(project):
    tiny.save_model(project.with_name("phi"), "phi3")
    settings = project.with_stem("sft"), "model.name=phi", f"adapter.target_modules={json.dumps(LLAMAS)}"
    with pytest.raises(InputError, match="target_modules names gate_proj"):
        grouptune.train(*settings)
    saved = load_file(grouptune.train(*settings, "adapter.strict=false").model_dir / ADAPTER_FILE)
    assert {name.split(".")[-3] for name in saved} == {"o_proj", "down_proj"}


def test_one_config_serves_two_reward_models(model_folder):
    config = LoraConfig(r=2, task_type="SEQ_CLS", target_modules=LLAMAS)
    for _ in range(2):  # peft adds the names of all families' heads to the config
        model = add_adapter(AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1), config)
        assert model.score.modules_to_save.default.weight.requires_grad


@pytest.mark.parametrize(
    "change", [{"modules_to_save": ["lm_head"]}, {"target_modules": ".*_proj"}, {"use_dora": True}], ids=str
)
def test_no_setting_for_an_adapter_that_is_trained_further_is_ignored(change):
    saved = {"r": 2, "target_modules": ["q_proj"]}
    require_same_settings("mine", LoraConfig(**saved), LoraConfig(**saved))
    with pytest.raises(InputError, match=f"mine is an adapter with {next(iter(change))} = "):
        require_same_settings("mine", LoraConfig(**saved), LoraConfig(**saved | change))
