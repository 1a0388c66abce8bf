"""Vision-language models against the stock model, and how often their tower runs."""

import json

import pytest
import tiny
import tiny_vision
import torch
from peft import LoraConfig, get_peft_model, load_peft_weights
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    is_torchvision_available,
)

import grouptune
from grouptune.core.episodes import Episode
from grouptune.data.layouts.examples import Examples
from grouptune.data.sources.files import load_table
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution, random_key
from grouptune.engine.sampling.protocol import sample
from grouptune.models.loading.pretrained import describe_model
from grouptune.models.vision import feature_cache
from grouptune.models.vision.tower import Tower
from grouptune.recipe.loading import load_recipe
from grouptune.training.job import make_codec

FAMILIES = [*tiny_vision.SHARING, *tiny_vision.NOT_SHARING]
RULES = StopRules(frozenset(range(2, 30)))
WIDE, OTHER, TALL = tiny_vision.photo(0), tiny_vision.photo(1), tiny_vision.photo(2, (16, 56))
ROWS = [
    {"text": "Where?", "images": [WIDE]},
    {"text": "Where?", "images": [OTHER]},  # the same tokens
    {"text": "What?", "images": [WIDE]},  # the same image
    {"text": "Which?", "images": [TALL, WIDE]},
    {"text": "No image here.", "images": []},
]


def setting(family, graph_bytes=10**9, **options):
    model, processor = tiny_vision.make_model(family), tiny_vision.make_processor(family)
    data = {"train": ROWS, "prompt": "{text}"}
    recipe = load_recipe({"method": "sft", "output_dir": "unused", "model": {"name": "tiny"}, "data": data})
    codec = make_codec(recipe, describe_model(model.config, model.generation_config, processor.tokenizer, processor))
    examples = Examples(load_table(ROWS), recipe.data, codec)
    engine = tiny.engine(model, processor=processor, graph_bytes=graph_bytes, **options)
    return engine, processor, [examples.prompt(index) for index in range(len(ROWS))]


def requests(prompts, size=3):
    return [Request(p.tokens, 6, random_key(p.place, n), p.images) for p in prompts for n in range(size)]


@pytest.mark.parametrize(("budget", "graph_bytes"), [(1000, 10**9), (1, 10**9), (60, 0)])
@pytest.mark.parametrize("family", FAMILIES)
def test_samples_logprobs_and_gradients_equal_the_stock_models(family, budget, graph_bytes):
    engine, processor, prompts = setting(family, graph_bytes, budget=budget)
    assert tiny.shares(engine) == (family in tiny_vision.SHARING)
    with engine.one_step(int(budget == 60)):  # in step 0, the scorer computes a micro-batch again
        episodes = sample(engine.sampler, requests(prompts), Distribution(0.8), RULES, 4)
        advantages = torch.randn(len(episodes), generator=torch.Generator().manual_seed(0))
        batch = tiny.grpo_batch(episodes, torch.full((len(episodes),), 0.2), advantages, temperature=0.8)
        metrics = tiny.backward(engine, batch)
    gradients = tiny.take_gradients(engine.policy.model)
    assert metrics.get("sampling/sampling_logp_difference/max", 0) < 1e-4

    for number, item in enumerate(episodes):
        row = ROWS[number // 3]
        expected = tiny_vision.stock_logprobs(
            engine.policy.model, processor, row["text"], row["images"], item.loss_tokens, 0.8
        )
        assert_close(torch.tensor(item.logprobs), expected.cpu(), atol=1e-4, rtol=0)
        (-0.2 * advantages[number] * expected.sum()).backward()
    assert_close(gradients, tiny.take_gradients(engine.policy.model), atol=1e-4, rtol=1e-5)
    assert max(values.abs().max() for name, values in gradients.items() if "vis" in name) > 0.01


def test_prompts_share_up_to_their_images_and_no_further():
    engine, _, (wide, other, same_image, *_) = setting("qwen2_vl")

    def nodes(*prompts):
        episodes = [Episode((*p.tokens, 5), (len(p.tokens),), images=p.images) for p in prompts]
        return engine.scorer.features(episodes).computed

    before_image = wide.tokens.index(wide.images[0].token)
    assert len(wide.tokens) == len(other.tokens)
    assert nodes(wide, other) == 2 * len(wide.tokens) - before_image
    assert nodes(wide, same_image) < nodes(wide, other) - wide.images[0].length


@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
@pytest.mark.parametrize("how", [Distribution(0), Distribution(1), Distribution(1, top_k=1)])
def test_a_placeholder_with_the_highest_logit_is_never_sampled(family, how):
    engine, _, prompts = setting(family)
    head, placeholder = engine.policy.model.get_output_embeddings(), engine.policy.model.config.image_token_id
    head.bias = torch.nn.Parameter(torch.zeros(len(head.weight), device=tiny.DEVICE))
    head.bias.data[placeholder] = 200
    episodes = sample(engine.sampler, requests(prompts[:1]), how, RULES, 4)
    assert placeholder not in {token for item in episodes for token in item.loss_tokens}
    recorded = torch.tensor([logprob for item in episodes for logprob in item.logprobs])
    assert_close(recorded, tiny.logprobs(engine, episodes).cpu(), atol=1e-4, rtol=0)


@pytest.fixture
def tower_calls(monkeypatch):
    """Counted on the model's own encoder."""
    calls = []
    kind = type(tiny_vision.make_model("idefics3").model.vision_model)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    return calls


@pytest.mark.parametrize(("extra", "calls"), [([], 3 * 2), (["objective.beta=0.1"], 3 * 2 * 2)])
def test_a_trained_tower_and_its_reference_run_once_for_each_image_in_a_step(photo_project, tower_calls, extra, calls):
    result = grouptune.train(photo_project, "images.tower=trained", "run.token_budget=1", *extra)
    assert len(tower_calls) == calls
    before, after = (
        load_file(folder / "model.safetensors") for folder in (photo_project.parent / "model", result.model_dir)
    )
    tower = [name for name in before if "vision_model" in name and "k_proj.bias" not in name]
    assert {torch.equal(before[name], after[name]) for name in tower} == {False}
    if extra:
        assert result.log_history[0]["kl"] < 1e-9 < result.log_history[1]["kl"]


@pytest.mark.slow
def test_a_frozen_tower_runs_once_for_each_image_over_epochs_and_stages(photo_project, tower_calls):
    grouptune.train(photo_project.with_stem("sft"))
    result = grouptune.train(
        photo_project, "model.name=sft", "objective.beta=0.1", "data.eval=train.jsonl", "data.eval_trained_rows=true"
    )
    assert len(tower_calls) == 3
    before, after = (
        load_file(folder / "model.safetensors") for folder in (photo_project.parent / "model", result.model_dir)
    )
    changed = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"text_model", "weight"}

    uncached = grouptune.train(
        photo_project,
        "output_dir=again",
        "images.cache_gb=0",
        "images.processor.do_image_splitting=false",
        "objective.beta=0.1",
    )
    assert len(tower_calls) == 3 + 3 * 2  # other settings cannot use what is kept
    assert not AutoProcessor.from_pretrained(uncached.model_dir).image_processor.do_image_splitting


def test_the_cache_keeps_its_bound_tells_towers_apart_and_survives_damage():
    engine, processor, prompts = setting("idefics3")
    for parameter in engine.policy.model.parameters():
        parameter.requires_grad_(False)
    wide, other, tall = prompts[0].images[0], prompts[1].images[0], prompts[3].images[0]
    expected = Tower(engine.policy.model, processor, engine.backend, 0, 0).features(wide)
    tower = Tower(engine.policy.model, processor, engine.backend, 2.5 * expected.nbytes, 0)
    for image in (other, tall, wide):
        tower.features(image)
    files = list(feature_cache.FOLDER.iterdir())
    assert 0 < sum(file.stat().st_size for file in files) <= 2.5 * expected.nbytes
    assert any(wide.digest[:32] in file.name for file in files)
    for file in files:
        file.write_bytes(file.read_bytes()[:-8])
    assert torch.equal(tower.features(wide), expected)
    engine.policy.model.model.connector.modality_projection.proj.weight[3, 5] += 1
    assert not torch.equal(Tower(engine.policy.model, processor, engine.backend, 1e9, 0).features(wide), expected)


@pytest.mark.parametrize("tower", ["frozen", "trained"])
def test_lora_trains_and_exports(photo_project, tower):
    result = grouptune.train(photo_project, "adapter.rank=2", f"images.tower={tower}", "objective.beta=0.1")
    adapted = {
        name.split(".")[3]
        for name, values in load_peft_weights(str(result.model_dir)).items()
        if "lora_B" in name and values.any()
    }
    assert adapted == ({"text_model"} if tower == "frozen" else {"text_model", "vision_model", "connector"})
    exported = photo_project.parent / "exported"
    grouptune.export(result.model_dir.parent, exported)
    model, processor = AutoModelForImageTextToText.from_pretrained(exported), AutoProcessor.from_pretrained(exported)
    recipe = photo_project.with_stem("sft")
    one = f"data.eval={recipe.parent / 'one.jsonl'}"
    row = json.loads((recipe.parent / "train.jsonl").read_text().splitlines()[0])
    (recipe.parent / "one.jsonl").write_text(json.dumps(row))
    answer = processor.tokenizer.encode("[100, 250, 500, 750]<|im_end|>\n")
    expected = -tiny_vision.stock_logprobs(model, processor, "Find it.", [tiny_vision.photo(0)], answer).mean().item()
    scores = grouptune.evaluate(recipe, one, f"model.name={result.model_dir}", "data.eval_trained_rows=true")
    assert scores["eval_loss"] == pytest.approx(expected, abs=1e-4)


def test_another_tile_size_changes_the_number_of_image_tokens(photo_project):
    recipe, tile = photo_project.with_stem("sft"), "images.processor.max_image_size.longest_edge"
    with pytest.raises(grouptune.InputError, match="multiple of 8, not 12"):
        grouptune.train(recipe, f"{tile}=12")
    folder = grouptune.train(recipe, f"{tile}=8").model_dir
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    assert processor.image_seq_len == 1
    one = recipe.parent / "one.jsonl"
    one.write_text((recipe.parent / "train.jsonl").read_text().splitlines()[0])
    answer = processor.tokenizer.encode("[100, 250, 500, 750]<|im_end|>\n")
    expected = -tiny_vision.stock_logprobs(model, processor, "Find it.", [tiny_vision.photo(0)], answer).mean().item()
    scores = grouptune.evaluate(
        recipe, f"data.eval={one}", f"model.name={folder}", f"{tile}=8", "data.eval_trained_rows=true"
    )
    assert scores["eval_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_run_resumes_between_two_updates_on_the_same_images(photo_project):
    options = ["objective.passes=2", "images.tower=trained"]
    whole = grouptune.train(photo_project, *options, "output_dir=whole")
    grouptune.train(photo_project, *options, "run.steps=1")
    resumed = grouptune.train(photo_project, *options)
    assert (whole.model_dir / "model.safetensors").read_bytes() == (
        resumed.model_dir / "model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("family", tiny_vision.NOT_SHARING)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_other_families_train_on_the_stock_path(photo_project, family, dtype, caplog):
    tiny_vision.save_model(photo_project.parent / family, family)
    rows = grouptune.train(photo_project, f"model.name={family}", f"model.dtype={dtype}").log_history
    assert caplog.text.count("cannot share") == 1
    assert rows[0]["weight_change"] > 0
    assert rows[0]["sampling/sampling_logp_difference/mean"] < (1e-4 if dtype == "float32" else 0.05)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_qwen_trains_with_torchvision_and_names_the_extra_without(photo_project, family):
    folder = photo_project.parent / family
    tiny_vision.save_model(folder, family)
    if is_torchvision_available():
        rows = grouptune.train(photo_project, f"model.name={family}", "images.tower=trained").log_history
        assert rows[0]["sampling/sampling_logp_difference/max"] < 1e-4 < rows[0]["weight_change"]
        return
    (folder / "processor_config.json").unlink()
    published = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": type(tiny_vision.make_processor(family)).__base__.__name__,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(published))
    with pytest.raises(grouptune.InputError, match=r"line 1: .* needs torchvision: .* extra 'vision'"):
        grouptune.train(photo_project, f"model.name={family}")
    grouptune.export(folder, photo_project.parent / "exported")
    assert json.loads((photo_project.parent / "exported" / "preprocessor_config.json").read_text()) == published


@pytest.mark.slow
def test_the_tower_setting_holds_for_an_adapter_that_is_trained_further(photo_project):
    def tower(result):
        return [values for name, values in load_peft_weights(str(result.model_dir)).items() if "vision" in name]

    whole = grouptune.train(photo_project, "adapter.rank=2", "images.tower=trained", "output_dir=whole")
    assert_close(tower(grouptune.train(photo_project, "model.name=whole")), tower(whole), atol=0, rtol=0)
    grouptune.train(photo_project, "adapter.rank=2", "output_dir=language")
    with pytest.raises(grouptune.InputError, match="no layer in the tower"):
        grouptune.train(photo_project, "model.name=language", "images.tower=trained", "output_dir=other")


def test_an_adapter_made_without_the_tower_keeps_its_weights_and_its_template(tmp_path):
    text = tiny.make_model("qwen3_5_text").config.to_dict()
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=tiny_vision.LATER_QWEN)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    tiny_vision.make_processor("idefics3").save_pretrained(tmp_path / "base")
    lora = LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    tiny.make_tokenizer().save_pretrained(tmp_path / "adapter")
    grouptune.export(tmp_path / "adapter", tmp_path / "plain")
    ids = torch.tensor([[5, 6, 7]])
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "plain")(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "plain").chat_template == tiny.CHAT_TEMPLATE

    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({name.replace("mlp", "other"): values for name, values in load_file(file).items()}, file)
    with pytest.raises(grouptune.InputError, match="missing adapter keys"):
        grouptune.export(tmp_path / "adapter", tmp_path / "refused")
