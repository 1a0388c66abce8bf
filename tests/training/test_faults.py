"""Signals, kills, a full disk and a lack of memory lose no more than the steps since the last checkpoint."""

import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback
from typer.testing import CliRunner

import grouptune
from grouptune.commands import app
from grouptune.engine.optimizer import Optimizer
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.methods.grpo.batch import GrpoBatch
from grouptune.methods.grpo.method import Grpo
from grouptune.trl import SFTConfig, SFTTrainer
from tests.training.test_training import bit_exact, contents, interrupt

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
@pytest.mark.slow
def test_a_few_kills():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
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


def run_out_on_a_gpu():
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("run_out", [run_out_on_a_gpu, lambda: torch.empty(2**50), lambda: np.empty(2**50)])
@pytest.mark.parametrize(
    ("owner", "name", "retry"),
    [
        (GrpoBatch, "loss", "Trying again with micro-batches of 35 tokens"),
        (ModelRunner, "compute", "answers at a time"),
    ],
)
def test_running_out_of_memory_halves_the_size_and_repeats(project, monkeypatch, caplog, owner, name, retry, run_out):
    def arm(*_):
        monkeypatch.setattr(Grpo, "collect", collect)
        at_call(monkeypatch, owner, name, 2, run_out)  # after some of the step's work
        return collect(*_)

    arguments, collect = (
        [project, "run.token_budget=70", "objective.beta=0.1", "optimizer.adam_epsilon=1e-3"],
        Grpo.collect,
    )
    expected = grouptune.train(*arguments, "output_dir=whole")
    monkeypatch.setattr(Grpo, "collect", arm)
    found = grouptune.train(*arguments)
    assert retry in caplog.text
    assert_close(*(load_file(run.model_dir / "model.safetensors") for run in (found, expected)), atol=1e-5, rtol=0)


def test_another_runtime_error_is_not_taken_for_a_lack_of_memory(project, monkeypatch):
    at_call(monkeypatch, GrpoBatch, "loss", 1, lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        grouptune.train(project)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_callback_sees_the_gradients_before_the_step_and_may_change_them(tmp_path, model_folder, bf16):
    class Inspector(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            model.lm_head.weight.grad = None
            model.model.norm.weight.grad.zero_()
            norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]))

    config = SFTConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=bf16, learning_rate=1e-2, logging_steps=1)
    rows, norms = Dataset.from_dict({"text": ["some text"]}), []
    trainer = SFTTrainer(model_folder, config, train_dataset=rows, callbacks=[Inspector()])
    before = {name: values.clone() for name, values in trainer.model.named_parameters()}
    trainer.train()
    assert norms[-1] > 1
    assert norms[-1].item() == pytest.approx(
        next(row for row in trainer.state.log_history if "grad_norm" in row)["grad_norm"]
    )
    unchanged = {name for name, values in trainer.model.named_parameters() if torch.equal(values, before[name])}
    assert unchanged == {"lm_head.weight", "model.norm.weight"}
