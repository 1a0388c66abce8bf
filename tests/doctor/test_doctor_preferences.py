"""Findings on preference runs, and the metrics of length that one of them needs."""

import random

import numpy as np
import pytest
from diagnosed import in_rows, in_run, rows_of, severity

import grouptune

CODES = {"logps_falling", "margin_only", "length_explains"}
TIME = np.linspace(0, 1, 100)
slow = pytest.mark.slow


def written(seed=0, fall=0.05, held_out=(0.62, 0.68, 0.72, 0.74), trained=0.8, longer=0.55, accuracies=(0.78, 0.7)):
    """A DPO log, by default a healthy one: 16 pairs a step, and 400 held out.

    The chosen answers lose the share `fall` of their log-prob, and `longer` of them are the longer of their pair.
    """
    rng = np.random.default_rng(seed)
    margin, gain = 2 * TIME + rng.normal(0, 0.2, 100), -20 * fall * TIME + rng.normal(0, 0.2, 100)
    rows = rows_of(
        {
            "loss": 0.69 - 0.3 * TIME + rng.normal(0, 0.03, 100),
            "rewards/chosen": gain,
            "rewards/margins": margin,
            "rewards/accuracies": rng.binomial(16, 0.5 + (trained - 0.5) * np.minimum(1, 2 * TIME)) / 16,
            "logps/chosen": rng.normal(-200, 25, 100) + 10 * gain,
            "logps/rejected": rng.normal(-190, 25, 100) + 10 * (gain - margin),
            "lengths/chosen_longer": (shares := rng.binomial(16, longer, 100) / 16),
            "lengths/chosen_shorter": 1 - shares,
        }
    )
    evaluations = {"eval_rewards/accuracies": rng.binomial(400, held_out) / 400}
    evaluations |= {"eval_runtime": 4, "eval_samples_per_second": 100}
    for side, share, accuracy in zip(("longer", "shorter"), (longer, 1 - longer), accuracies, strict=True):
        evaluations[f"eval_lengths/chosen_{side}"] = share
        evaluations[f"eval_lengths/accuracy_if_{side}"] = rng.binomial(count := round(400 * share), accuracy) / count
    return rows + rows_of(evaluations, every=25)


@pytest.mark.parametrize(
    ("fault", "code", "expected"),
    [
        ({"fall": 1.0}, "logps_falling", "warning"),
        ({"fall": 0.45}, "logps_falling", "info"),
        ({"held_out": [0.5] * 4, "trained": 0.95}, "margin_only", "warning"),
        ({"held_out": [0.66, 0.65, 0.64, 0.62], "trained": 0.98}, "margin_only", "warning"),
        ({"longer": 0.95, "accuracies": (0.95, 0.2)}, "length_explains", "warning"),
        ({"longer": 0.05, "accuracies": (0.2, 0.95)}, "length_explains", "warning"),
        ({"longer": 0.7, "accuracies": (0.95, 0.1)}, "length_explains", "warning"),
    ],
)
def test_a_fault_in_a_written_log_is_found_and_nothing_else(fault, code, expected):
    runs = [in_rows(written(seed, **fault)) for seed in range(10)]
    assert sum(severity(found, code) == expected for found in runs) >= 8
    assert {other for found in runs for other in found} & CODES == {code}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"fall": -0.1},
        {"held_out": [0.7] * 4, "trained": 0.75},  # as good as the labels allow
        {"longer": 0.9, "accuracies": (0.9, 0.85)},  # it has learned more than length
    ],
)
def test_a_healthy_written_log_gets_none_of_these(changes):
    assert not CODES & {code for seed in range(25) for code in in_rows(written(seed, **changes))}


@pytest.mark.parametrize(("accuracy", "expected"), [(0.6, "warning"), (0.75, None)])
def test_a_single_evaluation_is_judged_by_its_share_of_the_gain(accuracy, expected):
    rows = rows_of({"rewards/margins": 5 * TIME, "rewards/accuracies": np.minimum(1, 0.5 + TIME)})
    rows += [{"step": 0, "eval_rewards/accuracies": 0}, {"step": 100, "eval_rewards/accuracies": accuracy}]
    assert severity(in_rows(rows), "margin_only") == expected


@pytest.mark.parametrize(("held_out", "expected"), [(0.05, "warning"), (1.2, None)])
def test_kto_is_judged_by_its_held_out_margin(held_out, expected):
    rows = [*rows_of({"rewards/margins": 2 * TIME}), {"step": 100, "eval_rewards/margins": held_out}]
    assert severity(in_rows(rows), "margin_only") == expected


def recipe(folder, model, method, train, held_out, steps, rate=3e-3):
    return {
        "method": method,
        "output_dir": folder,
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"train": train, "eval": held_out},
        "optimizer": {"learning_rate": rate},
        "run": {"steps": steps, "prompts_per_step": 16, "save_every": 1000},
    }


def singly(pairs):
    sides = (("chosen", True), ("rejected", False))
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": label} for row in pairs for side, label in sides
    ]


@pytest.mark.parametrize("method", ["dpo", "reward", "kto"])
def test_the_shares_of_longer_and_shorter_answers_are_logged(tmp_path, model_folder, method):
    lengths = [(10, 2), (10, 2), (3, 10), (10, 9)]
    pairs = [{"prompt": f"{n}:", "chosen": "x" * good, "rejected": "y" * bad} for n, (good, bad) in enumerate(lengths)]
    rows = singly(pairs) if method == "kto" else pairs
    source = recipe(tmp_path, model_folder, method, rows, rows, 1)
    history = grouptune.train(source, "run.token_budget=40", "data.eval_trained_rows=true").log_history
    # KTO compares each of the good lengths 10, 10, 3 and 10 with each of the bad ones.
    expected = [6 / 16, 2 / 16] if method == "kto" else [2 / 4, 1 / 4]
    for row, prefix in ((history[1], ""), (history[2], "eval_")):
        assert [row[f"{prefix}lengths/chosen_{side}"] for side in ("longer", "shorter")] == expected


def pairs_of(count, seed, decided_by):
    """Pairs of random words, of which the better is the one with more "content" or "length", or by "nothing"."""
    rng = random.Random(seed)

    def word(letters, shortest=2, longest=12):
        return "".join(rng.choices(letters, k=rng.randint(shortest, longest)))

    answers = {
        "content": lambda: (word("cdef"), word("wxyz")),
        "length": lambda: (word("cdefwxyz", 9), word("cdefwxyz", 2, 5)),
        "nothing": lambda: (word("cdefwxyz", 6, 6), word("cdefwxyz", 6, 6)),
    }[decided_by]
    return [
        dict(zip(("prompt", "chosen", "rejected"), (word("0123456789") + ":", *answers()), strict=True))
        for _ in range(count)
    ]


@slow
@pytest.mark.parametrize("method", ["dpo", "reward", "kto"])
@pytest.mark.parametrize(
    ("decided_by", "count", "expected"),
    [("content", 480, set()), ("length", 480, {"length_explains"}), ("nothing", 32, {"margin_only"})],
)
def test_a_planted_fault_is_found_in_a_run(tmp_path, model_folder, method, decided_by, count, expected):
    train, held_out = pairs_of(count, 0, decided_by), pairs_of(100, 1, decided_by)
    rows = map(singly, (train, held_out)) if method == "kto" else (train, held_out)
    grouptune.train(recipe(tmp_path, model_folder, method, *rows, 30))
    found = in_run(tmp_path)
    assert {code for code in CODES if severity(found, code) == "warning"} == expected
    assert expected or not CODES & found.keys()


@slow
def test_falling_logprobs_are_found_in_a_run_and_the_advice_mends_them(tmp_path, model_folder):
    rng = random.Random(0)
    endings = [(rng.choice("cd"), rng.choice("yz")) for _ in range(320)]
    pairs = [
        {"prompt": f"{n}:", "chosen": f"same words {good}", "rejected": f"same words {bad}"}
        for n, (good, bad) in enumerate(endings)
    ]
    answers = [{"prompt": row["prompt"], "completion": row["completion"]} for row in singly(pairs)]
    start = grouptune.train(recipe(tmp_path / "sft", model_folder, "sft", answers, answers[:4], 40, 1e-2)).model_dir
    source, ends = recipe(tmp_path / "plain", start, "dpo", pairs, pairs[:16], 20, 1e-2), {}
    for name, changes in (("plain", []), ("mended", ["preference.loss={ sigmoid = 1.0, sft = 1.0 }"])):
        overrides = [f"output_dir={tmp_path / name}", "data.eval_trained_rows=true", *changes]
        ends[name] = grouptune.train(source, *overrides).log_history[-2]
    assert severity(found := in_run(tmp_path / "plain"), "logps_falling") == "warning"
    assert "{ sigmoid = 1.0, sft = 1.0 }" in found["logps_falling"].advice
    assert "logps_falling" not in in_run(tmp_path / "mended")
    assert ends["mended"]["eval_logps/chosen"] > ends["plain"]["eval_logps/chosen"]
    assert ends["mended"]["eval_rewards/accuracies"] == 1
