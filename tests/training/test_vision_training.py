"""Augmentation, a learning rate for each part, and that a model learns to look."""

import json
import random

import numpy as np
import PIL.Image
import pytest
import tiny_vision
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText
from transformers.models.idefics3.modeling_idefics3 import Idefics3Encoder

import grouptune
from grouptune.data.images.augmentation import Augmentation
from grouptune.data.images.gold_boxes import read_boxes, with_boxes
from grouptune.models.vision import feature_cache
from grouptune.models.vision.parts import Part, parameters_of
from grouptune.recipe.loading import load_recipe
from grouptune.training.job import Job, model_info

KINDS = ["horizontal_flip", "vertical_flip", "crop", "color"]
AUGMENT = f"images.augment={KINDS}"
PREFIXES = {"encoder": "model.vision_model.", "connector": "model.connector.", "language": "model.text_model."}


def bright_box(size, box):
    picture = PIL.Image.new("RGB", size)
    picture.paste("white", box)
    return picture


def bright_extent(picture):
    return picture.convert("L").point(lambda value: 255 * (value > 110)).getbbox()


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("box", [(10, 20, 40, 35), (0, 0, 9, 60), (70, 50, 100, 60), (0, 0, 100, 60)])
def test_a_box_moves_with_its_pixels_and_stays_whole(box):
    picture, moved = bright_box((100, 60), box), set()
    for seed in range(40):
        change = Augmentation.draw(KINDS, picture.size, [box], np.random.default_rng(seed))
        assert bright_extent(change.picture(picture.copy)) == pytest.approx(change.box(box), abs=0.8)
        assert np.all(np.subtract(change.window, box) * [-1, -1, 1, 1] > -1e-9)
        moved.add(change.box(box))
    assert len(moved) > 1 or box == (0, 0, 100, 60)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh"])
@pytest.mark.parametrize(
    "cell", [[1, 2, 3, 4], "[1, 2, 3, 4]", [[1, 2, 3, 4]], {"bbox": [[1, 2, 3, 4]]}, [{"bbox": 0}]]
)
def test_moved_boxes_keep_the_form_of_their_cell(cell, box_format):
    moved = with_boxes(cell, [(5, 6, 8, 9)], box_format)
    assert type(moved) is type(cell)
    assert read_boxes(moved, box_format, (10, 10)) == ((5, 6, 8, 9),)


def test_training_rows_change_by_step_and_row_and_held_out_rows_never(photo_project):
    for number in range(3):
        bright_box((40, 24), (4, 6, 20, 18)).save(photo_project.parent / "photos" / f"{number}.png")
    recipe = load_recipe(photo_project, [AUGMENT, "data.eval=train.jsonl", "data.eval_trained_rows=true"])
    job = Job(recipe, model_info(recipe))
    train, held_out = job.tasks[""].train, job.tasks[""].held_out

    def shown(steps_taken):
        job.draws(steps_taken)
        return [train.prompt(row) for row in range(3)]

    first, second = shown(0), shown(1)
    assert len({prompt.images[0].digest for prompt in first + second}) == 6
    assert [prompt.tokens for prompt in shown(0)] == [prompt.tokens for prompt in first]
    for prompt in first + second:
        assert bright_extent(prompt.images[0].load()) == pytest.approx(prompt.boxes[0], abs=0.8)
        assert prompt.row["bbox"] == list(prompt.boxes[0])
    assert bright_extent(held_out.prompt(0).images[0].load()) == held_out.prompt(0).boxes[0] == (4, 6, 20, 18)


@pytest.mark.slow
def test_an_augmented_run_resumes_exactly_between_two_updates_on_the_same_answers(photo_project):
    settings = [AUGMENT, "objective.passes=2", "optimizer.connector_learning_rate=3e-3"]
    unbroken = grouptune.train(photo_project, *settings, "run.steps=4", "output_dir=unbroken")
    grouptune.train(photo_project, *settings, "run.steps=3")
    resumed = grouptune.train(photo_project, *settings, "run.steps=4")
    assert_close(weights(resumed.model_dir), weights(unbroken.model_dir), rtol=0, atol=0)
    assert not list(feature_cache.FOLDER.glob("*"))  # no picture will come again


@pytest.mark.parametrize("rate", [[], ["optimizer.connector_learning_rate=1e-2"]], ids=["frozen", "connector"])
def test_flipped_pictures_are_cached_apart_and_the_cache_changes_nothing(photo_project, monkeypatch, rate):
    recipe, settings = photo_project.with_stem("sft"), ["images.augment=['horizontal_flip']", "run.steps=6", *rate]
    uncached = grouptune.train(recipe, *settings, "images.cache_gb=0", "output_dir=uncached")
    passes, forward = [], Idefics3Encoder.forward
    monkeypatch.setattr(Idefics3Encoder, "forward", lambda *args, **named: passes.append(1) or forward(*args, **named))
    cached = grouptune.train(recipe, *settings)
    assert 3 < len(passes) == len(list(feature_cache.FOLDER.iterdir())) <= 6
    assert_close(weights(cached.model_dir), weights(uncached.model_dir), rtol=0, atol=0)


@pytest.mark.parametrize(
    "rates",
    [
        {"encoder": 1e-3, "connector": 4e-3, "language": 2e-3},
        {"encoder": 0, "connector": 4e-3, "language": 0},
        pytest.param({"encoder": 0, "connector": 4e-3, "language": 2e-3}, marks=pytest.mark.slow),
        pytest.param({"encoder": 1e-3, "connector": 0, "language": 2e-3}, marks=pytest.mark.slow),
    ],
)
def test_each_part_moves_as_under_torchs_adamw_on_the_stock_model(photo_project, rates):
    keys = {"encoder": "tower_learning_rate", "connector": "connector_learning_rate", "language": "learning_rate"}
    settings = [f"optimizer.{keys[part]}={rate}" for part, rate in rates.items()]
    settings += ["optimizer.adam_epsilon=1e-2", "optimizer.max_grad_norm=0", "optimizer.schedule=linear"]
    settings += ["images.tower=trained"] * bool(rates["encoder"])
    trained = grouptune.train(photo_project.with_stem("sft"), *settings, "data.completion=x")

    model, processor = tiny_vision.make_model("idefics3").cpu(), tiny_vision.make_processor("idefics3")
    parts = {
        name: next((p for p in PREFIXES if name.startswith(PREFIXES[p])), "language") for name in model.state_dict()
    }
    groups = [{"params": [value], "lr": rates[parts[name]]} for name, value in model.named_parameters()]
    adam = torch.optim.AdamW(groups, eps=1e-2, weight_decay=0)
    schedule, answer = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, 2), processor.tokenizer.encode("x<|im_end|>\n")
    for _ in range(2):
        rows = [
            tiny_vision.stock_logprobs(model, processor, "Find it.", [tiny_vision.photo(n)], answer) for n in range(3)
        ]
        (-torch.cat(rows).mean()).backward()
        adam.step()
        adam.zero_grad()
        schedule.step()
    result = AutoModelForImageTextToText.from_pretrained(trained.model_dir)
    assert_close(result.state_dict(), model.state_dict(), rtol=0, atol=2e-6)
    moments = {
        name.rpartition(":")[0]
        for name in load_file(trained.model_dir.with_name("checkpoint-2") / "optimizer.safetensors")
    }
    assert {parts[name] for name in moments if name} == {part for part, rate in rates.items() if rate}


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("smolvlm", {"model.connector"}),
        ("qwen2_5_vl", {"model.visual.merger"}),
        ("qwen3_vl", {"model.visual.merger", "model.visual.deepstack_merger_list"}),
        ("llava", {"model.multi_modal_projector"}),
    ],
)
def test_the_connector_is_found_in_each_family(family, names):
    model = tiny_vision.make_model(family)
    expected = {f"{name}.{own}" for name in names for own, _ in model.get_submodule(name).named_parameters()}
    assert parameters_of(model, [Part.CONNECTOR]).keys() == expected


def test_the_connector_alone_trains_through_an_adapter_and_past_a_step_without_images(photo_project):
    with photo_project.with_name("train.jsonl").open("a") as rows:
        rows.write(json.dumps({"image": None, "bbox": None}) + "\n")
    settings = ["optimizer.learning_rate=0", "optimizer.connector_learning_rate=1e-2", "adapter.rank=2"]
    result = grouptune.train(photo_project, *settings, "run.prompts_per_step=1", "run.steps=4", "objective.beta=0.1")
    adapter = load_file(result.model_dir / "adapter_model.safetensors")
    [moved] = [name for name, values in adapter.items() if "lora_B" in name and values.any()]
    assert "connector" in moved
    assert result.log_history[0]["learning_rate"] == 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("idefics3", "model.dtype=bfloat16"),
        ("idefics3", "run.activation_checkpointing=true"),
        ("idefics3", "optimizer.name=adamw_8bit"),
        ("llava", "objective.beta=0.1"),
    ],
)
def test_grpo_trains_the_connector_alone(photo_project, family, setting):
    start = tiny_vision.save_model(photo_project.with_name("start"), family)
    rates = ["optimizer.learning_rate=0", "optimizer.connector_learning_rate=1e-2"]
    result = grouptune.train(photo_project, "model.name=start", setting, AUGMENT, *rates)
    before, after = (AutoModelForImageTextToText.from_pretrained(name) for name in (start, result.model_dir))
    rounded = before.bfloat16().state_dict()  # as frozen weights are, under that dtype
    moved = {name for name, values in after.bfloat16().state_dict().items() if not values.equal(rounded[name])}
    assert moved == parameters_of(before, [Part.CONNECTOR]).keys()


@pytest.mark.parametrize(
    ("key", "message"), [("tower", 'needs images.tower = "trained"'), ("connector", "no known connector")]
)
def test_a_rate_for_a_part_that_cannot_learn_is_refused(project, key, message):
    with pytest.raises(grouptune.InputError, match=message):
        grouptune.train(project, f"optimizer.{key}_learning_rate=1e-3")


def square_row(seed, shows_another=False):
    """One bright square, in any of 16 places. `shows_another` pairs the box with an unrelated picture."""
    rng = random.Random(seed)
    boxes = [(x, y, x + 8, y + 8) for x, y in ([8 * rng.randrange(4), 8 * rng.randrange(4)] for _ in range(2))]
    return {"image": bright_box((32, 32), boxes[shows_another]), "bbox": list(boxes[0])}


@pytest.mark.slow
def test_a_model_learns_to_place_a_bright_square_by_looking(tmp_path):
    images = {"boxes": "bbox", "box_format": "xyxy", "grid": 4, "processor": {"do_image_splitting": False}}
    data = {"train": square_row, "hold_out": 64, "prompt": "?"}
    common = {"output_dir": tmp_path / "run", "images": images, "data": data}
    start = tiny_vision.save_model(tmp_path / "model")
    result = grouptune.train(
        common
        | {
            "method": "sft",
            "model": {"name": start, "dtype": "float32"},
            "data": data | {"completion": "{bbox}"},
            "optimizer": {"learning_rate": 5e-3, "connector_learning_rate": 1e-2, "schedule": "linear"},
            "run": {"steps": 400, "prompts_per_step": 16, "save_every": 1000, "log_every": 20},
        }
    )
    before, after = weights(tmp_path / "model"), weights(result.model_dir)
    assert {
        part
        for part, prefix in PREFIXES.items()
        for name in after
        if name.startswith(prefix) and not after[name].equal(before[name])
    } == {"connector", "language"}

    scoring = common | {"model": {"name": start}, "rewards": [{"use": "iou"}], "sampling": {"max_tokens": 14}}
    own, shuffled = (
        grouptune.evaluate(scoring, f"data.source_kwargs.shows_another={flag}")["eval_reward"]
        for flag in ("false", "true")
    )
    print(f"IoU {own:.3f}, and {shuffled:.3f} on other pictures")
    assert own > 0.9
    assert shuffled < 0.2
