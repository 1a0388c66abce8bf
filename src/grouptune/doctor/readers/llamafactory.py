"""Read LlamaFactory's trainer_log.jsonl."""

from grouptune.doctor.log import as_step
from grouptune.doctor.readers.printed import printed_dicts
from grouptune.doctor.readers.rows import Runs, state_of

FILE = "trainer_log.jsonl"
NAMES = {"lr": "learning_rate", "accuracy": "rewards/accuracies"}
PROGRESS = ("current_steps", "total_steps", "percentage")


def parse(text: str) -> Runs:
    """Return the run whose rows hold `current_steps`."""
    rows, planned = [], 0
    for _, row in printed_dicts(text) if "current_steps" in text else ():
        if (step := as_step(row.get("current_steps"))) is None:
            continue
        # Older versions write null for each metric that a row lacks.
        own = {
            NAMES.get(name, name): value for name, value in row.items() if value is not None and name not in PROGRESS
        }
        rows.append(own | {"step": step})
        planned = row.get("total_steps", 0) if "loss" in own else planned  # a last evaluation counts its batches there
    return {"": state_of(rows, planned)} if rows else {}
