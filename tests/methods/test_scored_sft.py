"""SFT with rewards, and completions that are JSON."""

import json

import pytest
from command_line import json_lines, log_of, run
from safetensors.torch import load_file

import grouptune
from grouptune.data.layouts.template import CompletionTemplate
from grouptune.doctor.readers import read_log

SCORED = 'rewards=[{use="label"}]', "sampling.max_tokens=2"


def test_rewards_score_what_sft_has_learned_and_do_not_change_it(project):
    recipe, folder = project.with_stem("sft"), project.with_name("sft")
    learning = "data.completion=x", "optimizer.learning_rate=0.03", "run.steps=8"
    assert "warning" not in run("train", recipe, *learning, *SCORED, "run.eval_every=4").stderr
    first, *_, last, _ = log_of(folder)
    assert (first["eval_reward"], last["eval_reward"]) == (0, pytest.approx(1 / 3))  # one of three labels is x
    assert last["eval_loss"] < first["eval_loss"]
    assert read_log(folder).kind == "supervised"

    assert "reward 0.333" in run("eval", folder).stdout
    saved = json_lines((folder / "predictions" / "final-on-validation.jsonl").read_text())
    assert [(row["prediction"], row["gold"], row["reward"]) for row in saved] == [("x", g, g == "x") for g in "yzx"]

    plain = grouptune.train(recipe, *learning, "output_dir=plain").model_dir
    ours, theirs = (load_file(model / "model.safetensors") for model in (folder / "final", plain))
    assert all(ours[name].equal(theirs[name]) for name in theirs)


def test_a_chat_is_answered_without_its_last_answer(tmp_path, model_folder):
    chat, seen = [{"role": role, "content": str(n)} for n, role in enumerate(["user", "assistant"] * 2)], []

    def same(prompts, completion, **_):
        seen.append((prompts[0], completion[0]))
        return [1.0] * len(prompts)

    recipe = {"method": "sft", "output_dir": tmp_path, "model": {"name": model_folder}, "rewards": [{"use": same}]}
    recipe["data"] = {key: [{"messages": chat}] for key in ("train", "eval")}
    assert grouptune.evaluate(recipe, "sampling.max_tokens=2")["eval_rewards/same/mean"] == 1
    assert seen[0] == (chat[:3], "3")


def test_rewards_that_cannot_score_the_held_out_rows_are_refused(project):
    with pytest.raises(grouptune.InputError, match="no column 'emotion'"):
        grouptune.evaluate(project.with_stem("sft"), 'rewards=[{use="label", column="emotion"}]')


@pytest.mark.parametrize(
    ("cell", "quoted", "bare"),
    [
        ('27" \\ é\n', '27" \\ é\n', '27" \\ é\n'),
        ("12.5", "12.5", 12.5),
        ("007", "007", "007"),
        ("TRUE", "TRUE", True),
        ("", "", None),
        ("NaN", "NaN", "NaN"),
        (False, "False", False),
        (["a"], '["a"]', ["a"]),
    ],
)
def test_a_json_completion_stays_valid_whatever_a_cell_holds(cell, quoted, bare):
    text = CompletionTemplate('{a}: {{"quoted": "<{a}>", "bare": [{a}]}}').fill({"a": cell})
    before, _, document = text.partition(': {"quoted"')
    assert before == quoted
    assert json.loads('{"quoted"' + document) == {"quoted": f"<{quoted}>", "bare": [bare]}


@pytest.mark.parametrize("template", ['He said "{a}"', "[{a}]", "\\boxed{{{a}}}", "<answer>{a}</answer>"])
def test_a_completion_that_is_not_json_gets_cells_as_they_are(template):
    assert CompletionTemplate(template).fill({"a": 'x"\\'}) == template.format(a='x"\\')
