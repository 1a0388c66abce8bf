"""Read ms-swift's logging.jsonl, or its console, which shows the same rows."""

from grouptune.doctor.log import as_step
from grouptune.doctor.readers.printed import printed_dicts
from grouptune.doctor.readers.rows import Runs, state_of

FILE = "logging.jsonl"
PROGRESS = "global_step/max_steps"
NAMES = {"token_acc": "mean_token_accuracy", "eval_token_acc": "eval_mean_token_accuracy"}


def parse(text: str) -> Runs:
    """Return the run whose rows give their step as in "10/438"."""
    rows, planned = [], ""
    for _, row in printed_dicts(text) if "max_steps" in text else ():
        done, _, total = str(row.pop(PROGRESS, "")).partition("/")
        if total and (step := as_step(done)) is not None:
            rows.append({NAMES.get(name, name): value for name, value in row.items()} | {"step": step})
            planned = total
    return {"": state_of(rows, planned)} if rows else {}
