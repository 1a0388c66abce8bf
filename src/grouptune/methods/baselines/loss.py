"""Compare a supervised model's held-out loss with its loss when it is shown another row's prompt or pictures."""

from collections.abc import Iterator, Sequence

import numpy as np

from grouptune.core.baselines import LOSS, Baseline
from grouptune.core.episodes import Episode
from grouptune.core.state import Metrics
from grouptune.data.layouts.supervised import SupervisedExamples, trained_from
from grouptune.engine.engine import TokenEngine
from grouptune.methods.baselines.pairs import compare, paired_rows, partner, with_pictures_of
from grouptune.rollouts.sampled import IMAGE_ROWS_AT_ONCE

MAX_ROWS = 128
ANSWER_TOKENS = 64  # later ones follow from the answer so far, and would only dilute the prompt's effect
BASELINES: tuple[Baseline, ...] = ("shuffled_prompts", "shuffled_images")


def loss_baselines(
    engine: TokenEngine, held_out: SupervisedExamples, rows: Sequence[int], max_length: int | None
) -> Metrics:
    """Measure, on some held-out rows, how much the mean loss per token rises when rows swap prompts or pictures."""
    rows = paired_rows(rows, MAX_ROWS)
    losses = {name: np.full(len(rows), np.nan) for name in ("own", *BASELINES)}
    for start in range(0, len(rows), IMAGE_ROWS_AT_ONCE):
        episodes = [held_out.episodes(row, max_length)[-1] for row in rows[start : start + IMAGE_ROWS_AT_ONCE]]
        due = [
            (name, start + place, variant)
            for place, episode in enumerate(episodes)
            for name, variant in _variants(episode, episodes[partner(place)])
            if len(variant.tokens) <= (max_length or len(variant.tokens))
        ]
        scored = engine.logprobs([variant for _, _, variant in due]) if due else []
        for (name, place, _), scores in zip(due, scored, strict=True):
            losses[name][place] = -scores.logprobs.double().mean().item()

    metrics: Metrics = {}
    for baseline in BASELINES:
        if found := compare(losses[baseline] - losses["own"], losses[baseline]):
            metrics |= found.metrics(LOSS, baseline)
    return metrics


def _variants(own: Episode, other: Episode) -> Iterator[tuple[str, Episode]]:
    """Yield an episode as it is and with another's prompt or pictures, or nothing if the swap would show nothing."""
    if own.images or other.images:
        if own.images and other.images not in ((), own.images) and own.loss_tokens != other.loss_tokens:
            yield "own", own
            yield "shuffled_images", with_pictures_of(own, other.images)
        return
    (prompt, answer), (others_prompt, others_answer) = _last_exchange(own), _last_exchange(other)
    if min(len(prompt), len(others_prompt)) > 1 and prompt != others_prompt and answer != others_answer:
        yield "own", trained_from(len(prompt), prompt + answer)
        yield "shuffled_prompts", trained_from(len(others_prompt), others_prompt + answer)


def _last_exchange(episode: Episode) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the tokens before an episode's last trained turn, and the first tokens of that turn."""
    trained, end = set(episode.loss_positions), episode.loss_positions[-1] + 1
    start = max(position for position in trained if position - 1 not in trained)
    return episode.tokens[:start], episode.tokens[start : min(end, start + ANSWER_TOKENS)]
