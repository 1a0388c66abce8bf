import re

import pytest
from typer.testing import CliRunner
from written_runs import evaluations, write_run

from grouptune.commands import app
from grouptune.report.ranking import describe_ranking


def tables(text):
    """Each paragraph's lines, cut into cells."""
    return [[re.split(r"\s{2,}", line.strip()) for line in part.splitlines()] for part in text.split("\n\n")]


def test_runs_are_ranked_by_their_last_score_beside_the_settings_that_differ(tmp_path):
    runs = [
        write_run(tmp_path / name, evaluations([0.2, 0.95, score]), {"optimizer.learning_rate": rate})
        for name, score, rate in [("a", 0.5, 1e-6), ("b", None, 0.1), ("c", 0.9, 1e-5), ("d", 0.89, 3e-5)]
    ]
    assert tables(describe_ranking(runs)) == [
        [
            ["Ranked by held-out reward, highest first:"],
            ["run", "held-out reward", "at step", "before training", "steps", "optimizer.learning_rate"],
            ["1", "c", "0.9 ± 0.01", "20", "0.2", "20", "1e-05"],
            ["2", "d", "0.89 ± 0.01", "20", "0.2", "20", "3e-05"],
            ["3", "a", "0.5 ± 0.01", "20", "0.2", "20", "1e-06"],
            ["b", "NaN", "20", "0.2", "20", "0.1"],
            ["Within the noise of the best (2.5 standard errors): d."],
        ]
    ]
    assert CliRunner().invoke(app, ["doctor", *map(str, runs)]).stdout.endswith(describe_ranking(runs) + "\n")


def test_a_lower_loss_is_better_and_a_kept_model_counts_in_place_of_the_last(tmp_path):
    rows = evaluations([0.9, 1, 2.5], "eval_loss")  # step 0 was better, but the trainer says what it has kept
    kept = write_run(tmp_path / "kept", rows, {"run.keep_best": "eval_loss"}, best_global_step=10)
    last = write_run(tmp_path / "last", evaluations([3, 0.5, 2], "eval_loss"), {})
    [[title, _, first, second]] = tables(describe_ranking([last, kept]))
    assert title == ["Ranked by held-out loss, lowest first:"]
    assert (first[:4], second[:4]) == (["1", "kept", "1 ± 0.01", "10"], ["2", "last", "2 ± 0.01", "20"])
    assert (
        "kept the model of step 10, whose held-out loss is 1 ±" in CliRunner().invoke(app, ["doctor", str(kept)]).stdout
    )


@pytest.mark.parametrize(
    ("metric", "other", "obstacle"),
    [
        ("eval_reward", {"settings": {}, "held_out_rows": "other rows"}, "the held-out rows"),
        ("eval_reward", {"settings": {"rewards.0.weight": 2.0}}, "the reward weights"),
        ("eval_reward", {"settings": {"rewards.0.exact": True}}, "the rewards"),
        ("eval_reward", {"settings": {"rewards.0.use": "label"}}, "the rewards"),
        ("eval_loss", {"settings": {"data.train_on": "all"}}, "the loss"),
        ("eval_reward", {"settings": {"rewards.0.timeout": 9.0, "rewards.0.use": "/copy/rewards.py:spread"}}, None),
        ("eval_reward", {"settings": {"rewards.0.a_newer_key": 1}}, None),
    ],
)
def test_scores_that_measure_different_things_are_not_ranked_together(tmp_path, metric, other, obstacle):
    first = write_run(tmp_path / "a", evaluations([0, 1], metric), {})
    text = describe_ranking([first, write_run(tmp_path / "b", evaluations([0, 2], metric), **other)])
    assert ("Ranked" in text) == (obstacle is None)
    assert re.findall("The runs differ in: (.*).", text) == [obstacle] * bool(obstacle)


def test_held_out_losses_of_different_sft_objectives_are_not_ranked_together(tmp_path):
    runs = [
        write_run(tmp_path / loss, evaluations([2, 1], "eval_loss"), {"sft": {"loss": loss}}) for loss in ("nll", "dft")
    ]
    assert "The runs differ in: the loss." in describe_ranking(runs)


def test_other_trainers_logs_unscored_runs_and_unreadable_paths_are_all_accounted_for(tmp_path):
    rows = [{"step": 1, "loss": 2.5, "learning_rate": 1e-4}]
    runs = [write_run(tmp_path / name, rows + evaluations([2, n], "eval_loss")) for n, name in enumerate("ab")]
    runs += [write_run(tmp_path / "c", [rows[0] | {"learning_rate": 0.5}]), tmp_path / "absent"]
    ranked, unranked, [[absent]] = tables(describe_ranking(runs))
    assert "which rows were held out" in ranked[-1][0]
    assert unranked[1:3] == [
        ["run", "training loss", "steps", "highest learning rate"],
        ["c", "2.5 (step 1)", "1", "0.5"],
    ]
    assert absent.startswith(f"Not in the table: {tmp_path / 'absent'}")


def test_many_settings_get_a_table_of_their_own_in_which_long_ones_still_differ(tmp_path):
    keys = ["seed", "sampling.top_k", "sampling.group_size", "run.steps"]
    runs = [
        write_run(
            tmp_path / f"run\u202e{n}",
            evaluations([0, n]),
            dict.fromkeys(keys, n) | {"data.prompt": f"{'Think. ' * 20}Say {n}\n", "data.train": f"/a/b/{n}.csv"},
        )
        for n in (1, 2)
    ]
    settings = tables(describe_ranking(runs))[1]
    assert settings[1:3] == [[r"run\u202e2", r"run\u202e1"], ["seed", "2", "1"]]
    assert ["data.train", "2.csv", "1.csv"] in settings
    assert ["data.prompt", r"…hink. Say 2\n", r"…hink. Say 1\n"] in settings
