"""What `grouptune check` shows of the model's input: a row with its trained tokens marked, and what is left out."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from grouptune.core.episodes import Episode
from grouptune.data.chat.codec import Codec
from grouptune.report.terminal import quoted
from grouptune.training.job import Job

OPEN, CLOSE = "⟦", "⟧"
LOOK_ALIKES = {ord(mark): ascii(mark)[1:-1] for mark in (OPEN, CLOSE)}  # so that the data cannot forge a mark
APART = "and apart, because the chat template rewrites the earlier turns:"
WORSE = "which is preferred to:"


def describe_input(job: Job, example: Sequence[Episode]) -> str:
    lines = [f"A row, as the model reads it, with the trained tokens in {OPEN} {CLOSE}:"]
    if job.recipe.method == "reward":
        lines = ["A row, as the model reads it. Each text is scored at its last token:"]
    for number, episode in enumerate(example):
        lines += [WORSE if job.recipe.method in ("dpo", "reward") else APART] * (number > 0)
        shown = replace(episode, loss_positions=()) if job.recipe.method == "reward" else episode
        lines.append(quoted(_marked(job.codec, shown)))
    if spelt := sorted({token for episode in example for token in job.codec.spelt_out(episode.tokens)}):
        lines.append(f"Spelt out in ordinary tokens where the data or an answer has them: {' '.join(spelt)}")
    if columns := job.unread_columns():
        readers = " (rewards and environments can read them)" if job.recipe.rewards or job.recipe.environment else ""
        lines.append(f"Columns that do not reach the model{readers}: {', '.join(map(repr, columns))}")
    return "\n".join([*lines, *job.left_out])


def _marked(codec: Codec, episode: Episode) -> str:
    chosen, text = set(episode.loss_positions), ""
    for is_trained, places in groupby(range(len(episode.tokens)), key=chosen.__contains__):
        piece = codec.show([episode.tokens[place] for place in places]).translate(LOOK_ALIKES)
        text += f"{OPEN}{piece}{CLOSE}" if is_trained else piece
    return text
