"""The baselines that ignore the input, and the finding that a model is no better than they are."""

import json
import random
from collections import Counter
from statistics import fmean

import PIL.Image
import pytest
import tiny_vision
import torch
from datasets import Dataset
from diagnosed import in_rows, in_run, severity
from simulated_labels import verdict
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import grouptune
import grouptune.trl
from grouptune.core.baselines import Comparison
from grouptune.methods.baselines.pairs import paired_rows
from grouptune.methods.baselines.rewards import MAX_ROWS

CODE = "ignores_input"
slow = pytest.mark.slow


def evaluation(step=100, **comparisons):
    """Each keyword is "measure__baseline", with the baseline's score, the gain, its error and the scale."""
    row = {"step": step}
    for key, values in comparisons.items():
        row |= {f"eval_{name}": value for name, value in Comparison(*values, 128).metrics(*key.split("__")).items()}
    return row


GAINS, STAYS, UNSURE = (0.3, 0.6, 0.04, 0.6), (0.3, 0.01, 0.03, 0.6), (0.3, 0.1, 0.1, 0.6)


@pytest.mark.parametrize(
    ("comparisons", "expected", "words"),
    [
        ({"label__shuffled_prompts": GAINS, "label__constant_answer": GAINS}, None, ""),
        ({"label__shuffled_prompts": STAYS}, "warning", "0.31, and 0.3 with the prompts shuffled"),
        ({"label__shuffled_prompts": UNSURE}, "info", "More held-out rows"),
        ({"label__shuffled_prompts": GAINS, "label__shuffled_images": STAYS}, "warning", "images shuffled"),
        ({"label__shuffled_prompts": GAINS, "label__constant_answer": (0.95, -0.05, 0.02, 0.6)}, "info", "constant"),
        ({"label__shuffled_prompts": GAINS, "polite__shuffled_prompts": STAYS}, None, ""),
        ({"math__shuffled_prompts": (0.0, 0.04, 0.03, 0.04)}, None, ""),  # seldom right, and never by luck
        ({"loss__shuffled_prompts": (2.0, 0.001, 0.0001, 2.0)}, "warning", "loss is 2, and 2"),
        ({"loss__shuffled_prompts": (2.0, 0.05, 0.01, 2.0)}, None, ""),
    ],
)
def test_a_written_evaluation_is_judged_by_its_gains(comparisons, expected, words):
    found = in_rows([evaluation(**comparisons)])
    assert severity(found, CODE) == expected
    assert not expected or words in found[CODE].evidence


def test_a_run_that_was_extended_is_not_judged_by_its_earlier_end():
    assert CODE not in in_rows([evaluation(label__shuffled_prompts=STAYS), {"step": 101, "loss": 1}])


@pytest.mark.parametrize("labels", [2, 7])
def test_guessing_is_found_and_knowing_a_third_of_the_rows_is_not(labels):
    guessing, knowing = (Counter(verdict(n, MAX_ROWS, labels, share) for n in range(100)) for share in (0, 1 / 3))
    assert guessing["warning"] >= 85
    assert knowing["warning"] <= 2


def letter_rows(count, seed, is_learnable=True):
    """The label follows from the text's last letter, or from nothing."""
    rng = random.Random(seed)
    texts = [f"{rng.randrange(1000)} {rng.choice('pqr')}" for _ in range(count)]
    return [
        {"text": text, "label": "xyz"["pqr".index(text[-1])] if is_learnable else rng.choice("xyz")} for text in texts
    ]


ANY_ROWS = {"eval_trained_rows": True}  # these tests compare scores, and some use the same rows for both


def sft(folder, model, train, held_out, steps, **sections):
    return {
        "method": "sft",
        "output_dir": folder,
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"train": train, "eval": held_out, "prompt": "{text}", "completion": "{label}", **ANY_ROWS},
        "optimizer": {"learning_rate": 1e-2, "schedule": "linear"},
        "run": {"steps": steps, "prompts_per_step": 12, "save_every": 1000},
        **sections,
    }


def grpo(folder, model, train, held_out, rewards, steps=1, **sections):
    return {
        "output_dir": folder,
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"train": train, "eval": held_out, "prompt": "{text}", **ANY_ROWS},
        "rewards": [{"use": reward} for reward in rewards],
        "sampling": {"group_size": 4, "max_tokens": 2},
        "run": {"steps": steps, "prompts_per_step": 4},
        **sections,
    }


def last_evaluation(result):
    return [row for row in result.log_history if "eval_runtime" in row][-1]


def partners_of(count):
    order = paired_rows(range(count), count)
    return {row: order[place ^ 1] for place, row in enumerate(order)}


def held_out_answers(folder):
    lines = sorted((folder / "samples").glob("eval-*"))[-1].read_text().splitlines()
    return [json.loads(line)["answers"][0]["text"] for line in lines]


@pytest.mark.parametrize("is_learnable", [pytest.param(True, marks=slow), False])
def test_training_on_labels_that_do_not_follow_from_the_text_is_found(tmp_path, model_folder, is_learnable):
    train, held_out = letter_rows(600, 0, is_learnable), letter_rows(128, 1, is_learnable)
    taught = grouptune.train(sft(tmp_path / "sft", model_folder, train, held_out, 50))
    row = last_evaluation(grouptune.train(grpo(tmp_path / "grpo", taught.model_dir, train, held_out, ["label"])))
    expected = None if is_learnable else "warning"
    assert [severity(in_run(tmp_path / name), CODE) for name in ("sft", "grpo")] == [expected, expected]

    answers, labels = held_out_answers(tmp_path / "grpo"), [row["label"] for row in held_out]
    shuffled = fmean(answers[other] == labels[own] for own, other in partners_of(128).items())
    assert row["eval_baselines/label/shuffled_prompts/score"] == pytest.approx(shuffled)
    assert row["eval_baselines/label/shuffled_prompts/gain"] == pytest.approx(row["eval_reward"] - shuffled)
    assert row["eval_baselines/label/constant_answer/score"] == pytest.approx(max(Counter(labels).values()) / 128)


def test_the_loss_with_another_prompt_is_the_stock_models(tmp_path, model_folder):
    rows = [{"prompt": f"Row {n}" + "!" * n, "completion": f" is {n * n}"} for n in range(8)]
    result = grouptune.train(sft(tmp_path, model_folder, rows, rows, 1, data={"train": rows, "eval": rows, **ANY_ROWS}))
    model, tokenizer = (kind.from_pretrained(result.model_dir) for kind in (AutoModelForCausalLM, AutoTokenizer))

    def loss(prompt_row, answer_row):
        prompt, answer = tokenizer.encode(prompt_row["prompt"]), [*tokenizer.encode(answer_row["completion"]), 2]
        return model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.item()

    shuffled = fmean(loss(rows[other], rows[own]) for own, other in partners_of(8).items())
    logged = [last_evaluation(result)[f"eval_baselines/loss/shuffled_prompts/{name}"] for name in ("score", "gain")]
    assert logged == pytest.approx([shuffled, shuffled - fmean(loss(row, row) for row in rows)], abs=1e-4)
    assert not [name for row in result.log_history if row["step"] == 0 for name in row if "baselines" in name]


def closeness(completion_ids, number, **_):
    return [-abs(sum(ids) % 10 - own) for ids, own in zip(completion_ids, number, strict=True)]


@pytest.mark.parametrize(("steps", "compares"), [(1, False), (6, True)])
def test_a_reward_that_may_be_paid_for_gets_few_further_answers(tmp_path, model_folder, steps, compares):
    given = []

    def judge(completion_ids, number, **_):
        given.extend(completion_ids)
        return closeness(completion_ids, number)

    rows = [{"text": f"{n}", "number": n % 10} for n in range(64)]
    recipe = grpo(tmp_path, model_folder, rows, rows, [judge], steps)
    row = last_evaluation(grouptune.train(recipe, "run.prompts_per_step=16", "sampling.eval_temperature=1"))
    trained = steps * 16 * 4
    assert len(given) - trained - 2 * len(rows) <= 0.05 * trained
    assert ("eval_baselines/judge/shuffled_prompts/gain" in row) == compares


def test_a_reward_that_fails_on_the_baselines_costs_the_run_nothing(tmp_path, model_folder, caplog):
    calls = []

    def limited(completion_ids, number, **_):
        calls.append(1)
        return closeness(completion_ids, number) if len(calls) <= 3 else "over the quota"

    rows = [{"text": f"{n}", "number": n % 10} for n in range(16)]
    recipe = grpo(tmp_path, model_folder, rows, rows, [limited])
    result = grouptune.train(recipe, "sampling.group_size=32", "sampling.eval_temperature=1")
    assert "could not be compared" in caplog.text
    assert (result.model_dir / "model.safetensors").is_file()


def test_a_script_gets_no_further_reward_calls_or_metrics(tmp_path, model_folder):
    given = []

    def counted(completion_ids, number, **_):
        given.extend(completion_ids)
        return closeness(completion_ids, number)

    rows = Dataset.from_list([{"prompt": f"{n}", "number": n % 10} for n in range(16)])
    sizes = {"per_device_train_batch_size": 128, "num_generations": 8, "num_generations_eval": 1}
    args = grouptune.trl.GRPOConfig(
        str(tmp_path), max_steps=3, max_completion_length=2, eval_strategy="steps", eval_steps=3, bf16=False, **sizes
    )
    trainer = grouptune.trl.GRPOTrainer(model_folder, counted, args, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    assert len(given) == 3 * 128 + 16
    assert not [name for row in trainer.state.log_history for name in row if "baselines" in name]


def test_the_loss_with_another_picture_is_the_stock_models(tmp_path):
    sizes = [(40, 24), (24, 24), (16, 32)]
    rows = [{"image": tiny_vision.photo(n, sizes[n % 3]), "text": "?", "label": f"{n}"} for n in range(8)]
    result = grouptune.train(sft(tmp_path / "run", tiny_vision.save_model(tmp_path / "model"), rows, rows, 1))
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(result.model_dir),
        tiny_vision.make_processor("idefics3"),
    )
    losses = []
    for own, other in partners_of(8).items():
        picture = rows[other]["image"].resize(rows[own]["image"].size)
        answer = processor.tokenizer.encode(f"{own}<|im_end|>\n")
        losses.append(-tiny_vision.stock_logprobs(model, processor, "?", [picture], answer).mean().item())
    assert last_evaluation(result)["eval_baselines/loss/shuffled_images/score"] == pytest.approx(
        fmean(losses), abs=1e-4
    )


def colour_rows(count, seed, answer_is_in):
    """The label is given away by the "picture" or by the "text"."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        label, other = rng.randrange(2), rng.randrange(2)
        shade = [rng.randrange(60) for _ in range(3)]
        shade[label if answer_is_in == "picture" else other] = 255
        text = "pq"[label] if answer_is_in == "text" else rng.choice("pq")
        rows.append({"image": PIL.Image.new("RGB", (16, 16), tuple(shade)), "text": text, "label": "xy"[label]})
    return rows


@slow
@pytest.mark.parametrize("answer_is_in", ["picture", "text"])
def test_a_model_that_never_looks_at_the_picture_is_found(tmp_path, answer_is_in):
    train, held_out = colour_rows(96, 0, answer_is_in), colour_rows(48, 1, answer_is_in)
    start, images = tiny_vision.save_model(tmp_path / "model"), {"processor": {"do_image_splitting": False}}
    taught = grouptune.train(sft(tmp_path / "sft", start, train, held_out, 40, images=images))
    recipe = grpo(tmp_path / "grpo", taught.model_dir, train, held_out, ["label"], images=images)
    row = last_evaluation(grouptune.train(recipe))
    for found in (in_run(tmp_path / name) for name in ("sft", "grpo")):
        assert severity(found, CODE) == (None if answer_is_in == "picture" else "warning")
        assert CODE not in found or "does not use the picture" in found[CODE].cause

    partners = partners_of(48)
    swapped = [own | {"image": held_out[partners[place]]["image"]} for place, own in enumerate(held_out)]
    score = grouptune.evaluate(recipe | {"data": recipe["data"] | {"eval": swapped}})["eval_reward"]
    assert row["eval_baselines/label/shuffled_images/score"] == pytest.approx(score)
