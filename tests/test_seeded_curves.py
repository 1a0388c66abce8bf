"""Five seeded runs keep their losses, gradient norms and samples through any change of the engine."""

import json
from pathlib import Path

import pytest
import tiny_agents

import grouptune

RECORDED = Path(__file__).with_name("seeded_curves.json")
# A tiny epsilon would let rounding choose a weight's step.
SETTINGS = ["run.steps=4", "optimizer.adam_epsilon=1e-3", "sampling.even_draws=false"]
KL = "objective.beta=0.1"


def curves(result):
    steps = [row for row in result.log_history if "grad_norm" in row]
    files = sorted(result.model_dir.parent.glob("samples/train-*.jsonl"))
    groups = [json.loads(line) for file in files for line in file.read_text(encoding="utf-8").split("\n") if line]
    return {
        "loss": [row["loss"] for row in steps],
        "grad_norm": [row["grad_norm"] for row in steps],
        "samples": [answer["text"] for group in groups for answer in group["answers"]],
    }


@pytest.fixture
def arguments(request, tmp_path, model_folder):
    if request.param == "images":
        return request.getfixturevalue("photo_project"), KL, "images.tower=trained"
    if request.param == "environment":
        return tiny_agents.recipe(tmp_path, model_folder, tiny_agents.Echo), KL
    project = request.getfixturevalue("project")
    return {
        "grpo": (project, KL, "objective.passes=2"),
        "lora": (project, KL, "adapter.rank=4"),
        "sft": (project.with_name("sft.toml"),),
    }[request.param]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [(name, name) for name in ("grpo", "sft", "lora", "images", "environment")],
    indirect=["arguments"],
)
def test_a_seeded_run_is_as_recorded(name, arguments):
    found = curves(grouptune.train(*arguments, *SETTINGS))
    expected = json.loads(RECORDED.read_text())[name]
    assert found["samples"] == expected["samples"]
    for metric in ("loss", "grad_norm"):
        assert found[metric] == pytest.approx(expected[metric], rel=1e-4, abs=1e-5)
