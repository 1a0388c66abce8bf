"""What the readers share: the form of their result, the Trainer's names for metrics, and the rule for restarts."""

import math
from collections.abc import Iterable
from typing import Any

Row = dict[str, Any]
State = dict[str, Any]  # the fields of a trainer_state.json
Runs = dict[str, State]  # by the run's name. A reader returns none for a file that is not in its form

TRAINING_METRICS = ("loss", "reward", "objective/scores")
TRACKER_PREFIXES = {"train": "", "eval": "eval_", "test": "test_"}
# Where several of verl's metrics have one meaning, the first that a row holds is taken.
VERL_NAMES = {
    "critic/score/mean": "reward",
    "critic/rewards/mean": "reward",  # less any KL penalty
    "actor/pg_loss": "loss",
    "actor/grad_norm": "grad_norm",
    "actor/lr": "learning_rate",
    "actor/entropy": "entropy",
    "actor/entropy_loss": "entropy",  # which is not negated
    "actor/kl_loss": "kl",
    "actor/reward_kl_penalty": "kl",
    "critic/kl": "kl",
    "response_length/mean": "completions/mean_length",
    "response_length/max": "completions/max_length",
    "response_length/clip_ratio": "completions/clipped_ratio",
    "train/loss": "loss",  # these three are from its SFT trainer
    "train/grad_norm": "grad_norm",
    "val/loss": "eval_loss",
}


def is_training(row: Row) -> bool:
    """Return whether a row describes training steps, and not an evaluation or a whole run."""
    return any(name in row for name in TRAINING_METRICS)


def state_of(rows: Iterable[Row], planned_steps: Any = 0) -> State:
    """Return the state that the Trainer would have saved: a restart discards the rows of the steps that it repeats."""
    marked, reached = [], 0
    for row in rows:
        marked.append((row, is_training(row) and row["step"] < reached))
        # Only training goes back. A restart may first evaluate its checkpoint, as verl does.
        reached = row["step"] if is_training(row) else max(reached, row["step"])
    kept, repeated_from = [], math.inf
    for row, is_restart in reversed(marked):
        if row["step"] < repeated_from:
            kept.append(row)
            repeated_from = row["step"] if is_restart else repeated_from
    return {"log_history": kept[::-1], "max_steps": planned_steps}


def without_tracker_prefix(name: str) -> str:
    """Return the Trainer's own name for a metric that it sent to a tracker, such as eval_loss for eval/loss."""
    section, _, own = name.partition("/")
    return TRACKER_PREFIXES[section] + own if own and section in TRACKER_PREFIXES else name


def with_verl_names_replaced(row: Row) -> Row:
    """Rename verl's metrics in a row to TRL's. Its held-out reward is the mean over verl's data sources."""
    for theirs, ours in VERL_NAMES.items():
        if theirs in row and ours not in row:
            row[ours] = row.pop(theirs)
    if scores := [value for name, value in row.items() if name.startswith("val") and _is_verl_score(name)]:
        row.setdefault("eval_reward", sum(scores) / len(scores))
    return row


def _is_verl_score(name: str) -> bool:
    return name.startswith("val/test_score/") or (name.startswith("val-core/") and "/mean@" in name)
