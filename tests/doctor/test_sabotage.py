"""Real runs with a fault put in: the doctor must name it, live and before the start."""

import json
import re

import pytest
import tiny
import transformers
import trl
from datasets import Dataset
from typer.testing import CliRunner

import grouptune
import grouptune.trl
from grouptune.commands import app
from grouptune.trl import DoctorCallback

ONLY_LETTERS = 'rewards=[{use="my_rewards.py:letters"}]'


@pytest.fixture(scope="module")
def talker(tmp_path_factory, model_folder):
    """A model that answers with about 30 varied characters and then stops."""
    rows = [
        {"n": n, "answer": "".join("abc123"[(n >> k) % 6 if k % 2 else (n * k) % 6] for k in range(30))}
        for n in range(99)
    ]
    recipe = {
        "method": "sft",
        "output_dir": tmp_path_factory.mktemp("talker"),
        "model": {"name": model_folder},
        "data": {"train": rows, "prompt": "Name it: comment 0", "completion": "{answer}"},
        "optimizer": {"learning_rate": 1e-2},
        "run": {"steps": 120, "save_every": 120},
    }
    return [f"model.name={grouptune.train(recipe).model_dir}", "sampling.max_tokens=64", ONLY_LETTERS]


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


def told(text):
    """Each finding's code, with the step at which it was printed."""
    step, found = 0, []
    for line in text.splitlines():
        if match := re.match(r"step (\d+)/", line):
            step = int(match[1])
        elif match := re.match(r"(?:warning|error|info): .* \((\w+), steps? ", line):
            found.append((match[1], step))
    assert len(dict(found)) == len(found)
    return dict(found)


def test_a_sound_run_is_told_nothing(project, talker):
    # A count of all letters pays for length, and a run that finds that out is not sound.
    project.with_name("opening.py").write_text(
        "def letters(completions, **_):\n"
        "    return [sum(c in 'abc' for c in m[0]['content'][:24]) / 6 for m in completions]\n"
    )
    sound = *talker, 'rewards=[{use="opening.py:letters"}]'
    assert told(run("train", project, *sound, "run.steps=20").stderr) == {}
    assert "No problem found" in run("check", project, *sound, "output_dir=other").stdout


@pytest.mark.parametrize(
    ("fault", "codes", "within"),
    [
        ('rewards=[{use="my_rewards.py:letters"}, {use="format"}]', {"dead_reward"}, 20),
        ("sampling.max_tokens=8", {"truncation"}, 3),
        ("optimizer.learning_rate=0", {"weights_frozen"}, 20),
        ("optimizer.learning_rate=1", {"divergence", "entropy_collapse"}, 20),
    ],
)
def test_a_fault_is_named_while_the_run_goes_on(project, talker, fault, codes, within):
    output = run("train", project, *talker, fault, "run.steps=22").stderr
    assert min(told(output).get(code, 99) for code in codes) <= within, output
    assert "truncation" not in codes or "cap of 8 tokens" in output


def test_one_answer_to_everything_is_named_and_can_stop_the_run(project):
    grouptune.train(project.with_stem("sft"), "run.steps=60", "optimizer.learning_rate=1e-2", "data.completion=x")
    arguments = ["train", project, "model.name=sft", 'rewards=[{use="label"}]', "run.steps=40"]
    stopping = [*arguments, 'run.stop_on=["constant_answer"]']
    step = told(run(*stopping).stderr)["constant_answer"]
    folder = project.parent / "run"
    assert step <= 20
    assert [path.name for path in folder.glob("checkpoint-*")] == [f"checkpoint-{step}"]
    assert json.loads((folder / "final" / "trainer_state.json").read_text())["log_history"][-2]["eval_reward"] > 0
    assert "One answer to everything" in (folder / "report.html").read_text()
    assert "has finished already" in run(*stopping).stderr
    assert f"from step {step} to 40" in run(*arguments).stderr


def test_check_names_a_dead_reward_and_a_short_cap_and_writes_nothing(project, talker):
    faults = ['rewards=[{use="my_rewards.py:letters"}, {use="format"}]', "sampling.max_tokens=8", "objective.beta=0.1"]
    output = run("check", project, *talker, *faults).stdout
    assert told(output).keys() == {"dead_reward", "truncation"}
    for fact in ("| <|im_start|>user", "format: fired on 0 of 24 answers", "Cut off: 100%", "KL at the start: 0.0000"):
        assert fact in output
    assert re.search(r"Time: about 0:00:\d\d, for 2 steps of .* and 2 evaluations .*\nMemory: about \d", output)
    assert not (project.parent / "run").exists()


@pytest.mark.parametrize("score", [1, -2])
def test_check_suspects_a_constant_reward_and_points_to_no_file(project, score):
    project.with_name("flat.py").write_text(f"def flat(completions, **_):\n    return [{score}] * len(completions)\n")
    output = run("check", project, 'rewards=[{use="flat.py:flat"}]').stdout
    assert "error: A reward gives every answer the same score (dead_reward" in output
    assert f"flat gave {score} to all 24 answers" in output
    assert ("no_signal" in output, "samples/" in output, "best and worst" in output) == (False, False, False)


def test_check_shows_a_group_whose_answers_differ(project):
    project.with_name("late.py").write_text(
        "def late(completions, prompts, **_):\n"
        "    return [n % 2 if prompt != prompts[0] else 0 for n, prompt in enumerate(prompts)]\n"
    )
    shown = run("check", project, 'rewards=[{use="late.py:late"}]').stdout.partition("Its best and worst answers:")[2]
    assert set(re.findall(r"\n  reward (\d)", shown)) == {"0", "1"}


def test_check_shows_what_sft_trains_on(project):
    output = run("check", project.with_stem("sft")).stdout
    assert re.search(r"assistant\n    \| ⟦[xyz]<\|im_end\|>", output)


def test_check_scores_written_answers_without_the_weights(project, monkeypatch):
    tiny.save_model(project.parent / "start")
    (project.parent / "start" / "model.safetensors").unlink()
    (project.parent / "mine.csv").write_text("completion,label\nIt is y.,y\n<answer>y</answer>,y\n,y\n\x1b[2J,z\n")
    (project.parent / "mine.txt").write_text("x\ny\n")
    monkeypatch.chdir(project.parent)
    output = run("check", project, "model.name=start", "--answers", "mine.csv").stdout
    assert re.findall(r"label (\d)\)", output) == ["0", "1", "0", "0"]
    assert "mine.csv, line 3\n  reward 2.67 (letters 2.17, label 1)" in output
    assert "\x1b" not in output
    result = run("check", project, "model.name=start", "--answers", "mine.txt")
    assert "label: fired on 1 of 2" in result.stdout
    assert "text, label: taken from" in result.stderr


def test_answers_are_printed_as_they_come(project):
    assert run("train", project, "run.print_samples=5").stderr.count("\n  reward ") == 2 * 5


def test_a_run_that_fails_still_has_its_report(project):
    (project.parent / "my_rewards.py").write_text(
        "def letters(completions, trainer_state, **_):\n"
        "    return [0] * len(completions) if trainer_state.global_step < 1 else []\n"
    )
    with pytest.raises(grouptune.InputError):
        grouptune.train(project)
    assert "comment" in (project.parent / "run" / "report.html").read_text()


@pytest.mark.parametrize("module", [trl, grouptune.trl], ids=["trl", "grouptune"])
def test_the_callback_stops_either_trainer_with_a_checkpoint(module, model_folder, tmp_path, capsys):
    def never(completions, **_):
        return [0.0] * len(completions)

    options = {"use_cpu": True, "bf16": False, "logging_steps": 1, "max_steps": 50, "max_completion_length": 2}
    rows, doctor = Dataset.from_dict({"prompt": ["a", "b"]}), DoctorCallback(stop_on=["dead_reward"])
    trainer = module.GRPOTrainer(
        model_folder, never, module.GRPOConfig(str(tmp_path), **options), rows, callbacks=[doctor]
    )
    step = trainer.train().global_step
    output = capsys.readouterr().err
    assert step <= 20
    assert output.count("(dead_reward, ") == 1
    assert "max_completion_length" in output
    assert transformers.TrainerState.load_from_json(tmp_path / f"checkpoint-{step}" / "trainer_state.json")
    assert "never has a mean of 0" in (tmp_path / "report.html").read_text()


def test_a_misspelt_code_is_refused(project):
    with pytest.raises(grouptune.InputError, match="Did you mean 'saturated'"):
        DoctorCallback("saturate")
    with pytest.raises(grouptune.InputError, match="Did you mean 'saturated'"):
        grouptune.train(project, 'run.stop_on=["saturate"]')
