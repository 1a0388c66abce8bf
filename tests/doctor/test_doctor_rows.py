"""The rows that always tie: how they are counted, saved and named."""

import json
import math
import shutil

import pytest
from diagnosed import in_run
from safetensors.torch import load_file
from torch.testing import assert_close
from written_runs import write_run

import grouptune
from grouptune.runs import tied_rows
from grouptune.runs.tied_rows import TIED_ROWS_FILE, TieLedger

MIXED, LOW, HIGH = [0.0, 1.0] * 4, [0.0] * 8, [1.0] * 8


def ledger_of(*rows):
    ledger = TieLedger()
    ledger.add((number, rewards) for number, draws in enumerate([[MIXED], *rows]) for rewards in draws)
    return ledger


@pytest.mark.parametrize(
    ("draws", "level"),
    [
        ([LOW, LOW], "bottom"),
        ([HIGH, HIGH], "top"),
        ([[0.7] * 8] * 2, "middle"),
        ([MIXED, MIXED, LOW, LOW], "bottom"),
        ([MIXED, MIXED, MIXED, LOW, LOW], None),
        ([MIXED, HIGH, HIGH, HIGH], None),  # it was learned
        ([LOW, LOW, MIXED], None),
        ([LOW, HIGH], None),
        ([LOW * 4], None),
        ([[0.0, 0.0]] * 3, None),
        ([[math.nan, *LOW]] * 2, "bottom"),
        ([[math.nan] * 8] * 3, None),
    ],
)
def test_a_row_is_named_only_if_it_keeps_tying(draws, level):
    assert [row.level for row in ledger_of(draws).tied_rows(1, str).rows] == [level] * bool(level)


def test_only_so_many_rows_are_tracked(monkeypatch):
    monkeypatch.setattr(tied_rows, "MAX_TRACKED_ROWS", 3)
    assert [row.row for row in ledger_of(*[[LOW, LOW]] * 5).tied_rows(1, str).rows] == [1, 2]


@pytest.fixture
def written(tmp_path):
    ledger_of(*[[LOW, LOW]] * 7, [HIGH] * 3).tied_rows(5, lambda row: f"a, b.csv, line {row + 2}").write(tmp_path)
    return write_run(tmp_path, [{"step": 5, "reward": 0.5}])


def test_the_finding_names_the_first_rows_of_each_level(written):
    evidence = in_run(written)["tied_rows"].evidence
    assert "7 at the bottom (a, b.csv, line 3, line 4, line 5, line 6, line 7, …)" in evidence
    assert "1 at the top (a, b.csv, line 10)" in evidence
    assert "tied_rows" not in in_run(write_run(written, [{"step": 4, "reward": 0.5}]))


@pytest.mark.parametrize(
    "change", [{"rows": 3}, {"rows": [{}]}, {"rows": []}, {"step": -1}, {"step": None}, {"lowest": math.nan}, "{", "[]"]
)
def test_a_damaged_file_is_passed_over(written, change):
    file = written / TIED_ROWS_FILE
    file.write_text(change if isinstance(change, str) else json.dumps(json.loads(file.read_text()) | change))
    assert "tied_rows" not in in_run(written)


def by_kind(completion_ids, kind, **_):
    fixed = {"wrong gold": 0.0, "trivial": 1.0}
    return [fixed.get(own, sum(ids) % 101 / 100) for ids, own in zip(completion_ids, kind, strict=True)]


def recipe(folder, model, kinds):
    lines = [json.dumps({"prompt": f"Row {number}", "kind": kind}) + "\n" for number, kind in enumerate(kinds)]
    (folder / "train.jsonl").write_text("".join(lines))
    return {
        "output_dir": folder / "run",
        "model": {"name": model, "dtype": "float32"},
        "data": {"train": str(folder / "train.jsonl")},
        "rewards": [{"use": by_kind}],
        "sampling": {"group_size": 6, "max_tokens": 2},
        "objective": {"passes": 2},
        "run": {"steps": 12, "prompts_per_step": 3, "save_every": 5},
    }


def test_a_run_names_the_planted_rows_and_counts_alike_when_resumed(tmp_path, model_folder):
    source, run = recipe(tmp_path, model_folder, ["", "wrong gold", "", "", "trivial", "wrong gold"]), tmp_path / "run"
    weights = load_file(grouptune.train(source).model_dir / "model.safetensors")
    unbroken = json.loads((run / TIED_ROWS_FILE).read_text())
    assert [(row["place"].rpartition("train.jsonl, ")[2], row["level"], row["draws"]) for row in unbroken["rows"]] == [
        ("line 2", "bottom", 3),
        ("line 6", "bottom", 3),
        ("line 5", "top", 3),
    ]
    assert "train.jsonl, line 2, line 6); 1 at the top" in in_run(run)["tied_rows"].evidence
    assert "Some rows always tie" in (run / "report.html").read_text()

    shutil.rmtree(run)
    grouptune.train(source, "run.steps=5")  # between two passes over the same answers
    assert_close(load_file(grouptune.train(source).model_dir / "model.safetensors"), weights, rtol=0, atol=0)
    assert json.loads((run / TIED_ROWS_FILE).read_text()) == unbroken


def test_a_run_without_such_rows_names_none(tmp_path, model_folder):
    grouptune.train(recipe(tmp_path, model_folder, [""] * 6))
    assert not (tmp_path / "run" / TIED_ROWS_FILE).exists()
