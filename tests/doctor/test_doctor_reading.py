import json
import math

import numpy as np
import pytest

from grouptune.core.errors import InputError
from grouptune.doctor.log import Metric, RunLog
from grouptune.doctor.readers import MAX_BYTES, read_log

STATE = {"global_step": 2, "max_steps": 9, "log_history": [{"step": 1, "loss": 2.5}, {"step": 2, "loss": 1.5e-3}]}
RECIPE = {
    "output_dir": "/run",
    "model": {"dtype": "auto"},
    "sampling": {"max_tokens": 8},
    "objective": {"beta": 0.04},
    "rewards": [
        {"use": "label", "name": None, "weight": 1.0},
        {"use": "label", "name": None, "weight": 0.0},
        {"use": "/rewards/mine.py:brevity", "name": None, "weight": 0.2},
        {"use": "<function rhyme>", "name": None, "weight": 2},
        {"use": "format", "name": "tags", "weight": 0.5},
    ],
}


def log_of(*rows):
    return RunLog.from_state({"log_history": list(rows)}, "run")


def write_state(folder, step=2):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps({**STATE, "global_step": step}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (file := tmp_path / "log.json").write_text(json.dumps(STATE, indent=2), encoding=encoding, newline="\r\n")
    log = read_log(file)
    assert (log.steps, log.planned_steps, log["loss"].values.tolist()) == (2, 9, [2.5, 1.5e-3])


def test_a_run_folder_stands_for_its_own_state_or_else_its_newest_checkpoint(tmp_path):
    for step in (9, 100, 20):
        write_state(tmp_path / f"checkpoint-{step}", step)
    write_state(tmp_path / "checkpoint-200.partial", 200)
    assert (read_log(tmp_path).steps, read_log(tmp_path / "checkpoint-20").steps) == (100, 20)
    write_state(tmp_path, 105)
    assert read_log(tmp_path).steps == 105


@pytest.mark.parametrize("part", [".", "trainer_state.json", "checkpoint-2", "final/trainer_state.json"])
def test_the_recipe_of_a_run_gives_the_dialect_and_the_settings(tmp_path, part):
    for folder in (".", "checkpoint-2", "final"):
        write_state(tmp_path / folder)
    assert read_log(tmp_path / part).dialect == "trl"
    (tmp_path / "recipe.json").write_text(json.dumps({"format_version": 1, "recipe": RECIPE, "data_digests": {}}))
    log = read_log(tmp_path / part)
    weights = {"label": 1, "label_2": 0, "brevity": 0.2, "rhyme": 2, "tags": 0.5}
    assert (log.dialect, log.folder) == ("recipe", tmp_path)
    uses = dict(zip(weights, (reward["use"] for reward in RECIPE["rewards"]), strict=True))
    known = log.settings
    assert (known.max_tokens, known.beta, known.dtype) == (8, 0.04, "auto")
    assert (known.reward_weights, known.reward_uses) == (weights, uses)
    assert (known.recipe["rewards.label_2.weight"], known.recipe["sampling.max_tokens"]) == (0, 8)


@pytest.mark.parametrize("text", ["", "[1]", '{"recipe": {"rewards": 3}}'])
def test_a_recipe_that_is_not_ours_is_ignored(tmp_path, text):
    write_state(tmp_path)
    (tmp_path / "recipe.json").write_text(text)
    assert read_log(tmp_path).dialect == "trl"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (b'{"architectures": ["LlamaForCausalLM"]}', "not a trainer state"),
        (b'[{"text": 1}]', "not a trainer state"),
        (b'{"log_history": [1, 2]}', "not a trainer state"),
        (b'{"text": 1}\n{"text": 2}\n', "not valid JSON: Extra data at line 2"),
        (b'{"log_history": [],\n}', "a comma after the last item at line 2"),
        (b'```json\n{"log_history": []}\n```', "a code fence at line 1"),
        (b"<!DOCTYPE html>", "holds no rows of metrics"),
        (b"PK\x03\x04\x80\x81", "holds no rows of metrics"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    (file := tmp_path / "log.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_log(file)


def test_a_file_cut_at_any_byte_is_called_cut_short(tmp_path):
    text = json.dumps({**STATE, "best_metric": None, "odd": [True, math.nan, -math.inf, -1e-7]}, indent=1)
    for end in range(1, len(text)):
        (file := tmp_path / "log.json").write_text(text[:end])
        with pytest.raises(InputError, match="is cut short"):
            read_log(file)


def test_missing_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_log(tmp_path / "absent")
    with pytest.raises(InputError, match=r"holds no trainer_state\.json"):
        read_log(tmp_path)
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 512 MiB"):
        read_log(tmp_path / "huge.json")


def test_values_that_are_not_finite_are_kept_apart_and_other_types_are_dropped():
    values = [1, None, math.inf, "NaN", [3], "text", 10**400, np.float32(0.5)]
    log = log_of(*({"step": step, "loss": value} for step, value in enumerate(values)))
    assert log.as_logged("loss").steps.tolist() == [0, 1, 2, 3, 7]
    assert log["loss"].values.tolist() == [1, 0.5]


def test_steps_that_were_run_again_keep_their_newer_values():
    log = log_of(*({"step": step, "loss": loss} for step, loss in [(2, 9), (3, 9), (1, 3), (2, 2), (3, 1)]))
    assert (log["loss"].steps.tolist(), log["loss"].values.tolist()) == ([1, 2, 3], [3, 2, 1])


@pytest.mark.parametrize(
    ("row", "kind", "rewards"),
    [
        ({"loss": 1, "entropy": 1}, "supervised", []),
        ({"loss": 1, "rewards/chosen": 1, "rewards/margins": 1}, "preference", []),
        ({"objective/scores": 1, "objective/kl": 5}, "rl", []),
        ({"reward": 1, "rewards/a": 1, "rewards/a/mean": 1, "rewards/a/std": 1, "rewards/b": 0}, "rl", ["a", "b"]),
        ({"train_loss": 1}, "unknown", []),
    ],
)
def test_kinds_and_reward_functions(row, kind, rewards):
    assert (log_of(row).kind, list(log_of(row).rewards)) == (kind, rewards)


def test_names_that_look_alike_are_kept_apart():
    log = log_of({"clip_ratio": 0.9, "objective/kl": 5, "entropy_loss": -0.7, "completion_length": 12})
    assert not log[Metric.TRUNCATED]
    assert not log[Metric.KL]
    assert (log.entropy.mean, log[Metric.LENGTH].mean) == (0.7, 12)
    log = log_of({"eval_code_loss": 1, "eval_code_runtime": 1, "eval_nll_loss": 1})
    assert [curve.name for curve in log.held_out_losses] == ["eval_code_loss"]
