"""No log gets two pieces of advice that conflict."""

import re
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from diagnosed import conflicts, rows_of
from hypothesis import given, settings
from hypothesis import strategies as st

from grouptune.doctor.advice import RANKS, reconcile
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.findings import CATALOGUE, CODES, SEVERITIES, finding
from grouptune.doctor.log import RunLog

LOG = RunLog.from_state({"log_history": []}, "run")
CASES = [case for case, text in CATALOGUE.items() if "advice" in text]
# The usual size of each metric.
RL = {"reward": 0.4, "reward_std": 0.3, "rewards/accuracy/mean": 0.3, "rewards/format/mean": 0.5, "kl": 0.05}
RL |= {"frac_reward_zero_std": 0.7, "entropy": 1, "completions/clipped_ratio": 0.4, "completions/mean_length": 200}
RL |= {"frac_commonest_answer": 0.4, "grad_norm": 1, "eval_reward": 0.4}
SFT = {"loss": 2, "grad_norm": 1, "eval_loss": 2, "learning_rate": 1e-5}
DPO = SFT | {"rewards/margins": 1, "logps/chosen": -50, "logps/rejected": -60, "eval_rewards/accuracies": 0.5}


def test_the_catalogue_names_only_what_it_has():
    actions = {action for case in CASES for action in CATALOGUE[case]["advice"]}
    for case in CASES:
        text = CATALOGUE[case]
        assert text.keys() <= {"title", "cause", "advice", "explains", "leads_to", "rules_out"}
        assert set(text.get("rules_out", ())) <= actions - text["advice"].keys(), case
        assert {*text.get("explains", ()), *text.get("leads_to", ())} <= set(CODES), case


@pytest.mark.parametrize("dialect", ["recipe", "trl"])
def test_each_sentence_moves_an_option_the_way_that_its_action_says(dialect):
    for case in CASES:
        for action, sentence in CATALOGUE[case]["advice"].items():
            moves = {f"{way}_{option}" for way, option in re.findall(r"(raise|lower) \{(\w+)", sentence.lower())}
            assert moves <= {action, "lower_weights", "raise_preference_beta"}, case
        assert not conflicts([finding(replace(LOG, dialect=dialect), case, "warning", (50, 90), "", factor="30")])


def test_no_two_findings_conflict_although_many_would():
    findings = [finding(LOG, case, "warning", (50, 90), "", factor="30") for case in CASES]
    pairs = [pair for pair in permutations(findings, 2) if conflicts(pair)]
    assert len(pairs) > 100
    assert not any(conflicts(reconcile([first, replace(second, severity="error")])) for first, second in pairs)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(CASES), st.sampled_from(SEVERITIES), st.sampled_from([1, 3, 50, 400])),
        unique_by=lambda drawn: drawn[0].partition("/")[0],
    )
)
def test_any_findings_are_told_without_a_conflict_or_a_loss(drawn):
    found = [finding(LOG, case, severity, (first, 500), "", factor="30") for case, severity, first in drawn]
    told = reconcile(found)
    assert not conflicts(told)
    assert told == reconcile(reversed(found))
    assert sorted(RANKS[own.case] for root in told for own in (root, *root.effects)) == sorted(
        RANKS[own.case] for own in found
    )
    for severity in SEVERITIES:  # so --fail-on misses nothing
        assert any(own.is_at_least(severity) for own in told) == any(own.is_at_least(severity) for own in found)


def made_up_curve(rng, usual, rows):
    """Level, drifting, or jumping at some step, from one size to another."""
    start, end = usual * rng.choice([0, 0.02, 0.3, 1, 1, 1, 1, 1.4, 2.4, 30], 2)
    time = np.linspace(0, 1, rows)
    progress = [0 * time, 0 * time, time, time > rng.choice([0.01, 0.2, 0.7])][rng.integers(4)]
    return (start + (end - start) * progress) * np.exp(rng.normal(0, rng.choice([0, 0.05, 0.2]), rows))


@settings(derandomize=True, deadline=None, max_examples=120)
@given(st.sampled_from([RL, RL, SFT, DPO]), st.integers(5, 150), st.sampled_from([1, 10]), st.integers(0, 2**32))
def test_no_log_gets_advice_that_conflicts(metrics, rows, every, seed):
    rng = np.random.default_rng(seed)
    columns = {name: made_up_curve(rng, usual, rows) for name, usual in metrics.items()}
    columns |= {name: values.clip(0, 1) for name, values in columns.items() if re.search("frac|ratio|accura", name)}
    assert not conflicts(diagnose(RunLog.from_state({"log_history": rows_of(columns, every)}, "run")).findings)
