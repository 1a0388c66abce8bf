"""Whole runs, through the public functions."""

import json
import math
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerState

import grouptune
from grouptune.engine.startup import starting
from grouptune.training.loop.loop import Loop

bit_exact = pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU is deterministic")


def steps(result):
    return [row for row in result.log_history if "loss" in row]


def evaluations(result):
    return [row for row in result.log_history if "eval_runtime" in row]


def contents(run):
    """All that a run produced, apart from its timings."""
    history = json.loads((run / "trainer_state.json").read_text())["log_history"]
    return (
        [{key: value for key, value in row.items() if "time" not in key and "second" not in key} for row in history],
        {file.name: file.read_text() for file in (run / "samples").glob("*")},
        (run / "final" / "model.safetensors").read_bytes(),
    )


def interrupt(monkeypatch, after, *arguments):
    step = Loop._step

    def stopping(loop):
        if loop.state.global_step == after:
            raise KeyboardInterrupt
        return step(loop)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_step", stopping)
        with pytest.raises(KeyboardInterrupt):
            grouptune.train(*arguments)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_grpo_raises_the_reward(project, family):
    folder = tiny.save_model(project.parent / "start", family)
    settings = ["run.steps=26", "optimizer.learning_rate=1e-2", "sampling.group_size=8"]
    rows = steps(grouptune.train(project, f"model.name={folder}", *settings))
    assert sum(row["reward"] for row in rows[-5:]) / 5 > sum(row["reward"] for row in rows[:5]) / 5 + 0.3
    gap = "sampling/sampling_logp_difference/max"
    assert max(row[gap] for row in rows if gap in row) < 1e-4


def test_the_run_folder(project, model_folder):
    result = grouptune.train(project, "run.steps=5", "run.save_every=2", "run.eval_every=3", "objective.beta=0.1")
    run = project.parent / "run"
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-5"]
    state = TrainerState.load_from_json(run / "trainer_state.json")
    assert (state.global_step, state.max_steps, state.log_history) == (5, 5, result.log_history)
    assert [row["step"] for row in steps(result)] == [1, 2, 3, 4, 5]
    assert [row["step"] for row in evaluations(result)] == [0, 3, 5]
    assert json.loads((run / "recipe.json").read_text())["format_version"] == 2

    first = steps(result)[0]
    assert abs(first["kl"]) < 1e-6 < steps(result)[-1]["kl"]
    assert 0.5 < first["frac_tokens_shared"] < 1
    for name in ("weight_change", "tokens_per_second", "time/sample", "time/reference", "time/update"):
        assert first[name] > 0
    groups = [json.loads(line) for line in (run / "samples" / "train-000001.jsonl").read_text().splitlines()]
    rewards = [answer["reward"] for group in groups for answer in group["answers"]]
    assert (len(groups), len(rewards), sum(rewards) / 12) == (3, 12, pytest.approx(first["reward"]))

    start = AutoModelForCausalLM.from_pretrained(model_folder)
    for folder in (result.model_dir, run / "checkpoint-4"):
        assert not torch.equal(AutoModelForCausalLM.from_pretrained(folder).lm_head.weight, start.lm_head.weight)
        assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHAT_TEMPLATE


def test_without_beta_there_is_no_reference(project):
    assert not {"kl", "time/reference"} & steps(grouptune.train(project))[0].keys()


def test_all_tied_steps_are_logged_and_change_nothing(project):
    rows = steps(grouptune.train(project, 'rewards=[{use="format"}]'))
    assert [(row["frac_reward_zero_std"], row["grad_norm"], row["weight_change"]) for row in rows] == [(1, 0, 0)] * 2
    assert rows[0]["entropy"] > 1


def test_the_layout_changes_neither_samples_nor_weights(project):
    settings = ["objective.beta=0.1", "optimizer.adam_epsilon=1e-3"]
    first = grouptune.train(project, *settings)
    second = grouptune.train(project, *settings, "output_dir=other", "run.token_budget=1", "sampling.batch_size=5")
    assert contents(first.model_dir.parent)[1] == contents(second.model_dir.parent)[1]
    weights = [load_file(result.model_dir / "model.safetensors") for result in (first, second)]
    assert_close(*weights, atol=1e-5, rtol=0)


@bit_exact
@pytest.mark.parametrize(
    ("recipe", "family", "dtype"),
    [
        ("grpo", "llama", "float32"),
        ("grpo", "llama", "bfloat16"),
        ("sft", "gpt2", "float32"),
        ("sft", "gpt2", "float16"),
        ("grpo", "qwen3_5_text", "bfloat16"),
        *(pytest.param("grpo", family, "float32", marks=pytest.mark.slow) for family in tiny.HYBRID),
    ],
)
def test_a_resumed_run_is_bit_exact_across_an_epochs_end(project, monkeypatch, recipe, family, dtype):
    folder = tiny.save_model(project.parent / "start", family)  # gpt2 has dropout and tied weights
    arguments = [project.with_stem(recipe), f"model.name={folder}", f"model.dtype={dtype}", "run.steps=6"]
    arguments += ["run.prompts_per_step=2", "run.save_every=3", "objective.beta=0.1", "optimizer.schedule=cosine"]
    grouptune.train(*arguments, "output_dir=whole")
    interrupt(monkeypatch, 4, *arguments, "output_dir=resumed")
    interrupt(monkeypatch, 3, *arguments, "output_dir=resumed")  # it must start at 3, or this would not stop it
    grouptune.train(*arguments, "output_dir=resumed")
    assert contents(project.parent / "resumed") == contents(project.parent / "whole")


@bit_exact
@pytest.mark.parametrize("damage", ["cut", "delete"])
@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "engine.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, monkeypatch, caplog, capsys, file, damage):
    arguments = [project, "run.steps=3", "run.save_every=1"]
    grouptune.train(*arguments, "output_dir=whole")
    interrupt(monkeypatch, 2, *arguments)
    path = project.parent / "run" / "checkpoint-2" / file
    path.write_bytes(path.read_bytes()[:-9]) if damage == "cut" else path.unlink()
    grouptune.train(*arguments)
    assert f"checkpoint-2 is damaged ({file}" in caplog.text
    assert "from step 1 to 3" in capsys.readouterr().err
    assert contents(project.parent / "run") == contents(project.parent / "whole")


@bit_exact
def test_a_finished_run_can_take_more_steps_after_its_project_has_moved(project):
    whole = grouptune.train(project, "run.steps=4", "run.eval_every=2", "output_dir=whole")
    grouptune.train(project)
    moved = shutil.copytree(project.parent, project.parent.with_name(project.parent.name + "-moved"))
    grouptune.train(moved / project.name, "run.steps=4")
    assert contents(moved / "run") == contents(whole.model_dir.parent)


def test_an_existing_run_is_never_overwritten(project):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in (project.parent / "run").rglob("*")}

    result = grouptune.train(project)
    before = snapshot()
    assert grouptune.train(project) == result
    for override, message in [
        ("seed=1", "seed was 0 and is now 1"),
        ("rewards.1.weight=2", "rewards.1.weight was 0.5"),
        ("data.train=validation.jsonl", "rows of data.eval and data.train have changed"),
        ("run.steps=1", "2 steps already"),
        ("output_dir=run/final", "not empty"),
    ]:
        with pytest.raises(grouptune.InputError, match=message):
            grouptune.train(project, override)
    assert snapshot() == before


def test_a_folder_in_use_is_refused(project, monkeypatch):
    def second_run(loop):
        grouptune.train(project)

    monkeypatch.setattr(Loop, "run", second_run)
    with pytest.raises(grouptune.InputError, match="in use"):
        grouptune.train(project)


def test_sft_learns_and_grpo_starts_from_it(project):
    settings = ["run.epochs=30", "optimizer.learning_rate=1e-2", "data.completion=<answer>x</answer>"]
    sft = grouptune.train(project.with_stem("sft"), *settings)
    assert (len(steps(sft)), steps(sft)[-1]["epoch"]) == (90, 30)
    assert evaluations(sft)[-1]["eval_loss"] < 0.1 < evaluations(sft)[0]["eval_loss"]

    rewards = 'rewards=[{use="format", tags=["answer"]}, {use="label"}]'
    grpo = grouptune.train(project, "model.name=sft", rewards, "sampling.max_tokens=30", "objective.beta=0.1")
    start = evaluations(grpo)[0]
    assert abs(steps(grpo)[0]["kl"]) < 1e-6
    assert (start["eval_rewards/format/mean"], start["eval_completions/clipped_ratio"]) == (1, 0)
    # One of the three held-out rows has the label x.
    assert [start[f"eval_rewards/label/recall/{label}"] for label in "xyz"] == [1, 0, 0]
    for name in ("mean", "mean_recall", "stderr"):
        assert start[f"eval_rewards/label/{name}"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_saved_model_is_the_trained_one_in_full_precision(project, dtype):
    recipe = project.with_stem("sft")
    result = grouptune.train(recipe, f"model.dtype={dtype}")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(result.model_dir), tiny.make_tokenizer()
    assert not torch.equal(model.lm_head.weight, model.lm_head.weight.bfloat16().float())
    episodes = [
        tiny.episode(
            tokenizer.encode(f"<|im_start|>user\nName it: comment {n}<|im_end|>\n<|im_start|>assistant\n"),
            tokenizer.encode("xyz"[n % 3] + "<|im_end|>\n"),
        )
        for n in (7, 8, 9)
    ]
    loss = evaluations(result)[-1]["eval_loss"]
    tolerance = 1e-4 if dtype == "float32" else 0.05
    assert loss == pytest.approx(-tiny.stock_logprobs(model, episodes).mean().item(), abs=tolerance)
    assert grouptune.evaluate(recipe, f"model.dtype={dtype}")["eval_loss"] == pytest.approx(loss)


def test_sft_drops_and_counts_rows_that_the_limit_empties(project, caplog):
    with (project.parent / "train.jsonl").open("a") as file:
        file.write(json.dumps({"text": "long " * 20, "label": "x"}))
    grouptune.train(project.with_stem("sft"), "data.max_length=60")
    assert "Dropped 1 rows" in caplog.text
    assert "train.jsonl, line 8" in caplog.text
    with pytest.raises(grouptune.InputError, match="no row has anything to train on within 5 tokens"):
        grouptune.train(project.with_stem("sft"), "data.max_length=5", "output_dir=other")


def test_a_base_model_keeps_the_chat_template_it_was_given(project):
    tokenizer = tiny.make_tokenizer(None)
    tokenizer.eos_token = "<|endoftext|>"
    tiny.save_model(project.parent / "base", tokenizer=tokenizer, eos_token_id=0)
    (project.parent / "chat.jinja").write_text(tiny.CHAT_TEMPLATE)
    result = grouptune.train(project.with_stem("sft"), "model.name=base", "model.chat_template=chat.jinja")
    assert AutoTokenizer.from_pretrained(result.model_dir).chat_template == tiny.CHAT_TEMPLATE
    assert AutoModelForCausalLM.from_pretrained(result.model_dir).generation_config.eos_token_id == [0, 2]


def test_answers_end_where_the_models_context_does(project):
    tiny.save_model(project.parent / "short", "gpt2", n_positions=40)
    row = steps(grouptune.train(project, "model.name=short"))[0]
    assert row["completions/max_length"] == 4  # the prompts have 36 tokens


def test_a_model_with_nothing_to_train_is_refused(project, monkeypatch):
    monkeypatch.setattr(starting, "load_model", lambda *_, **__: tiny.make_model().requires_grad_(False))
    with pytest.raises(grouptune.InputError, match="no trainable parameters"):
        grouptune.train(project)


def test_from_python_with_rows_and_a_reward_that_fails(tmp_path, model_folder):
    def fragile(completion_ids):
        return [1 / (ids[0] % 2) for ids in completion_ids]

    recipe = {
        "output_dir": tmp_path / "run",
        "model": {"name": model_folder},
        "data": {"train": [{"prompt": "a"}, {"prompt": "b"}]},
        "sampling": {"max_tokens": 3},
        "rewards": [{"use": fragile}, {"use": lambda completions: [1.0] * len(completions)}],
    }
    [row] = steps(grouptune.train(recipe))
    assert 0 < (errors := row["rewards/fragile/errors"]) < 16
    assert (row["reward"], row["frac_unscored"]) == (2 - errors / 16, 0)  # a failure counts as 0
    assert math.isfinite(row["loss"])


def test_a_changed_reference_model_is_refused_on_resume(project):
    arguments = [project, "model.name=start", "objective.beta=0.1"]
    tiny.save_model(project.parent / "start")
    grouptune.train(*arguments)
    tiny.save_model(project.parent / "start", seed=1)
    with pytest.raises(grouptune.InputError, match="KL reference"):
        grouptune.train(*arguments, "run.steps=3")


def test_a_lost_final_model_is_made_again_but_a_finished_run_is_not_restarted(project):
    final = grouptune.train(project).model_dir
    before = contents(final.parent)
    (final / "README.md").write_text("My model")
    (final / "model.safetensors").unlink()
    grouptune.train(project)
    assert (contents(final.parent), (final / "README.md").read_text()) == (before, "My model")
    for folder in (final, final.with_name("checkpoint-2")):
        shutil.rmtree(folder)
    with pytest.raises(grouptune.InputError, match="has finished"):
        grouptune.train(project)


def test_a_run_that_is_older_than_a_key_resumes_with_its_default_only(project):
    grouptune.train(project, "run.steps=1")
    file = project.parent / "run" / "recipe.json"
    saved = json.loads(file.read_text())
    del saved["recipe"]["images"], saved["recipe"]["rewards"][0]["threshold"]
    file.write_text(json.dumps(saved))
    for change in ("images.tower=trained", "adapter={}"):
        with pytest.raises(grouptune.InputError, match="holds a different run"):
            grouptune.train(project, change)
    assert grouptune.train(project).log_history[-1]["step"] == 2


def test_a_model_that_cannot_run_in_bf16_says_what_to_set(project, monkeypatch):
    monkeypatch.setitem(tiny.NOT_SHARING, "xglm", {"d_model": 32, "num_layers": 1, "attention_heads": 4, "ffn_dim": 32})
    tiny.save_model(project.parent / "start", "xglm", pad_token_id=0)
    with pytest.raises(grouptune.InputError, match=r'model\.dtype = "float32"'):
        grouptune.train(project, "model.name=start", "model.dtype=bfloat16")
    assert len(steps(grouptune.train(project, "model.name=start"))) == 2
