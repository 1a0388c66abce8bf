"""The paired difference of two models against scipy's own tests and against simulation."""

import math

import numpy as np
import pytest
from scipy import stats

from grouptune.report.paired import Comparison, PairedRow
from grouptune.report.paired_views import as_dict, describe_comparison


def rows_of(first, second, metric="reward", task="", counts=None, labels=None):
    counts, labels = [1] * len(first) if counts is None else counts, labels or [{}] * len(first)
    return [
        PairedRow(task, n, f"line {n}", own, ({metric: (a, count)}, {metric: (b, count)}))
        for n, (a, b, count, own) in enumerate(zip(first, second, counts, labels, strict=True))
    ]


def compared(rows, shares=None):
    return Comparison(("old", "new"), rows, shares or {"": 1}, [])


def test_the_interval_is_that_of_a_paired_t_test_overall_and_for_each_value():
    first, second = np.random.default_rng(0).random((2, 30))
    labels = [{"kind": "rare" if n < 10 else "common"} for n in range(30)]
    result = as_dict(compared(rows_of(first, second, labels=labels)))
    assert list(result["by"]["kind"]) == ["common", "rare"]
    for own, rows in ((result["overall"], slice(30)), (result["by"]["kind"]["rare"], slice(10))):
        a, b = first[rows], second[rows]
        assert own["reward"]["interval"] == pytest.approx(stats.ttest_rel(b, a).confidence_interval())
        assert [own["reward"][key] for key in ("a", "b", "higher")] == pytest.approx([a.mean(), b.mean(), sum(b > a)])


def test_tasks_count_by_their_shares_as_in_welchs_test():
    few, many = np.random.default_rng(0).random(5), np.random.default_rng(1).normal(3, 2, 40)
    rows = rows_of([0] * 5, few, task="few") + rows_of([0] * 40, many, task="many")
    comparison = compared(rows, {"few": 0.75, "many": 0.25})
    expected = stats.ttest_ind(0.75 * few, -0.25 * many, equal_var=False).confidence_interval()
    assert comparison.overall[0].interval == pytest.approx(expected)
    assert comparison.tasks["many"][0].difference == pytest.approx(many.mean())


def test_the_interval_of_a_loss_over_tokens_covers_the_truth_as_often_as_it_says():
    random, covered = np.random.default_rng(0), 0
    for _ in range(300):
        counts = random.choice([2, 30], 40)
        before, change = counts * random.normal(2, 1, 40), counts * random.normal(np.where(counts > 2, -0.1, 1), 0.3)
        [loss] = compared(rows_of(before, before + change, "loss", counts=counts)).overall
        assert loss.a == pytest.approx(before.sum() / counts.sum())
        covered += loss.interval[0] < (2 * 1 - 30 * 0.1) / 32 < loss.interval[1]
    assert 0.91 < covered / 300 < 0.98


@pytest.mark.parametrize(
    ("first", "second", "metric", "verdict"),
    [
        ([0] * 6, [1] * 6, "reward", "B is better: reward goes from 0 to 1 on 6 rows"),
        ([0] * 6, [1] * 6, "loss", "B is worse"),
        ([0] * 5, [1] * 5, "reward", "No clear difference"),
        ([0], [1], "reward", "No clear difference"),
        ([0, 1] * 9, [1, 0] * 9, "reward", "No clear difference"),
        ([1, 2] * 9, [1 + 1e-9, 2 + 1e-9] * 9, "loss", "No difference: loss is the same on each of 18 rows"),
    ],
)
def test_the_verdict_claims_only_what_the_rows_show(first, second, metric, verdict):
    assert f"\n{verdict}" in describe_comparison(compared(rows_of(first, second, metric)))


def test_a_row_that_one_side_could_not_score_counts_for_neither():
    comparison = compared(rows_of([0, 0, 9, math.nan, math.nan], [1, 0, math.nan, 9, math.nan]))
    [reward] = comparison.overall
    assert (reward.a, reward.b, reward.rows, reward.only_a, reward.only_b) == (0, 0.5, 2, 1, 1)
    assert "3 rows, of which only A scored 1 and only B 1" in describe_comparison(comparison)
    assert [[row.index for row in rows] for rows in comparison.most_changed(5)] == [[0], []]
