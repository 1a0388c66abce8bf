import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import grouptune
from grouptune.commands import app
from grouptune.report.terminal import describe_evaluation


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def test_recipes_run_in_order_and_eval_prints_json(project):
    project.write_text("\n".join('name = "sft"' if "name = " in x else x for x in project.read_text().splitlines()))
    trained = run("train", project.with_stem("sft"), project, "run.steps=3")
    assert (trained.exit_code, trained.stdout) == (0, "")
    assert "step 3/3  reward" in trained.stderr
    assert "\x1b" not in trained.stderr
    history = json.loads((project.parent / "run" / "trainer_state.json").read_text())["log_history"]
    for overrides, row in (([], history[-2]), (["model.name=sft"], history[0])):
        metrics = json.loads(run("eval", project, *overrides, "--json").stdout)
        assert metrics["eval_entropy"] == pytest.approx(row["eval_entropy"], rel=1e-6)
    assert "letters" in run("eval", project).stdout


def test_a_terminal_gets_a_bar(project):
    shown = run("train", project, env={"TTY_COMPATIBLE": "1", "TERM": "xterm"}).stderr
    assert "━" in shown
    assert "left" in shown
    assert "step 1/2" not in shown


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=missing.jsonl", "missing.jsonl: No such file"),
        ("data.eval=empty.jsonl", "empty.jsonl: there are no rows"),
        ("data.eval=broken.jsonl", "broken.jsonl, line 2: there is no value for 'text'"),
        ("data.prompt={txt}", "no column 'txt', which data.prompt needs. Did you mean 'text'?"),
        ("data.balance=labels", "Did you mean 'label'?"),
        ("data.max_length=5", "train.jsonl, line 1: the prompt has 36 tokens"),
        ("model.name=./nowhere", "no such folder"),
        ("model.name=.", "no config.json"),
        ("model.chat_template=missing.jinja", "missing.jinja"),
        ("model.chat_template={{ x }}" + "語" * 300, "not a template's text"),
        ("rewards.1.column=emotion", "no column 'emotion'"),
        ("rewards.0.use=lable", "Did you mean 'label'?"),
        ("rewards.0.use=my_rewards.py:leters", "Did you mean 'letters'?"),
        ("rewards.0.use=missing.py:f", "missing.py: no such file"),
        ("run.step=2", "Did you mean 'run.steps'?"),
        ("missing.toml", "missing.toml: No such file"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(project, override, message):
    (project.parent / "empty.jsonl").write_text("\n")
    (project.parent / "broken.jsonl").write_text('{"text": "a", "label": "x"}\n{"label": "x"}\n')
    result = run("train", project, override)
    assert result.exit_code == 2
    [line] = result.stderr.splitlines()
    assert message in line
    assert not (project.parent / "run").exists()


def test_a_reward_of_the_wrong_length_is_bad_input_and_the_fixed_recipe_runs(project):
    (project.parent / "wrong.py").write_text("def one(**_):\n    return [1.0]\n")
    result = run("train", project, "rewards.0.use=wrong.py:one")
    assert result.exit_code == 2
    assert "'one' returned 1 values for 3 answers" in result.stderr
    assert run("train", project).exit_code == 0


def test_a_run_that_cannot_go_on_exits_with_1(project):
    (project.parent / "my_rewards.py").write_text("def letters(**_):\n    raise OSError('\\x1b[2J')\n")
    result = run("train", project)
    assert result.exit_code == 1
    assert "Traceback" in result.stderr
    assert "\x1b" not in result.stderr


def test_labels_cannot_drive_the_terminal():
    text = describe_evaluation({"eval_rewards/a/mean_recall": 1.0, "eval_rewards/a/recall/\x1b[2J": 1.0})
    assert text == r"mean recall 1.000 (\x1b[2J 1.00)"


def test_an_evaluation_says_how_much_it_left_out():
    assert "75.0% of the answers are unscored" in describe_evaluation({"eval_frac_unscored": 0.75})


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "grouptune", "--help"], capture_output=True, text=True, check=True
    )
    assert "train" in result.stdout
    assert " torch" not in result.stderr


def test_written_answers_are_read_as_the_recipes_other_files_are(project):
    (file := project.parent / "answers.csv").write_text("Completion;Label\nnée x;x\n", encoding="cp1252")
    result = CliRunner().invoke(app, ["check", str(project), "data.encoding=cp1252", "--answers", str(file)])
    assert result.exit_code == 0, result.output
    assert "née x" in result.output


def test_check_returns_values_to_python_and_writes_nothing(project):
    result = grouptune.check(project, "run.steps=5")
    rewards = [answer.reward for group in result.samples for answer in group.answers]
    assert result.metrics["reward"] == pytest.approx(sum(rewards) / len(rewards))
    assert (result.estimate.steps, result.estimate.evaluations, result.unread_columns) == (5, 2, ["label"])
    assert "<|im_start|>assistant\n⟦" in result.example[0]
    (file := project.with_name("answers.txt")).write_text("abc\nAB")
    scored = grouptune.check(project, answers=file)
    assert [(Path(place).name, answer.text) for place, answer in scored.items()] == [
        ("answers.txt, line 1", "abc"),
        ("answers.txt, line 2", "AB"),
    ]
    assert not project.with_name("run").exists()


def test_the_export_package_does_not_hide_the_function():
    script = "import grouptune.export.ollama, grouptune; assert callable(grouptune.export)"
    subprocess.run([sys.executable, "-c", script], check=True)
