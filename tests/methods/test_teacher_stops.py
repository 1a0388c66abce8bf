"""A base student learns to write its teacher's end token, and must then stop at it."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import grouptune
import grouptune.trl

END_OF_TEXT, END_OF_TURN = 0, 2
ROWS = [{"prompt": f"Question {n}:", "completion": " yes"} for n in range(6)]


def save(folder, end, template):
    """A model that always writes <|im_end|>, and declares `end` as its only end token."""
    model, tokenizer = tiny.make_model("phi", eos_token_id=end), tiny.make_tokenizer(template)
    model.lm_head.bias.data[END_OF_TURN] = 30.0
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        "student": save(tmp_path_factory.mktemp("base"), END_OF_TEXT, None),
        "declared": save(tmp_path_factory.mktemp("instruct"), END_OF_TURN, None),
        "by its template": save(tmp_path_factory.mktemp("chat"), END_OF_TEXT, tiny.CHAT_TEMPLATE),
    }


def recipe(folder, models, teacher="declared", answers="sampled"):
    rows = ROWS if answers == "given" else [{"prompt": row["prompt"]} for row in ROWS]
    return {
        "method": "distill",
        "output_dir": folder,
        "model": {"name": models["student"], "dtype": "float32"},
        "distillation": {"teacher": models[teacher], "answers": answers},
        "data": {"train": rows[:4], "eval": rows[4:]},
        "sampling": {"group_size": 2, "max_tokens": 5} if answers == "sampled" else {},
        "run": {"steps": 1, "prompts_per_step": 2},
    }


def written_by(folder):
    return AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([[9]]), max_new_tokens=5)[0, 1:].tolist()


@pytest.mark.parametrize("teacher", ["declared", "by its template"])
def test_the_student_stops_in_training_in_evaluation_and_once_saved(teacher, models, tmp_path):
    result = grouptune.train(recipe(tmp_path, models, teacher))
    names = "completions/max_length", "eval_completions/max_length"
    assert [row[name] for row in result.log_history for name in names if name in row] == [1, 1, 1]
    assert written_by(result.model_dir) == [END_OF_TURN]
    assert written_by(models["student"]) == [END_OF_TURN] * 5


def test_an_adapter_trained_on_given_answers_is_exported_with_the_stop(models, tmp_path):
    grouptune.train(recipe(tmp_path / "run", models, answers="given"), "adapter.rank=2")
    grouptune.export(tmp_path / "run", tmp_path / "merged")
    assert written_by(tmp_path / "merged") == [END_OF_TURN]


def test_a_recipe_can_keep_the_students_own_end_tokens(models, tmp_path):
    result = grouptune.train(recipe(tmp_path, models), "distillation.stop_at_teacher_end=false")
    assert result.log_history[1]["completions/min_length"] == 5


def test_a_scripts_student_stops_for_a_teacher_that_has_no_files(models, tmp_path):
    options = {"use_cpu": True, "bf16": False, "max_steps": 1, "logging_steps": 1, "max_completion_length": 5}
    config = grouptune.trl.DistillationConfig(str(tmp_path), per_device_train_batch_size=2, **options)
    rows = [{"prompt": row["prompt"]} for row in ROWS]
    trainer = grouptune.trl.DistillationTrainer(models["student"], tiny.make_model("phi"), config, rows)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    assert trainer.state.log_history[0]["completions/max_length"] == 1
    assert GenerationConfig.from_pretrained(tmp_path / "saved").eos_token_id == [END_OF_TEXT, END_OF_TURN]
