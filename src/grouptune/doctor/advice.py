"""How a diagnosis declares its likely cause and its advice, in the option names of the trainer that wrote the log."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from grouptune.doctor.findings import Finding, Severity
from grouptune.doctor.readers.series import Series
from grouptune.doctor.readers.trainer_state import RunLog

# In a recipe, and in TRL or the transformers Trainer.
OPTIONS = {
    "rate": ("optimizer.learning_rate", "learning_rate"),
    "warmup": ("optimizer.warmup_steps", "warmup_steps"),
    "clip": ("optimizer.max_grad_norm", "max_grad_norm"),
    "decay": ("optimizer.weight_decay", "weight_decay"),
    "beta": ("objective.beta", "beta"),
    "cap": ("sampling.max_tokens", "max_completion_length"),
    "group": ("sampling.group_size", "num_generations"),
    "temperature": ("sampling.temperature", "temperature"),
    "mask": ("objective.mask_truncated", "mask_truncated_completions"),
    "loss": ("objective.loss", "loss_type"),
    "weights": ("its weight in [[rewards]]", "its entry in reward_weights"),
    "steps": ("run.steps", "max_steps"),
    "batch": ("run.prompts_per_step", "gradient_accumulation_steps"),
    "log_every": ("run.log_every", "logging_steps"),
    "keep_best": ("run.keep_best", "load_best_model_at_end"),
    "precision": ('model.dtype = "bfloat16" or "float32"', "bf16=True in place of fp16=True"),
    "full_precision": ('model.dtype = "float32"', "use_vllm=False"),
    "answers": ("the answers in samples/", "some answers (log_completions=True)"),
    "pair_reference": ("Leave out preference.reference", "Leave out ref_model, and merge any SFT adapter first"),
    "balance": ("balance the labels with data.balance", "balance the labels in the data"),
    "reference": (
        "Check that model.name has not changed since the run began",
        "Merge the SFT adapter into the model before RL, or set beta=0",
    ),
    "tower": ('train the vision tower with images.tower = "trained"', "train the vision tower too"),
    "likelihood": ("preference.loss = { sigmoid = 1.0, sft = 1.0 }", 'loss_type=["sigmoid", "sft"]'),
    "by_token": ('preference.loss = "sigmoid_norm"', 'loss_type="sigmoid_norm"'),
    "preference_beta": ("preference.beta", "beta"),
}

Check = Callable[[RunLog], Finding | None]


class Case(NamedTuple):
    """One way in which a finding comes about."""

    cause: str
    advice: str
    title: str = ""  # in place of the finding's own
    explains: tuple[str, ...] = ()  # besides the finding's own effects
    rank: int = 0  # in place of the finding's own


@dataclass(frozen=True)
class Entry:
    check: Check
    title: str
    rank: int  # findings of one severity are told in this order, with causes before their effects
    explains: tuple[str, ...]  # its effects, which go untold unless they are more severe
    cases: Mapping[str, Case]


ENTRIES: dict[str, Entry] = {}


def diagnosis(
    title: str, *, rank: int, explains: tuple[str, ...] = (), **cases: Case | tuple[str, str]
) -> Callable[[Check], Check]:
    """Decorator that registers a check. The function's name is the finding's code.

    Each of `cases` is a cause and its advice, which may name any key of OPTIONS in braces.
    """

    def enter(check: Check) -> Check:
        ENTRIES[check.__name__] = Entry(
            check, title, rank, explains, {name: Case(*case) for name, case in cases.items()}
        )
        return check

    return enter


def finding(
    log: RunLog, case: str, severity: Severity, steps: tuple[int, int], evidence: str, *curves: Series
) -> Finding:
    """Build a Finding with its registered cause and advice. `case` is "code/case", or "code" for the usual case."""
    code, _, name = case.partition("/")
    entry = ENTRIES[code]
    cause, advice, title, explains, rank = entry.cases[name or "usual"]
    options = {key: names[log.dialect == "trl"] for key, names in OPTIONS.items()}
    metrics = tuple(curve.name for curve in curves)
    advice, explains = advice.format_map(options), entry.explains + explains
    return Finding(
        code, title or entry.title, severity, steps, evidence, cause, advice, metrics, explains, rank or entry.rank
    )
