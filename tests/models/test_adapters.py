"""LoRA, quantised models, activation checkpointing and export."""

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, MultitaskPromptTuningConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import grouptune
import grouptune.trl
from grouptune.engine.engine import TokenEngine
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import sample
from grouptune.models.loading.pretrained import load_model, load_network
from grouptune.models.lora.adapters import add_adapter, qlora_config, unwrap_model
from grouptune.models.saving import load_into
from grouptune.models.settings import ModelSettings
from grouptune.models.weights import MasterWeights

IDS = torch.arange(4, 24)[None]
LORA = ["adapter.rank=4", "optimizer.learning_rate=1e-2"]


def steps(result):
    return [row for row in result.log_history if "loss" in row]


def adapted(network, **options):
    torch.manual_seed(1)
    return add_adapter(network, LoraConfig(r=4, init_lora_weights=False, **{"target_modules": "all-linear", **options}))


def answers(engine):
    requests = [Request((40, 41, 42), 8, key) for key in range(4)]
    return sample(engine.sampler, requests, Distribution(), StopRules(frozenset([2])), 4)


def trained_gradients(model):
    return {
        name: gradient for name, gradient in tiny.take_gradients(model).items() if "lora_" in name or "save" in name
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_sampler_and_scorer_use_the_adapter_as_peft_does(options):
    model = adapted(tiny.make_model(tie_word_embeddings=True), **options)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
    engine = tiny.engine(unwrap_model(model))
    with engine.one_step(1):  # so the update takes the sampler's activations
        episodes = answers(engine)
        found = tiny.logprobs(engine, episodes)
    expected = tiny.stock_logprobs(model, episodes)
    assert_close(torch.tensor([p for item in episodes for p in item.logprobs]), expected.cpu(), atol=1e-4, rtol=0)
    expected.mean().backward()
    gradients = trained_gradients(model)
    found.mean().backward()
    assert_close(trained_gradients(model), gradients, atol=1e-4, rtol=0)


def test_the_next_samples_come_from_the_changed_adapter():
    model = adapted(tiny.make_model())
    engine = tiny.engine(unwrap_model(model))
    before = answers(engine)
    with torch.no_grad():
        model.base_model.model.model.layers[0].mlp.down_proj.lora_B.default.weight.mul_(-20)
    after = answers(engine)
    assert [item.tokens for item in after] != [item.tokens for item in before]
    assert after[0].logprobs == pytest.approx(tiny.stock_logprobs(model, after[:1]).tolist(), abs=1e-4)


def test_the_reference_of_an_adapter_copies_only_the_adapter():
    model = adapted(tiny.make_model())
    copied = MasterWeights(unwrap_model(model), torch.float32).snapshot()
    assert copied
    assert all("lora_" in name for name in copied)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_grpo_from_a_trained_adapter_has_that_adapter_as_its_reference(project, dtype):
    sft = grouptune.train(project.with_stem("sft"), *LORA, "run.steps=10")
    settings = ["model.name=sft", "objective.beta=0.1", "optimizer.learning_rate=1e-2", f"model.dtype={dtype}"]
    grpo = grouptune.train(project, *settings)
    assert abs(steps(grpo)[0]["kl"]) < 1e-6 < steps(grpo)[1]["kl"]
    before, after = (load_file(result.model_dir / "adapter_model.safetensors") for result in (sft, grpo))
    assert {bool(0 < (after[name] - before[name]).abs().max() < 0.03) for name in before} == {True}


def test_an_adapter_is_trained_further_only_with_its_own_settings(project):
    grouptune.train(project.with_stem("sft"), *LORA)
    for change, cause in [("rank=8", "r = 4, .* with 8"), ('target_modules=["q_proj"]', "target_modules = ")]:
        with pytest.raises(grouptune.InputError, match=f"is an adapter with {cause}"):
            grouptune.train(project, "model.name=sft", *LORA, f"adapter.{change}")
    saved = load_file(grouptune.train(project, "model.name=sft", *LORA).model_dir / "adapter_model.safetensors")
    assert {len(values) for name, values in saved.items() if "lora_A" in name} == {4}


@pytest.mark.parametrize(
    "settings",
    [
        [],
        LORA,
        [*LORA, 'adapter.target_modules=["q_proj", "lm_head"]'],
        [*LORA, 'adapter.target_modules=["q_proj", "embed_tokens"]'],
        [*LORA, 'adapter.modules_to_save=["embed_tokens"]'],
        [*LORA, 'adapter.modules_to_save=["lm_head"]'],
        [*LORA, "model.quantization=4bit"],
    ],
    ids=lambda settings: settings[-1] if settings else "full",
)
def test_the_exported_model_is_the_trained_policy(project, monkeypatch, settings):
    base = tiny.save_model(project.parent / "tied", tie_word_embeddings=True, hidden_size=64, intermediate_size=64)
    policies, save = [], TokenEngine.save
    monkeypatch.setattr(TokenEngine, "save", lambda self, folder: (policies.append(self.policy), save(self, folder)))
    grouptune.train(project, "model.name=tied", *settings)
    grouptune.export(project.parent / "run", project.parent / "plain")

    assert not (project.parent / "plain" / "adapter_config.json").exists()
    exported, start = (
        AutoModelForCausalLM.from_pretrained(name)(IDS).logits for name in (project.parent / "plain", base)
    )
    assert_close(exported, policies[-1].model(IDS.to(policies[-1].device)).logits.cpu(), atol=1e-4, rtol=0)
    assert (exported[..., : tiny.VOCABULARY] - start).abs().max() > 0.01
    with pytest.raises(grouptune.InputError, match="exists already"):
        grouptune.export(project.parent / "run", project.parent / "plain")


def test_qlora_gradients_after_sampling_equal_the_dequantised_models(tmp_path):
    folder = tiny.save_model(tmp_path, hidden_size=64, intermediate_size=64)
    options = {"dtype": torch.float32, "quantization_config": qlora_config(torch.float32)}
    quantised, plain = (load_network(folder, tiny.DEVICE, **options) for _ in range(2))
    for module in quantised.modules():  # as on a processor with AVX512-BF16
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = True
    model, oracle = adapted(quantised), adapted(plain.dequantize(torch.float32))
    oracle.load_state_dict({name: value for name, value in model.state_dict().items() if "lora_" in name}, strict=False)
    engine = tiny.engine(unwrap_model(model))
    episodes = answers(engine)
    tiny.logprobs(engine, episodes).mean().backward()
    tiny.stock_logprobs(oracle, episodes).mean().backward()
    found = trained_gradients(model)
    assert tiny.shares(engine)
    assert min(gradient.abs().max() for gradient in found.values()) > 1e-3
    assert_close(found, trained_gradients(oracle), atol=1e-4, rtol=0)


def test_a_ready_quantised_checkpoint_trains_an_adapter_and_nothing_else(project, model_folder):
    folder = project.parent / "small"
    load_network(model_folder, tiny.DEVICE, quantization_config=qlora_config(torch.float32)).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    with pytest.raises(grouptune.InputError, match="needs an adapter"):
        grouptune.train(project, "model.name=small")
    result = grouptune.train(project, "model.name=small", *LORA)
    assert steps(result)[0]["weight_change"] > 0
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), result.model_dir)
    loaded.train()  # with AVX512-BF16, bitsandbytes' kernel for inference fails on a model this narrow
    assert loaded(IDS).logits.isfinite().all()


def test_8_bit_adamw_follows_adamw_with_smaller_moments(project):
    tiny.save_model(project.parent / "wide", hidden_size=128, intermediate_size=128)
    settings = [project.with_stem("sft"), "model.name=wide", "run.steps=8"]
    full, small = (
        grouptune.train(*settings, f"optimizer.name={n}", f"output_dir={n}") for n in ("adamw", "adamw_8bit")
    )
    assert [row["loss"] for row in steps(small)] == pytest.approx([row["loss"] for row in steps(full)], rel=0.05)
    sizes = [(r.model_dir.with_name("checkpoint-8") / "optimizer.safetensors").stat().st_size for r in (full, small)]
    assert sizes[1] < 0.3 * sizes[0]


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("recipe", ["grpo", "sft"])
@pytest.mark.parametrize("adapter", [[], ["adapter.dropout=0.3"]], ids=["full", "lora"])
def test_activation_checkpointing_changes_neither_samples_nor_gradients(project, family, recipe, adapter):
    tiny.save_model(project.parent / "start", family)
    settings = [project.with_stem(recipe), "model.name=start", "objective.beta=0.1", "run.token_budget=50", *adapter]
    runs = [
        grouptune.train(
            *settings, "optimizer.adam_epsilon=1e-3", f"run.activation_checkpointing={on}", f"output_dir=o{on}"
        )
        for on in ("false", "true")
    ]
    samples = [sorted(path.read_text() for path in run.model_dir.parent.glob("samples/*")) for run in runs]
    assert samples[0] == samples[1]
    assert_close(*(load_file(next(run.model_dir.glob("*.safetensors"))) for run in runs), atol=1e-6, rtol=0)


def test_activation_checkpointing_keeps_far_fewer_values():
    kept = []
    for recomputes in (False, True):
        engine = tiny.engine(tiny.make_model(num_hidden_layers=4), checkpointed=recomputes)
        kept.append(0)

        def count(tensor):
            kept[-1] += 0 if isinstance(tensor, torch.nn.Parameter) else tensor.numel()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            tiny.logprobs(engine, [tiny.episode(range(4, 200), [7])])
    assert kept[1] < kept[0] / 5


def test_an_adapter_that_acts_outside_the_layers_is_refused():
    model = get_peft_model(tiny.make_model(), MultitaskPromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(grouptune.InputError, match="only LoRA"):
        unwrap_model(model)


def sft_with(adapter, model, folder):
    args = grouptune.trl.SFTConfig(str(folder), max_steps=2, learning_rate=0.05, use_cpu=True, bf16=False)
    rows = Dataset.from_dict({"text": ["$%&' text"] * 2})
    trainer = grouptune.trl.SFTTrainer(model, args, None, rows, None, tiny.make_tokenizer(), peft_config=adapter)
    trainer.train()
    return trainer


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "options",
    [
        {"trainable_token_indices": [7, 8, 9]},
        {"trainable_token_indices": {"embed_tokens": [7, 8], "lm_head": [9]}},
        {"trainable_token_indices": {"lm_head": [9]}},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("added", [pytest.param(0, marks=pytest.mark.slow), 4])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trained_embeddings_are_exported(tmp_path, options, tied, added):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=tied)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(tiny.VOCABULARY + added)
    trainer = sft_with(LoraConfig(**{"r": 2, "target_modules": ["q_proj"], **options}), model, tmp_path / "run")
    trainer.save_model()
    grouptune.export(tmp_path / "run", tmp_path / "plain")
    start, exported = (AutoModelForCausalLM.from_pretrained(name)(IDS).logits for name in (base, tmp_path / "plain"))
    assert_close(exported, trainer.model.eval()(input_ids=IDS).logits, atol=1e-4, rtol=0)
    assert (exported[..., : tiny.VOCABULARY] - start).abs().max() > 0.1


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("family", "targets"), [("llama", "all-linear"), ("qwen3", ["v_proj"]), ("qwen2", ["v_proj"])], ids=str
)
def test_an_adapters_biases_are_exported(tmp_path, family, targets):
    base = tiny.save_model(tmp_path / "base", family)
    trainer = sft_with(LoraConfig(r=2, target_modules=targets, lora_bias=True), base, tmp_path / "run")
    trainer.save_model()
    grouptune.export(tmp_path / "run", tmp_path / "plain")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    assert exported.model.layers[0].self_attn.v_proj.bias.abs().max() > 0.01
    assert_close(exported(IDS).logits, trainer.model.eval()(input_ids=IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_a_bias_that_the_family_cannot_hold_is_refused_by_export(tmp_path):
    base = tiny.save_model(tmp_path / "base", "qwen3")
    sft_with(LoraConfig(r=2, target_modules=["up_proj"], lora_bias=True), base, tmp_path / "run").save_model()
    with pytest.raises(grouptune.InputError, match=r"cannot be merged.*lora_bias.*peft\.PeftModel"):
        grouptune.export(tmp_path / "run", tmp_path / "plain")
    assert not (tmp_path / "plain").exists()


@pytest.mark.parametrize(("targets", "excluded"), [(["q_proj", "v_proj"], None), (".*[qv]_proj", "x")])
def test_lora_adapts_the_language_model_when_a_towers_layers_of_that_name_are_wrappers(tmp_path, targets, excluded):
    text = {**tiny.GATED, "head_dim": 8, "global_head_dim": 8, "vocab_size": tiny.VOCABULARY}
    text |= {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 4}
    vision = {**tiny.GATED, "head_dim": 8, "position_embedding_size": 16}
    config = AutoConfig.for_model("gemma4", text_config=text, vision_config=vision, audio_config=None)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    adapter = LoraConfig(r=2, target_modules=targets, exclude_modules=excluded)
    trainer = sft_with(adapter, str(tmp_path / "base"), tmp_path / "run")
    moved = [name for name, values in trainer.model.named_parameters() if "lora_B" in name and values.any()]
    assert len(moved) == 4
    assert all("language_model" in name for name in moved)
    trainer.save_model()
    grouptune.export(tmp_path / "run", tmp_path / "plain")
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "plain")
    assert_close(exported(IDS).logits, trainer.model.eval()(input_ids=IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options", [{"trainable_token_indices": [7, 301]}, {"target_modules": ["embed_tokens"]}], ids=str
)
def test_an_adapter_with_added_tokens_resumes_with_its_own_tables(tmp_path, model_folder, options):
    def start(seed):
        model = AutoModelForCausalLM.from_pretrained(model_folder)
        torch.manual_seed(seed)
        model.resize_token_embeddings(tiny.VOCABULARY + 4, mean_resizing=False)
        return model, LoraConfig(**{"r": 2, "target_modules": ["q_proj"], **options})

    model, adapter = start(0)
    trainer = sft_with(adapter, model, tmp_path)
    trainer.save_model(tmp_path / "saved")
    other = add_adapter(*start(1))
    load_into(other, tmp_path / "saved")
    assert_close(other.eval()(input_ids=IDS).logits, trainer.model.eval()(input_ids=IDS).logits)


def test_an_adapter_loads_and_resumes_inside_a_process_group(tmp_path, model_folder):
    trained = sft_with(LoraConfig(r=2), model_folder, tmp_path / "run")
    trained.save_model(tmp_path / "saved")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'group'}", rank=0, world_size=1)
    try:  # peft then takes another path, which in some of its versions imports what transformers lacks
        model = load_model(str(tmp_path / "saved"), ModelSettings(name="any", dtype="float32"), torch.device("cpu"))
        load_into(model, tmp_path / "saved")
    finally:
        torch.distributed.destroy_process_group()
    assert_close(model.eval()(input_ids=IDS).logits, trained.model.eval()(input_ids=IDS).logits)
