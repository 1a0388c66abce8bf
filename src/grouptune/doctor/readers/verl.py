"""Read verl's console, whose rows look like `step:12 - actor/entropy:0.40 - critic/score/mean:0.31`."""

import re

from grouptune.doctor.readers.printed import NUMBER
from grouptune.doctor.readers.rows import Row, Runs, state_of, with_verl_names_replaced

STEP = re.compile(r"step:(?<![A-Za-z_/]step:)(\d{1,15}) - ")  # not timing_s/step
VALUE = re.compile(rf"\s*+([^\r\n]+?):{NUMBER}", re.IGNORECASE)
BROKEN_AT_A_DASH = re.compile(r"(?: \\)? ?\r?\n *- | - ?\r?\n *")
PLANNED = re.compile(r"Total training steps: (\d+)|Training Progress:[^/\r\n]{0,400}/(\d+)")
SECTIONS = ("actor/", "critic/", "train/loss", "val/", "val-core/")
# Older versions print three decimals, and so every learning rate as this.
ROUNDED_AWAY = re.compile(r"(?:actor|critic)/lr:0\.000(?!\d)")


def parse(text: str) -> Runs:
    """Return the run whose rows name verl's actor, critic, SFT loss or validation."""
    if not any(section in text for section in SECTIONS):
        return {}
    _, *parts = STEP.split(ROUNDED_AWAY.sub("", _unwrapped(text)))
    rows = [(int(step), _metrics(rest)) for step, rest in zip(parts[::2], parts[1::2], strict=True)]
    own = [row | {"step": step} for step, row in rows if any(name.startswith(SECTIONS) for name in row)]
    planned = next((match[1] or match[2] for match in PLANNED.finditer(text)), 0)
    return {"": state_of(map(with_verl_names_replaced, own), planned)} if own else {}


def _metrics(text: str) -> Row:
    items = map(VALUE.match, text.partition("\n")[0].split(" - "))
    return {item[1]: float(item[2]) for item in items if item}


def _unwrapped(text: str) -> str:
    """Join the lines that a terminal has cut at its width, or that an editor has broken between two metrics."""
    lines = text.replace("\r\n", "\n").split("\n")
    width = max(map(len, lines))
    if sum(len(line) == width and not STEP.search(line) for line in lines) > 1:
        text = "".join(line if len(line) == width else f"{line}\n" for line in lines)
    return BROKEN_AT_A_DASH.sub(" - ", text)
