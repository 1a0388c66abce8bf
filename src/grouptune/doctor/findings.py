"""Build findings from the catalogue in findings.toml, with advice in the option names of the user's trainer."""

import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from grouptune.doctor.log import RunLog, Series

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")
CATALOGUE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
CODES = [case for case in CATALOGUE if "/" not in case]

# How the advice names each option: in a recipe, and in TRL or the transformers Trainer.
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
    "steps": ("run.steps or run.epochs", "max_steps or num_train_epochs"),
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


@dataclass(frozen=True)
class Finding:
    """One problem in a run, with its evidence, its likely cause and what to change."""

    code: str
    title: str
    severity: Severity
    steps: tuple[int, int]  # the first and the last
    evidence: str
    cause: str
    advice: str
    metrics: tuple[str, ...]  # the names of the curves that show it
    explains: tuple[str, ...]  # the codes of its effects
    rank: int  # its place in the catalogue

    def is_at_least(self, severity: str) -> bool:
        """Return whether the finding has the given severity or a higher one."""
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(severity)


def finding(
    log: RunLog, case: str, severity: Severity, steps: tuple[int, int], evidence: str, *curves: Series
) -> Finding:
    """Build a finding with the title, cause and advice of `case`, which names a table of the catalogue."""
    code = case.partition("/")[0]
    text, rank = CATALOGUE[code] | CATALOGUE[case], list(CATALOGUE).index(case)
    advice = text["advice"].format_map({key: names[log.dialect == "trl"] for key, names in OPTIONS.items()})
    explains = (*CATALOGUE[code].get("explains", ()), *text.get("explains", ()))
    metrics = tuple(curve.name for curve in curves)
    return Finding(code, text["title"], severity, steps, evidence, text["cause"], advice, metrics, explains, rank)


def figure(value: float) -> str:
    """Format a number to three significant digits, or as a whole number with commas from 1,000 to 10 million."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{value}".replace("inf", "∞")
    return f"{value:,.0f}" if 1e3 <= abs(round(value)) < 1e7 else f"{value + 0.0:.3g}"
