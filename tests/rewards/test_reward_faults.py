"""User code that exits, hangs or dies loses no whole step, and does not pass for a finished run."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from datasets import Dataset
from transformers import TrainerCallback
from typer.testing import CliRunner

import grouptune
from grouptune.commands import app
from grouptune.trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from tests.training.test_training import bit_exact, contents

CODE = """
import asyncio, multiprocessing, os, pathlib, re, sqlite3, sys, time
from concurrent.futures import ThreadPoolExecutor

def fault(is_due):
    '''Runs the code in fault.txt, if there is such a file. That may set `scores`.'''
    folder, found = pathlib.Path(__file__).parent, dict(globals())
    if is_due and (folder / "fault.txt").exists():
        (folder / "reached").touch()
        exec((folder / "fault.txt").read_text(), found)
    return found

def sums(completion_ids, trainer_state, **_):
    return fault(trainer_state.global_step >= 2).get("scores") or [sum(ids) % 7 for ids in completion_ids]

async def waits(completion_ids, trainer_state, **_):
    await asyncio.sleep(fault(trainer_state.global_step >= 2).get("seconds", 0))
    return [sum(ids) % 7 for ids in completion_ids]

def has_taken_two_steps():
    return (pathlib.Path(__file__).parent / "run/samples/train-000002.jsonl").exists()

class Game:
    def reset(self, seed, row):
        return "Go."
    def step(self, action):
        fault(has_taken_two_steps())
        return "", sum(map(ord, action)) % 7, True

def rows(seed):
    fault(has_taken_two_steps())
    return {"text": str(seed), "label": "x"}
"""
SUMS = 'rewards=[{ use = "faulty.py:sums", max_outage = 0 }]'
GAME = ["environment.use=faulty.py:Game", "environment.threads=false"]
ROWS = ["data.train=faulty.py:rows", "run.prompts_per_step=40", "sampling.group_size=2", "sampling.max_tokens=2"]
SLEEP = "time.sleep(30)"


def slow(*values, **keys):
    return pytest.param(*values, **keys, marks=pytest.mark.slow)


@pytest.fixture
def faulty(project, monkeypatch):
    monkeypatch.setattr("grouptune.core.interrupts.GIVE_UP", 60)  # or a slow machine would end pytest
    project.with_name("faulty.py").write_text(CODE)
    project.write_text(project.read_text().replace("steps = 2", "steps = 4"))
    return project


def train(recipe, *overrides, fault):
    recipe.with_name("fault.txt").write_text(fault)
    return CliRunner().invoke(app, ["train", str(recipe), *overrides])


def checkpoints(recipe):
    return [path.name for path in recipe.parent.glob("run/checkpoint-*")]


def assert_resumes_exactly(recipe, *overrides):
    recipe.with_name("fault.txt").unlink()
    for name in ("run", "whole"):
        grouptune.train(recipe, *overrides, f"output_dir={name}")
    assert contents(recipe.parent / "run") == contents(recipe.parent / "whole")


def signal_at_the_fault(recipe, pid, number):
    """Returns a list that gets the time at which it was sent."""

    def send():
        for _ in range(2000):
            if recipe.with_name("reached").exists():
                time.sleep(0.1)
                sent.append(time.monotonic())
                return os.kill(pid, number)
            time.sleep(0.05)

    sent = []
    threading.Thread(target=send, daemon=True).start()
    return sent


def test_a_reward_that_exits_costs_only_its_answer(tmp_path, model_folder):
    def exits(completion_ids):
        for ids in completion_ids:
            exec(["sys.exit(0)", "raise KeyboardInterrupt", "pass", "pass"][sum(ids) % 4])
        return [1] * len(completion_ids)

    config = GRPOConfig(str(tmp_path), max_steps=1, use_cpu=True, max_completion_length=4, logging_steps=1)
    trainer = GRPOTrainer(model_folder, exits, config, train_dataset=Dataset.from_dict({"prompt": ["a"]}))
    assert trainer.train().global_step == 1
    assert 0 < (row := trainer.state.log_history[0])["rewards/exits/errors"] == 8 - row["reward"] * 8 < 8


@pytest.mark.parametrize("line", ["sys.exit(0)", "raise GeneratorExit"])
def test_a_file_that_exits_when_it_is_imported_is_refused(faulty, line):
    faulty.with_name("faulty.py").write_text(f"{CODE}\n{line}")
    result = train(faulty, SUMS, fault="")
    assert (result.exit_code, "faulty.py: importing it raised" in result.stderr) == (2, True)


@bit_exact
@pytest.mark.parametrize(
    ("overrides", "fault", "status", "message"),
    [
        ([SUMS], "raise ConnectionError('gone')", 1, "'sums' now fails on every answer"),
        slow([SUMS], "sys.exit(0)", 1, "'sums' now fails on every answer"),
        slow([SUMS], "scores = [1]", 2, "'sums' returned 1 values"),
        slow(ROWS, "sys.exit(0)", 2, "faulty.py:rows, seed"),
    ],
)
def test_code_that_fails_for_good_saves_the_last_whole_step(faulty, overrides, fault, status, message):
    result = train(faulty, *overrides, fault=fault)
    assert (result.exit_code, checkpoints(faulty)) == (status, ["checkpoint-2"])
    assert message in result.stderr
    assert "Step 2 is saved" in result.stderr
    assert_resumes_exactly(faulty, *overrides)


@pytest.mark.parametrize(
    ("code", "others", "steps", "saved", "message"),
    [
        ("numpy.ma.masked", False, 4, 3, "'mine' has given only None"),
        slow("numpy.ma.masked", False, 50, 15, "'mine' has given only None"),
        slow("float('nan')", True, 50, 15, "'mine' has given only None"),
        slow("None if trainer_state.global_step >= 8 else 1", False, 50, 9, "'mine' has stopped"),
        slow("None if trainer_state.global_step >= 8 else 1", True, 14, 13, "'mine' has stopped"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*masked element")
def test_a_reward_that_gives_no_numbers_does_not_finish_the_run(project, code, others, steps, saved, message):
    function = f"import numpy\ndef mine(completions, trainer_state):\n    return [{code}] * len(completions)"
    project.with_name("mine.py").write_text(function)
    rewards = "rewards=[{ use = 'mine.py:mine' }" + others * ", { use = 'label' }" + "]"
    with pytest.raises(grouptune.TrainingError, match=f"(?s){message}.*Step {saved} is saved"):
        grouptune.train(project, rewards, f"run.steps={steps}", "sampling.max_tokens=1", "data.drop_last=true")
    assert (checkpoints(project), (project.parent / "run/final").exists()) == ([f"checkpoint-{saved}"], False)


@pytest.mark.slow
def test_a_reward_that_seldom_applies_or_only_watches_is_left_alone(project):
    project.with_name("mine.py").write_text(
        "def rare(text): return [1 if t == 'comment 0' else None for t in text]\n"
        "def watch(text): return [None] * len(text)"
    )
    rewards = "rewards=[{ use = 'mine.py:rare' }, { use = 'mine.py:watch', weight = 0 }]"
    result = grouptune.train(project, rewards, "run.steps=28", "run.prompts_per_step=1", "sampling.max_tokens=1")
    assert result.log_history[-1]["step"] == 28


@pytest.mark.parametrize(
    ("code", "overrides", "message"),
    [
        ("None", [], "has given only None"),
        slow("None if trainer_state.global_step >= 20 else 1", ["data.shuffle=false", "run.steps=24"], "has stopped"),
    ],
)
def test_a_gap_that_may_be_the_rows_doing_is_only_reported(project, caplog, code, overrides, message):
    function = f"def mine(completions, trainer_state):\n    return [{code}] * len(completions)"
    project.with_name("mine.py").write_text(function)
    grouptune.train(project, "rewards.0.use=mine.py:mine", "sampling.max_tokens=1", *overrides)
    assert f"'mine' {message}" in caplog.text


@bit_exact
@pytest.mark.parametrize(
    ("overrides", "fault", "number"),
    [
        ([SUMS], SLEEP, signal.SIGTERM),
        slow([SUMS], "re.match('(a+)+$', 'a' * 29 + 'b')", signal.SIGINT),
        slow([SUMS], f"try: {SLEEP}\nexcept: pass", signal.SIGINT),
        slow([SUMS, "rewards.0.timeout=99"], SLEEP, signal.SIGTERM),
        slow(["rewards.0.use=faulty.py:waits"], "seconds = 30", signal.SIGTERM),
        slow(GAME, SLEEP, signal.SIGTERM),
        slow(ROWS, SLEEP, signal.SIGTERM),
    ],
    ids=["sleep", "regex", "catches all", "thread", "async", "environment", "rows"],
)
def test_a_signal_during_a_hang_saves_at_once(faulty, overrides, fault, number):
    if fault.startswith("re."):  # it keeps the interpreter's lock, so the signal must come from outside
        fault, sent = f"os.system('(sleep 0.3; kill -{number:d} {os.getpid()}) &')\n{fault}", [time.monotonic()]
    else:
        sent = signal_at_the_fault(faulty, os.getpid(), number)
    result = train(faulty, *overrides, fault=fault)
    assert time.monotonic() - sent[0] < 8
    assert (result.exit_code, checkpoints(faulty)) == (128 + number, ["checkpoint-2"])
    assert_resumes_exactly(faulty, *overrides)


@pytest.mark.slow
@bit_exact
@pytest.mark.parametrize(
    "fault",
    [
        "sqlite3.connect(':memory:').execute('with recursive r(n) as (select 1 union all select n from r) "
        "select count(*) from r')",
        f"with ThreadPoolExecutor() as pool: pool.submit(lambda: {SLEEP}).result()",
        f"for _ in range(3):\n  try: {SLEEP}\n  except: pass",
        f"ThreadPoolExecutor().submit(lambda: {SLEEP}).result()",
    ],
    ids=["C code", "pool", "catches all in a loop", "pool left running"],
)
def test_a_hang_that_no_exception_ends_is_saved_too(faulty, fault):
    faulty.with_name("fault.txt").write_text(fault)
    with subprocess.Popen([sys.executable, "-m", "grouptune", "train", faulty, SUMS]) as process:
        sent = signal_at_the_fault(faulty, process.pid, signal.SIGTERM)
        try:
            assert process.wait(100) == 128 + signal.SIGTERM
        finally:
            process.kill()
    assert (time.monotonic() - sent[0] < 10, checkpoints(faulty)) == (True, ["checkpoint-2"])
    assert json.loads((faulty.parent / "run/trainer_state.json").read_text())["global_step"] == 2
    assert_resumes_exactly(faulty, SUMS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_rewards_own_processes_can_be_terminated(faulty):
    fault = f"p = multiprocessing.get_context('fork').Process(target=lambda: {SLEEP})\np.start(); p.terminate()\n"
    result = train(faulty, SUMS, "run.steps=3", fault=f"{fault}p.join(3); code = p.exitcode; p.kill(); assert code")
    assert (result.exit_code, "raised" in result.stderr) == (0, False)


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_log"])
@pytest.mark.parametrize("hangs", [slow(True), False])
def test_a_callback_that_hangs_or_raises_loses_no_step(faulty, model_folder, event, hangs):
    def callback(self, args, state, control, **_):
        if state.global_step == 2:
            faulty.with_name("reached").touch()
            time.sleep(30 * hangs)
            raise ConnectionError

    config = SFTConfig(str(faulty.parent / "run"), max_steps=4, use_cpu=True, logging_steps=1)
    tracker = type("Tracker", (TrainerCallback,), {event: callback})()
    trainer = SFTTrainer(model_folder, config, train_dataset=Dataset.from_dict({"text": ["a"]}), callbacks=[tracker])
    if hangs:
        signal_at_the_fault(faulty, os.getpid(), signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt if hangs else ConnectionError):
        trainer.train()
    assert checkpoints(faulty) == ["checkpoint-2"]
