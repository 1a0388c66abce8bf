"""The methods on preferences, distillation and RLOO on two workers, beside one process."""

import json
from pathlib import Path

import pytest
import tiny
import tiny_vision

import grouptune
from grouptune.core.state import TrainerState
from tests.engine.test_workers import SCRIPTS, launch, pytestmark  # noqa: F401 - the marks are these tests' too
from tests.methods.test_preferences import CASES, assert_alike, recipe_of, sharper_copy

RUNS = {
    **{case: (case, []) for case in CASES},
    "reward-lora": ("reward", ["adapter.rank=2"]),
    "dpo-a-worker-with-no-row": ("dpo", ["run.prompts_per_step=1"]),
    "reward-a-worker-with-no-row": ("reward", ["run.prompts_per_step=1"]),
    "distill-a-worker-with-no-row": ("distill", ["run.prompts_per_step=1"]),
    "grpo-images": ("rloo", ["method=grpo", "objective.eval_loss=true", "objective.passes=2", "objective.beta=0.1"]),
    "dpo-images": ("dpo", []),
    "distill-images": ("distill", []),
}


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    """For each run, the arguments of `train`. Two workers have trained each, whole and sharded."""
    folder = tmp_path_factory.mktemp("workers")
    models = tiny.save_model(folder / "model", tie_word_embeddings=True), tiny.save_model(folder / "teacher", seed=1)
    seeing = str(tiny_vision.save_model(folder / "seeing")), sharper_copy(folder / "seeing", folder / "sharper")
    tiny_vision.photo(0).save(folder / "photo.png")
    (folder / "code.py").write_text(
        "def spread(completion_ids, **_):\n    return [sum(i) % 11 for i in completion_ids]"
    )
    arguments = {}
    for name, (case, overrides) in RUNS.items():
        recipe = recipe_of(case, *(seeing if "images" in name else models), folder / name)
        if "rewards" in recipe:
            recipe["rewards"] = [{"use": f"{folder}/code.py:spread"}]
        if "images" in name:
            rows = [
                {**row, "image": str(folder / "photo.png") if n else None}
                for n, row in enumerate(recipe["data"]["train"])
            ]
            recipe |= {"data": {"train": rows, "eval": rows[:3], "eval_trained_rows": True}, "adapter": {"rank": 2}}
        arguments[name] = [recipe, *overrides]
    jobs = {
        f"{name}-{shard}": [*own, f"run.shard={shard}", f"output_dir={folder / name}-{shard}"]
        for name, own in arguments.items()
        for shard in ("false", "true")
    }
    (file := folder / "jobs.json").write_text(json.dumps(jobs))
    done = launch(SCRIPTS / "on_workers.py", file)
    assert done.returncode == 0, done.stderr[-6000:]
    assert [own["error"] for own in json.loads(Path(f"{file}.0").read_text()).values() if "error" in own] == []
    return arguments


@pytest.mark.parametrize("name", RUNS)
def test_two_workers_log_what_one_does(name, recipes):
    alone = grouptune.train(*recipes[name]).log_history
    assert alone[1]["grad_norm"] > 1e-3
    assert "eval_runtime" in alone[0]
    for shard in ("false", "true"):
        assert_alike(TrainerState.read(Path(f"{recipes[name][0]['output_dir']}-{shard}")).log_history, alone)
