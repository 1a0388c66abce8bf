"""Two workers on gloo, beside one process."""

import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import tiny
import tiny_vision
import torch
import trl
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import grouptune
from grouptune.engine.parallel.workers import Workers
from grouptune.models.loading.pretrained import load_plain_model

TORCHRUN = ["torch.distributed.run", "--nproc-per-node=2", "--master-port"]
SCRIPTS = Path(__file__).parents[1] / "launched"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="these are the CPU's workers")]

CODE = """
import os, signal, time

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

def drawn(seed):
    from PIL import Image
    return {"text": str(seed), "tied": False, "image": Image.effect_mandelbrot((24, 16), (-2, -1, seed % 7, 1), 9)}

def ends_late(seed):
    return {"text": None if seed == 100_000_067 else str(seed), "tied": False}

class Viewer:
    def reset(self, seed, row):
        return drawn(seed)["image"]
    def step(self, text):
        return [drawn(len(text))["image"], "again"], len(text) % 3, False

def solve(row, base_url, api_key):
    from openai import OpenAI
    client, said = OpenAI(base_url=base_url, api_key=api_key), row["text"]
    for turn in range(3):  # each call is a branch, and for long rows they do not fit into one micro-batch
        messages = [{"role": "user", "content": f"{turn} {row['text']} {len(said)}"}]
        said = client.chat.completions.create(model="any", messages=messages).choices[0].message.content
    return len(said) % 3

class Game:
    def reset(self, seed, row):
        return f"task {seed}"
    def step(self, text):
        return "again", len(text) % 3, False

class SlowAtFirst(Game):
    def reset(self, seed, row):
        time.sleep(4 * row["text"].startswith(("0", "1")) * ("RANK" in os.environ))
        return super().reset(seed, row)
"""
# With the usual epsilon, Adam turns the rounding of a gradient near 0 into a whole step.
RECIPE = """
model = { name = "model", dtype = "float32" }
optimizer = { learning_rate = 1e-2, adam_epsilon = 1e-2, max_grad_norm = 0.5, weight_decay = 0.1 }
run = { steps = 2, prompts_per_step = 3, token_budget = 70 }
sampling = { group_size = 4, max_tokens = 6 }
rewards = [{ use = "code.py:spread" }]
[data]
train = "rows.jsonl"
eval = "rows.jsonl"
eval_trained_rows = true
prompt = "Name it: {text}"
shuffle = false
"""
SFT = ["method=sft", "data.completion={text}"]
PHOTOS = ["model.name=seeing", "data.train=photos.jsonl", "data.eval=photos.jsonl", "images.tower=trained"]
EXPERTS = ["model.name=experts", "objective.router_aux_loss_coef=1.0"]
TASKS = """tasks=[
    { name = "seen", data = { train = "photos.jsonl", eval = "photos.jsonl" }, rewards = [{ use = "code.py:spread" }] },
    { name = "played", weight = 2, data = { train = "rows.jsonl" }, environment = { use = "code.py:Game" } },
]"""
MIXTURE = [PHOTOS[0], "rewards=[]", "data={ prompt = 'Name it: {text}', eval_trained_rows = true }", TASKS]
CASES = {
    "grpo": ["objective.beta=0.1"],
    "sft": [*SFT, "run.diagnostics=true"],
    "grpo-lora": ["adapter.rank=3", "objective.beta=0.1", "objective.passes=2", "run.steps=3"],
    "sft-lora": [*SFT, "adapter.rank=1"],  # the second worker's slice of a matrix is empty
    "a-worker-with-tied-groups": ["data.train=tied.jsonl", "run.prompts_per_step=2"],
    "a-worker-with-no-group": ["run.prompts_per_step=1"],
    "a-worker-with-no-image": [*PHOTOS, "run.prompts_per_step=2", "objective.beta=0.1"],
    "generated-augmented": [*PHOTOS, "data.train=code.py:drawn", "images.augment=['crop', 'horizontal_flip']"],
    "connector-alone": [*PHOTOS[:3], *SFT, "optimizer.learning_rate=0", "optimizer.connector_learning_rate=1e-2"],
    "hybrid": ["model.name=qwen3_next", "objective.beta=0.1"],
    "state-space": [*SFT, "model.name=falcon_h1", "run.activation_checkpointing=true"],
    "padded-path": ["model.name=bloom"],
    "experts-checkpointed": [*EXPERTS, "run.activation_checkpointing=true"],
    "experts-lora-tied-groups": [*EXPERTS, "adapter.rank=2", "data.train=tied.jsonl", "run.prompts_per_step=2"],
    "experts-a-worker-with-no-group": [*EXPERTS, "run.prompts_per_step=1"],
    "observed-images": [*PHOTOS, "environment.use=code.py:Viewer", "environment.max_turns=2", "objective.passes=2"],
    "agent": ["agent.use=code.py:solve", "data={train='rows.jsonl'}", "objective.beta=0.1", "objective.ratio=sequence"],
    "environment": ["environment.use=code.py:Game", "environment.max_turns=2"],
    "mixture": [*MIXTURE, "environment.max_turns=2", "objective.passes=2", "run.prompts_per_step=5"],
}
# All but the first stop between two updates on the same answers.
RESUMED = ("grpo", "grpo-lora", "observed-images", "mixture")
SHARDING = {"replicated": "run.shard=false", "sharded": "run.shard=true"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run_together(*processes):
    """Run `python -m` with each (arguments, working folder, environment) at once, and return how each ended."""
    with ExitStack() as stack:
        started = []
        for arguments, folder, variables in processes:
            errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # a full pipe would stop its process
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"} | variables
            command = [sys.executable, "-m", *map(str, arguments)]
            started.append((psutil.Popen(command, stderr=errors, cwd=folder, env=environment), errors))
            stack.callback(end, started[-1][0])
        for process, errors in started:
            process.communicate(timeout=300)
            errors.seek(0)
        return [subprocess.CompletedProcess([], each.returncode, stderr=errors.read()) for each, errors in started]


def end(launcher):
    if launcher.poll() is None:
        for process in (*launcher.children(recursive=True), launcher):
            process.kill()


def launch(*command, cwd=None):
    return run_together(([*TORCHRUN, free_port(), *command], cwd, {}))[0]


def accelerate(mode, *command):
    arguments = ["accelerate.commands.launch", *mode, "--num_processes=2", "--main_process_port", free_port()]
    [done] = run_together(([*arguments, *command], None, {}))
    assert done.returncode == 0, done.stderr[-6000:]
    return done


def on_two_nodes(*command, folders=(None, None)):
    """Two launchers with a worker each, so that both workers have local rank 0."""
    meeting = ["torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", "--master-port", free_port()]
    return run_together(*(([*meeting, f"--node-rank={n}", *command], folders[n], {}) for n in range(2)))


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    tiny.save_model(folder / "model", tie_word_embeddings=True)
    for family in ("bloom", "qwen3_next", "falcon_h1"):
        tiny.save_model(folder / family, family)
    tiny.save_model(folder / "experts", "qwen2_moe")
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
        for case in RESUMED:
            grouptune.train(recipe, *CASES[case], "run.steps=1", f"output_dir={case}-from-one-{mode}")
            jobs[f"{case}-from-one-{mode}"] = [*CASES[case], shard]
            jobs[f"{case}-to-one-{mode}"] = [*CASES[case], shard, "run.steps=1"]
        jobs |= {f"{how}-{mode}": [f"rewards.0.use=code.py:{how}", shard] for how in ("stops", "refuses")}
        late = ["data.train=code.py:ends_late", "run.prompts_per_step=64", "sampling.group_size=2"]
        jobs[f"bad-row-{mode}"] = [*late, "sampling.max_tokens=1", "run.token_budget=1000", shard]
    jobs["bf16"] = [*CASES["grpo"], "run.shard=true", "model.dtype=bfloat16", "run.activation_checkpointing=true"]
    file = write_jobs(recipe.with_name("jobs.json"), recipe, jobs)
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
@pytest.mark.parametrize("case", RESUMED)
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
    assert {file.stem for file in checkpoint.glob("*.safetensors")} == {"model", "optimizer"}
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


def write_jobs(file, recipe, jobs):
    file.write_text(json.dumps({name: [str(recipe), *given, f"output_dir={name}"] for name, given in jobs.items()}))
    return file


def assert_as_one_process(recipe, name, case="grpo"):
    found, expected = recipe.with_name(name), alone(recipe, case)
    assert_close(weights(found), weights(expected), atol=1e-5, rtol=0)
    assert [row for row in log(found) if "grad_norm" in row] == [
        pytest.approx(row, abs=1e-4) for row in log(expected) if "grad_norm" in row
    ]


def fsdp_config(version):
    """One of those that TRL ships, in fp32."""
    file = Path(trl.__file__).with_name("accelerate_configs") / f"fsdp{version}.yaml"
    return ["--config_file", file, "--mixed_precision=no"]


def test_a_recipe_under_accelerates_fsdp_config_trains_as_one_process(recipe, tmp_path):
    """That config makes transformers 5.17 load zeros on all workers but the first."""
    jobs = {f"accelerate-{mode}": [*CASES["grpo-lora"], shard] for mode, shard in SHARDING.items()}
    accelerate(fsdp_config(2), SCRIPTS / "on_workers.py", write_jobs(tmp_path / "jobs.json", recipe, jobs))
    for name in jobs:
        assert_as_one_process(recipe, name, "grpo-lora")


def test_a_recipe_on_accelerates_cpu_workers_trains_as_one_process(recipe):
    """With the variables that accelerate and Open MPI's mpirun set, which lack torchrun's."""
    shared = {"ACCELERATE_USE_CPU": "True", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared |= {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    command = ["grouptune", "train", recipe, *CASES["grpo"], "output_dir=mpi"]
    ranks = [dict.fromkeys(["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"], rank) for rank in "01"]
    first, second = run_together(*((command, None, shared | own) for own in ranks))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "on 2 workers" in first.stderr
    assert "The model is in" not in second.stderr
    assert_as_one_process(recipe, "mpi")


def assert_scripts_as_one_process(recipe, folder, names, is_sharded):
    """Returns each worker's outcomes."""
    functions = runpy.run_path(SCRIPTS / "trl_scripts.py")
    by_worker = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    for name in names:
        script = functions["grpo" if name == "resumed" else name]
        expected = script(str(recipe.with_name("model")), folder / "one" / name)
        for found in (outcomes[name] for outcomes in by_worker):
            assert found["is_sharded"] == is_sharded
            assert found["logits"] == pytest.approx(expected["logits"], abs=1e-4)
            assert found.get("losses", []) == pytest.approx(expected.get("losses", []), abs=1e-4)
        for saved in (name, f"{name}/checkpoint-2", *["sft/early"] * (name == "sft")):
            ours, theirs = (load_plain_model(str(root / saved)).state_dict() for root in (folder, folder / "one"))
            assert_close(ours, theirs, atol=1e-5, rtol=0)
    return by_worker


def scripts(recipe, folder, names, **options):
    return SCRIPTS / "trl_scripts.py", recipe.with_name("model"), folder, json.dumps(options), *names


def test_the_options_that_only_scripts_have_work_in_shards(recipe, tmp_path):
    done = launch(*scripts(recipe, tmp_path, names := ["extras", "smoothed"], fsdp=True))
    assert done.returncode == 0, done.stderr[-6000:]
    assert_scripts_as_one_process(recipe, tmp_path, names, is_sharded=True)


def test_scripts_shard_by_their_config(recipe, tmp_path):
    names, settings = ["grpo", "lora", "sft", "resumed"], {"activation_checkpointing": True, "cpu_offload": True}
    done = launch(*scripts(recipe, tmp_path, [*names, "eight_bit"], fsdp="full_shard auto_wrap", fsdp_config=settings))
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stderr.index("no use for FSDP's cpu_offload=true") < done.stderr.index("sharded over 2 workers")
    for outcomes in assert_scripts_as_one_process(recipe, tmp_path, names, is_sharded=True):
        assert outcomes["grpo"]["checkpointing"]
        assert "FSDP does not work with" in outcomes["eight_bit"]["error"]


@pytest.mark.parametrize("version", [1, 2])
def test_scripts_shard_by_accelerates_config(recipe, tmp_path, version):
    accelerate(fsdp_config(version), *scripts(recipe, tmp_path, ["loaded", "lora", "unsaved"]))
    assert_scripts_as_one_process(recipe, tmp_path, ["loaded", "lora"], is_sharded=True)
    spare, saved = (load_plain_model(str(tmp_path / name)).state_dict() for name in ("unsaved/_last-model", "loaded"))
    assert_close(spare, saved, atol=1e-5, rtol=0)


def test_a_script_under_accelerates_multi_gpu_mode_keeps_whole_models(recipe, tmp_path):
    accelerate(["--multi_gpu"], *scripts(recipe, tmp_path, ["grpo"]))
    assert_scripts_as_one_process(recipe, tmp_path, ["grpo"], is_sharded=False)


def test_two_nodes_train_save_and_resume_as_one_process(recipe, tmp_path):
    jobs = {f"nodes-{mode}": [*CASES["grpo"], shard] for mode, shard in SHARDING.items()}
    for steps in (1, 2):
        file = write_jobs(tmp_path / "jobs.json", recipe, {n: [*job, f"run.steps={steps}"] for n, job in jobs.items()})
        first, second = on_two_nodes(SCRIPTS / "on_workers.py", file)
        assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
        assert [done.stderr.count(f"from step {steps - 1} to {steps}") for done in (first, second)] == [2, 0]
    for name in jobs:
        assert_as_one_process(recipe, name)


def test_a_sharded_script_on_two_nodes_trains_saves_and_resumes(recipe, tmp_path):
    for done in on_two_nodes(*scripts(recipe, tmp_path, names := ["resumed", "sft"], fsdp=True)):
        assert done.returncode == 0, done.stderr[-6000:]
    assert_scripts_as_one_process(recipe, tmp_path, names, is_sharded=True)


def test_nodes_with_folders_or_rows_of_their_own_are_refused(recipe, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    shutil.copytree(recipe.with_name("model"), folders[0] / "model")
    for name in ("recipe.toml", "code.py", "rows.jsonl", "tied.jsonl"):
        shutil.copy(recipe.with_name(name), folders[0])
    grouptune.train(folders[0] / "recipe.toml", "run.steps=1", "output_dir=copied")
    shutil.copytree(*folders)
    write_rows(folders[1] / "tied.jsonl", [{"text": "other", "tied": False}] * 2)
    jobs = {"new": [], "copied": [], "rows": ["data.train=tied.jsonl"]}
    file = write_jobs(tmp_path / "jobs.json", "recipe.toml", jobs)
    on_two_nodes(SCRIPTS / "on_workers.py", file, folders=folders)
    for rank in range(2):
        outcomes = json.loads(Path(f"{file}.{rank}").read_text())
        assert all("all machines share" in outcomes[name]["error"] for name in ("new", "copied"))
        assert "different rows in data.train" in outcomes["rows"]["error"]


def test_rows_that_two_workers_put_off_are_trained_on_by_one(recipe):
    write_rows(recipe.with_name("eight.jsonl"), [{"text": str(n), "tied": False} for n in range(8)])
    write_rows(recipe.with_name("ninth.jsonl"), [{"text": "9", "tied": False}])
    stale = [*CASES["environment"], "environment.use=code.py:SlowAtFirst", "sampling.max_staleness=3"]
    stale += ["data.train=eight.jsonl", "data.eval=ninth.jsonl", "run.prompts_per_step=2", "run.steps=4"]
    stopped = [*stale, "rewards.0.use=code.py:stops"]
    jobs = {"stale-stopped": stopped, "stale-whole": [*stale, "run.shard=true", "run.eval_every=1"]}
    done = launch(SCRIPTS / "on_workers.py", write_jobs(recipe.with_name("stale.json"), recipe, jobs))
    assert done.returncode == 0, done.stderr[-6000:]
    assert (recipe.with_name("stale-stopped") / "checkpoint-1").is_dir()
    grouptune.train(recipe, *stopped, "output_dir=stale-stopped")
    for name in jobs:
        files = sorted(recipe.with_name(name).glob("samples/train-*.jsonl"))
        rows = [json.loads(line)["row"] for file in files for line in file.open()]
        assert (sorted(rows), {0, 1} & set(rows[:2])) == (list(range(8)), set())


def test_work_is_shared_out_evenly():
    costs = [9, 1, 4, 4, 7, 2, 3]
    owners = Workers(0, 3).assign_ranks(costs)
    assert [sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == n) for n in range(3)] == [10] * 3


@pytest.mark.parametrize("mode", SHARDING)
def test_a_bad_generated_row_stops_both_workers_with_a_checkpoint(recipe, outcomes, mode):
    for outcome in outcomes[f"bad-row-{mode}"]:
        assert "seed 100000067: there is no value for 'text'" in outcome["error"]
        assert "Step 1 is saved" in outcome["error"]
    assert (recipe.with_name(f"bad-row-{mode}") / "checkpoint-1").is_dir()
