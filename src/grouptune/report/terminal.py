"""Print progress, evaluations and sampled answers, with any text from models or users made safe for a terminal."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from grouptune.core.redaction import redacted
from grouptune.core.samples import SavedAnswer, SavedGroup, prompt_text
from grouptune.core.tasks import task_metrics, task_names

# All that would move, reorder or hide text. Tabs, line ends and the joiners that emoji and Persian need stay.
CONTROL_CHARACTERS = re.compile(
    r"""[\x00-\x08\x0b-\x1f\x7f-\x9f]
    | [\u061c\u200e\u200f\u202a-\u202e\u2066-\u206f]  # marks, overrides and isolates of the writing direction
    | [\u2028\u2029]  # line and paragraph separators
    | [\u200b\u2060-\u2064\ufeff\ufff9-\ufffb\U000e0000-\U000e007f]  # invisible
    | [\ud800-\udfff]  # lone surrogates, which JSON and file names can hold and UTF-8 cannot""",
    re.VERBOSE,
)
MAX_RECALLS_SHOWN = 12
SMOOTHING = 0.8


def escaped(text: str) -> str:
    """Write out each control character in a text as Python would, such as \\x1b or \\u202e."""
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def printable(text: str) -> str:
    """Make text safe to print in a terminal, by escaping its control characters and hiding its secrets."""
    return escaped(redacted(text))


def one_line(text: str) -> str:
    """Make text safe to print on a single line, by also escaping its line ends and tabs."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def describe_evaluation(metrics: Mapping[str, float]) -> str:
    """Summarise an evaluation in one line, with each score and its standard error. Tasks get a line each."""
    tasks = {task: describe_evaluation(task_metrics(metrics, task)) for task in task_names(metrics)}
    lines = []
    for key, value in metrics.items():
        if key.startswith(("eval_baselines/", "eval_tasks/")):  # the doctor speaks of baselines, if there is cause
            continue
        if (error := metrics.get(f"{key.removesuffix('/mean')}/stderr", metrics.get(f"{key}_stderr"))) is not None:
            name = key.removeprefix("eval_").removeprefix("rewards/").removesuffix("/mean")
            lines.append(f"{name} {value:.3f} ± {error:.3f}")
        elif key.endswith("/mean_recall"):
            prefix = key.removesuffix("mean_recall") + "recall/"
            recalls = [f"{k.removeprefix(prefix)} {v:.2f}" for k, v in metrics.items() if k.startswith(prefix)]
            detail = f" ({', '.join(recalls)})" if len(recalls) <= MAX_RECALLS_SHOWN else ""
            lines.append(f"mean recall {value:.3f}{detail}")
    if unscored := metrics.get("eval_frac_unscored"):
        lines.append(f"{unscored:.1%} of the answers are unscored and left out")
    return printable(", ".join(lines) + "".join(f"\n  {task}: {line}" for task, line in tasks.items()))


def describe_samples(groups: Sequence[SavedGroup], count: int) -> str:
    """Format the first `count` answers under their prompts, indented so that none can pass for our own output."""
    lines = []
    for group in groups:
        if not (shown := group.answers[:count]):
            break
        count -= len(shown)
        lines += [
            f"{group.task} row {group.row}:".lstrip(),
            quoted(prompt_text(group.prompt)),
            *map(describe_answer, shown),
        ]
    return printable("\n".join(lines))


def describe_answer(answer: SavedAnswer) -> str:
    rewards = ", ".join(f"{name} {value:.3g}" for name, value in (answer.rewards | answer.parts).items())
    cut = ", cut off" if answer.stop == "length" else ""
    return f"  reward {answer.reward:.3g} ({rewards}){cut}:\n{quoted(answer.transcript)}"


def quoted(text: str) -> str:
    return "\n".join(f"    | {line}" for line in text.split("\n"))


class ProgressView:
    """Shows training progress on standard error, as a bar in a terminal and as plain lines elsewhere."""

    def __init__(self, done: int, total: int, quiet: bool = False) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)
        self._bar = Progress(
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._first, self._total = done, total
        self._started: float | None = None
        self._name, self._latest = "loss", math.nan
        self._average: float | None = None

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def step(self, step: int, row: Mapping[str, float]) -> None:
        name = self._name = "reward" if "reward" in row else self._name
        # A step that uses its batch again has no reward of its own.
        value = self._latest = row.get(name, self._latest)
        if not math.isnan(value):
            self._average = value if self._average is None else SMOOTHING * self._average + (1 - SMOOTHING) * value
        if self._started is None:  # after the opening evaluation, which would spoil the estimate
            self._started = time.monotonic() - row["step_time"]
        pace = (time.monotonic() - self._started) / (step - self._first)
        rest = f"{row['tokens_per_second']:,.0f} tokens/s  {timedelta(seconds=round(pace * (self._total - step)))} left"
        if self._console.is_terminal:
            shown = value if self._average is None else self._average
            self._bar.update(self._task, completed=step, description=f"{name} {shown:.3f}  {rest}")
        else:
            self.say(f"step {step}/{self._total}  {name} {value:.3f}  {rest}")
