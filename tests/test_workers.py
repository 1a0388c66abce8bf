"""Two workers on gloo, beside one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tiny
import tiny_vision
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import grouptune
from grouptune.distributed.workers import Workers
from grouptune.models.loading import load_plain_model

TORCHRUN = ["torch.distributed.run", "--nproc-per-node=2", "--master-port"]
SCRIPTS = Path(__file__).parent / "launched"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="these are the CPU's workers")]

CODE = """
import os, signal

def spread(completion_ids, tied, **_):
    return [0 if tie else sum(ids) % 11 for ids, tie in zip(completion_ids, tied)]

def stops(completion_ids, trainer_state, **_):
    if os.environ.get("RANK") == "1" and trainer_state.global_step == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return [sum(ids) % 11 for ids in completion_ids]

def refuses(completion_ids, trainer_state, **_):
    return [1.0] * (len(completion_ids) + (os.environ.get("RANK") == "1" and trainer_state.global_step == 1))

def dies(completion_ids, trainer_state, **_):
    if os.environ.get("RANK") == "1" and trainer_state.global_step == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return [sum(ids) % 11 for ids in completion_ids]

class Game:
    def reset(self, seed, row):
        return f"task {seed}"
    def step(self, text):
        return "again", len(text) % 3, False
"""
# With the usual epsilon, Adam turns the rounding of a gradient near 0 into a whole step.
RECIPE = """
model = { name = "model", dtype = "float32" }
optimizer = { learning_rate = 1e-2, adam_epsilon = 1e-2, max_grad_norm = 0.5, weight_decay = 0.1 }
run = { steps = 2, prompts_per_step = 3, token_budget = 70 }
sampling = { group_size = 4, max_tokens = 6 }
rewards = [{ use = "code.py:spread" }]
data = { train = "rows.jsonl", eval = "rows.jsonl", prompt = "Name it: {text}", shuffle = false }
"""
SFT = ["method=sft", "data.completion={text}"]
PHOTOS = ["model.name=seeing", "data.train=photos.jsonl", "data.eval=photos.jsonl", "images.tower=trained"]
CASES = {
    "grpo": ["objective.beta=0.1"],
    "sft": [*SFT, "run.diagnostics=true"],
    "grpo-lora": ["adapter.rank=3", "objective.beta=0.1", "objective.passes=2", "run.steps=3"],
    "sft-lora": [*SFT, "adapter.rank=1"],  # the second worker's slice of a matrix is empty
    "a-worker-with-tied-groups": ["data.train=tied.jsonl", "run.prompts_per_step=2"],
    "a-worker-with-no-group": ["run.prompts_per_step=1"],
    "a-worker-with-no-image": [*PHOTOS, "run.prompts_per_step=2", "objective.beta=0.1"],
    "padded-path": ["model.name=bloom"],
    "environment": ["environment.use=code.py:Game", "environment.max_turns=2"],
}
SHARDING = {"replicated": "run.shard=false", "sharded": "run.shard=true"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch(*command, **options):
    arguments = [sys.executable, "-m", *TORCHRUN, free_port(), *map(str, command)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment, **options) as launcher:
        try:
            errors = launcher.communicate(timeout=240)[1]
        except subprocess.TimeoutExpired:
            for worker in psutil.Process(launcher.pid).children():
                worker.kill()
            raise
    return subprocess.CompletedProcess(arguments, launcher.returncode, stderr=errors)


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    tiny.save_model(folder / "model", tie_word_embeddings=True)
    tiny.save_model(folder / "bloom", "bloom")
    tiny_vision.save_model(folder / "seeing")
    tiny_vision.photo(0).save(folder / "photo.png")
    write_rows(folder / "rows.jsonl", [{"text": f"{n} " * (1 + n % 5 * 3), "tied": False} for n in range(7)])
    write_rows(folder / "tied.jsonl", [{"text": str(n), "tied": bool(n)} for n in range(2)])
    write_rows(folder / "photos.jsonl", [{"text": "a", "tied": False, "image": name} for name in ("photo.png", None)])
    (folder / "code.py").write_text(CODE)
    (folder / "recipe.toml").write_text(RECIPE)
    return folder / "recipe.toml"


@pytest.fixture(scope="module")
def outcomes(recipe):
    """Of each worker, by the name of the run's folder."""
    jobs = {}
    for mode, shard in SHARDING.items():
        jobs |= {f"{case}-{mode}": [*settings, shard] for case, settings in CASES.items()}
        for case in ("grpo", "grpo-lora"):
            grouptune.train(recipe, *CASES[case], "run.steps=1", f"output_dir={case}-from-one-{mode}")
            jobs[f"{case}-from-one-{mode}"] = [*CASES[case], shard]
            jobs[f"{case}-to-one-{mode}"] = [*CASES[case], shard, "run.steps=1"]
        jobs |= {f"{how}-{mode}": [f"rewards.0.use=code.py:{how}", shard] for how in ("stops", "refuses")}
    jobs["bf16"] = [*CASES["grpo"], "run.shard=true", "model.dtype=bfloat16", "run.activation_checkpointing=true"]
    file = recipe.with_name("jobs.json")
    file.write_text(json.dumps({name: [str(recipe), *given, f"output_dir={name}"] for name, given in jobs.items()}))
    done = launch(SCRIPTS / "on_workers.py", file)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "cpu backend (" in done.stderr
    assert "reference backend" not in done.stderr
    assert "is not used" not in done.stderr
    by_worker = [json.loads(Path(f"{file}.{rank}").read_text()) for rank in range(2)]
    return {name: [own[name] for own in by_worker] for name in jobs}


def weights(run):
    if (adapter := run / "final" / "adapter_model.safetensors").exists():
        return load_file(adapter)
    return load_plain_model(str(run / "final")).state_dict()


def log(run):
    history = json.loads((run / "trainer_state.json").read_text())["log_history"]
    own = ("time", "second", "weight_change", "shared", "difference")  # these depend on the layout
    return [{key: value for key, value in row.items() if not any(word in key for word in own)} for row in history]


def alone(recipe, case):
    return grouptune.train(recipe, *CASES[case], f"output_dir={case}").model_dir.parent


@pytest.mark.parametrize("mode", SHARDING)
@pytest.mark.parametrize("case", CASES)
def test_two_workers_give_the_update_and_the_log_of_one(recipe, outcomes, case, mode):
    assert [outcome.get("error") for outcome in outcomes[f"{case}-{mode}"]] == [None, None]
    expected, found = alone(recipe, case), recipe.with_name(f"{case}-{mode}")
    assert all(row["grad_norm"] > 0.01 for row in log(expected) if "grad_norm" in row)
    assert_close(weights(found), weights(expected), atol=1e-5, rtol=0)
    assert log(found) == [pytest.approx(row, abs=1e-4) for row in log(expected)]
    for file in expected.glob("samples/*"):
        assert (found / "samples" / file.name).read_text() == file.read_text()


@pytest.mark.parametrize("mode", SHARDING)
@pytest.mark.parametrize("case", ["grpo", "grpo-lora"])
@pytest.mark.parametrize("way", ["from-one", "to-one"])
def test_a_checkpoint_resumes_under_another_number_of_workers(recipe, outcomes, way, case, mode, capsys):
    name = f"{case}-{way}-{mode}"
    grouptune.train(recipe, *CASES[case], f"output_dir={name}")
    assert ("from step 1 to" in capsys.readouterr().err) == (way == "to-one")
    assert_close(weights(recipe.with_name(name)), weights(alone(recipe, case)), atol=1e-5, rtol=0)


def test_sharding_halves_each_workers_optimizer_state(outcomes):
    for whole, part in zip(outcomes["grpo-replicated"], outcomes["grpo-sharded"], strict=True):
        assert part["state_bytes"] / whole["state_bytes"] == pytest.approx(0.5, abs=0.005)


def test_a_sharded_checkpoint_is_written_by_both_and_exports_a_plain_model(recipe, outcomes, tmp_path):
    checkpoint = recipe.with_name("grpo-sharded") / "checkpoint-2"
    assert len(list(checkpoint.glob("model-*.safetensors"))) == len(list(checkpoint.glob("optimizer-*"))) == 2
    assert {file.suffix for file in checkpoint.iterdir()} <= {".json", ".safetensors", ".jinja"}
    grouptune.export(checkpoint, tmp_path / "plain")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "plain").state_dict()
    assert_close(exported, weights(alone(recipe, "grpo")), atol=1e-5, rtol=0)


def test_sharded_in_bf16_the_sampler_the_scorer_and_the_reference_agree(recipe, outcomes):
    first = json.loads((recipe.with_name("bf16") / "trainer_state.json").read_text())["log_history"][1]
    assert first["kl"] < 1e-6 < first["weight_change"]
    assert first["sampling/sampling_logp_difference/max"] < 0.1
    assert {tensor.dtype for tensor in weights(recipe.with_name("bf16")).values()} == {torch.float32}


@pytest.mark.parametrize("mode", SHARDING)
def test_one_workers_signal_or_error_is_everyones(recipe, outcomes, mode):
    assert [outcome["error"] for outcome in outcomes[f"stops-{mode}"]] == ["stopped by SIGTERM"] * 2
    assert recipe.with_name(f"stops-{mode}").joinpath("checkpoint-1").is_dir()
    first, second = (outcome["error"] for outcome in outcomes[f"refuses-{mode}"])
    assert first == f"worker 1: {second}"
    assert "refuses" in second


def test_when_a_worker_is_killed_the_command_ends_and_its_checkpoint_resumes(recipe):
    settings = [recipe, "rewards.0.use=code.py:dies", "run.save_every=1", "output_dir=killed"]
    done = launch("-m", "grouptune", "train", *settings)
    assert done.returncode
    assert done.stderr.count("on 2 workers") == 1
    assert "SIGKILL" in done.stderr
    assert grouptune.train(*settings).log_history[-1]["step"] == 2


def test_a_trl_script_on_two_workers_gives_the_update_of_one_process(recipe, tmp_path):
    script = [SCRIPTS / "grpo_workers.py", recipe.with_name("model")]
    done = launch(*script, tmp_path / "two", 4, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "cpu backend (" in done.stderr
    assert "reference backend" not in done.stderr
    assert "is not used" not in done.stderr
    sys.argv, own = [*map(str, script), str(tmp_path / "one"), "8"], sys.argv
    try:
        exec(script[0].read_text(), {})
    finally:
        sys.argv = own
    found, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("two", "one"))
    assert_close(found, expected, atol=1e-5, rtol=0)
    start = load_file(recipe.with_name("model") / "model.safetensors")
    assert (found["model.norm.weight"] - start["model.norm.weight"]).abs().max() > 1e-3


def test_work_is_shared_out_evenly():
    costs = [9, 1, 4, 4, 7, 2, 3]
    owners = Workers(0, 3).assign_ranks(costs)
    assert [sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == n) for n in range(3)] == [10] * 3
