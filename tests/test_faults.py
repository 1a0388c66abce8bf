"""Signals, kills, a full disk and a lack of memory lose no more than the steps since the last checkpoint."""

import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset
from safetensors.torch import load_file
from test_training import bit_exact, contents, interrupt
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import grouptune
from grouptune.cli import app
from grouptune.models.policy import Policy
from grouptune.sampling.store import NodeStore
from grouptune.methods.grpo.method import Grpo
from grouptune.training.optimizer import Optimizer
from grouptune.trl import SFTConfig, SFTTrainer

STEPS = ["run.steps=4", "run.eval_every=2", "objective.beta=0.1"]


def at_call(monkeypatch, owner, name, number, action):
    method, calls = getattr(owner, name), []

    def counting(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            action()
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, counting)


@bit_exact
@pytest.mark.parametrize(
    ("owner", "name", "call", "number", "saved"),
    [
        (Grpo, "collect", 2, signal.SIGINT, 1),
        (Optimizer, "step", 3, signal.SIGTERM, 3),
        (Grpo, "evaluate", 2, signal.SIGTERM, 2),
        (Grpo, "evaluate", 3, signal.SIGINT, 4),
    ],
)
def test_a_signal_saves_and_the_run_resumes_bit_for_bit(project, monkeypatch, owner, name, call, number, saved):
    grouptune.train(project, *STEPS, "output_dir=whole")
    handler = signal.getsignal(number)
    at_call(monkeypatch, owner, name, call, lambda: signal.raise_signal(number))
    result = CliRunner().invoke(app, ["train", str(project), *STEPS])
    assert (result.exit_code, signal.getsignal(number)) == (128 + number, handler)
    assert [path.name for path in project.parent.glob("run/checkpoint-*")] == [f"checkpoint-{saved}"]
    grouptune.train(project, *STEPS)
    assert contents(project.parent / "run") == contents(project.parent / "whole")


@bit_exact
def test_a_few_kills():
    script = Path(__file__).parent.parent / "benchmarks" / "kills.py"
    assert re.match("4 kills, [1-4] during", subprocess.check_output([sys.executable, script, "--kills=4"], text=True))


@bit_exact
def test_a_full_disk_keeps_the_last_checkpoint(project, monkeypatch):
    arguments = [project, *STEPS, "run.save_every=1", "run.keep_checkpoints=1"]
    grouptune.train(*arguments, "output_dir=whole")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (20_000, 200_000):  # for the model's file, and then for the optimizer's
        with monkeypatch.context() as patch:
            if room == 20_000:
                interrupt(monkeypatch, 2, *arguments)
            at_call(
                patch, Optimizer, "step", 1, lambda r=room: resource.setrlimit(resource.RLIMIT_FSIZE, (r, limits[1]))
            )
            try:
                with pytest.raises(grouptune.TrainingError, match="make room"):
                    grouptune.train(*arguments)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert [path.name for path in project.parent.glob("run/checkpoint-*")] == ["checkpoint-2"]
    grouptune.train(*arguments)
    assert contents(project.parent / "run") == contents(project.parent / "whole")


def test_a_changed_byte_in_a_checkpoint_is_noticed(project, monkeypatch, caplog):
    interrupt(monkeypatch, 2, project, *STEPS, "run.save_every=1")
    file = project.parent / "run" / "checkpoint-2" / "optimizer.safetensors"
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    grouptune.train(project, *STEPS)
    assert "checkpoint-2 is damaged (optimizer.safetensors has changed)" in caplog.text


def test_after_an_interrupt_a_trainers_model_generates_and_trains_on(tmp_path, monkeypatch):
    """As in a notebook."""
    folder = tiny.save_model(tmp_path / "wide", hidden_size=64, intermediate_size=64, head_dim=64, vocab_size=320)
    config = SFTConfig(str(tmp_path / "run"), max_steps=4, use_cpu=True, bf16=True, learning_rate=1e-2)
    trainer = SFTTrainer(folder, config, train_dataset=Dataset.from_dict({"text": ["some text"]}))
    at_call(monkeypatch, Optimizer, "step", 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    saved, prompt = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "checkpoint-2"), torch.tensor([[7, 8]])
    assert torch.equal(*(model.generate(prompt, max_new_tokens=5) for model in (trainer.model, saved)))
    assert trainer.train(resume_from_checkpoint=True).global_step == 4


def run_out():
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("owner", "name", "call", "retry"),
    [(Policy, "predicting_features", 4, "micro-batches of 35 tokens"), (NodeStore, "compute", 9, "64 answers")],
)
def test_running_out_of_memory_halves_the_size_and_repeats(project, monkeypatch, caplog, owner, name, call, retry):
    arguments = [project, "run.token_budget=70", "objective.beta=0.1", "optimizer.adam_epsilon=1e-3"]
    expected = grouptune.train(*arguments, "output_dir=whole")
    at_call(monkeypatch, owner, name, call, run_out)  # after some of the step's work
    found = grouptune.train(*arguments)
    assert f"Trying again with {retry}" in caplog.text
    assert_close(*(load_file(run.model_dir / "model.safetensors") for run in (found, expected)), atol=1e-5, rtol=0)
