"""KTO: raise the answers that are marked good and lower the others, relative to a reference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError, suggestion
from grouptune.core.state import Metrics
from grouptune.data.layouts.preferences import Judged, JudgedExamples
from grouptune.data.layouts.supervised import trained_from, truncate
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.methods.preference.losses import KTO_LOSSES, kto_losses
from grouptune.methods.preference.method import JudgedBatch, JudgedMethod, length_pairs
from grouptune.methods.preference.scores import answer_lengths, by_answer, described_tokens, read_described
from grouptune.methods.preference.settings import PreferenceSettings
from grouptune.methods.protocol import Setup

MAX_COMPARED = 1000  # the length metrics compare at most this many good answers, and as many bad


@dataclass(frozen=True, kw_only=True)
class KtoBatch(JudgedBatch):
    """Labelled answers with their log-probs under the reference, and the KTO loss on each."""

    settings: PreferenceSettings
    is_good: Tensor  # [episodes]
    reference: Tensor  # [episodes]: each answer's log-prob
    baseline: float  # an estimate of the KL from the policy to the reference, for a whole answer

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        return read_described(scorer, episodes) if self.diagnostics else scorer.score(episodes)

    def loss(self, part: MicroBatch) -> Record:
        settings, members, lengths = self.settings, list(part.members), answer_lengths(self, part)
        logprobs, is_good = by_answer(part.scores.logprobs, lengths).sum(-1), self.is_good[members]
        log_ratios = logprobs - self.reference[members]
        weights = self.weights[members] * torch.where(is_good, settings.desirable_weight, settings.undesirable_weight)
        record = {"loss": weights * kto_losses(log_ratios, is_good, self.baseline, settings.beta)}
        for side, own in (("chosen", is_good), ("rejected", ~is_good)):
            record |= {f"rewards/{side}": settings.beta * log_ratios[own], f"logps/{side}": logprobs[own]}
            record[f"lengths/{side}"] = lengths[own]
        if self.diagnostics:
            record |= described_tokens(part.scores, is_good.repeat_interleave(lengths))
        return record | {"kl": torch.full_like(logprobs, self.baseline)}

    def update_metrics(self, record: Record) -> Metrics:
        # The answers come singly, so each good one is compared with each bad one.
        places = (torch.arange(len(record[f"lengths/{side}"]))[:MAX_COMPARED] for side in ("chosen", "rejected"))
        good, bad = (grid.flatten() for grid in torch.meshgrid(*places, indexing="ij"))
        is_right = record["rewards/chosen"][good] > record["rewards/rejected"][bad]
        pairs = length_pairs(record["lengths/chosen"][good], record["lengths/rejected"][bad], is_right)
        metrics = super().update_metrics(record | {"length_pairs": pairs})
        if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics


class Kto(JudgedMethod):
    """Train with KTO on single answers that are labelled good or bad."""

    def __init__(self, setup: Setup[JudgedExamples], settings: PreferenceSettings) -> None:
        self._settings, self.uses_reference = settings, settings.reference is None
        self._has_baseline = kto_loss_name(settings, setup.rows_per_step) == "kto"
        super().__init__(setup)

    def _batch(self, engine: TokenEngine, rows: Sequence[Judged]) -> KtoBatch:
        own = self._fields(rows)
        episodes, numbers = own["episodes"], own["group_ids"]
        mismatched = self._mismatched(rows) if self._has_baseline and len(rows) > 1 else []
        # A prompt is read once for its own answer and for the mismatched one.
        both = engine.logprobs(episodes + mismatched, group_ids=numbers + numbers[: len(mismatched)], as_reference=True)
        reference, baseline = _sums(both), 0.0
        if mismatched:
            gaps = _sums(engine.logprobs(mismatched)) - reference[len(rows) :]
            baseline = gaps.mean().clamp(min=0).item()
        is_good = torch.tensor([row.is_good for row in rows])
        return KtoBatch(
            **own, settings=self._settings, is_good=is_good, reference=reference[: len(rows)], baseline=baseline
        )

    def _mismatched(self, rows: Sequence[Judged]) -> list[Episode]:
        """Pair each prompt with the previous row's answer, to estimate the policy's KL from the reference."""
        joined = (
            trained_from(own.loss_positions[0], own.tokens[: own.loss_positions[0]] + other.answer, own.images)
            for own, other in zip((row.episodes[0] for row in rows), [rows[-1], *rows[:-1]], strict=True)
        )
        return [truncate(episode, self.setup.max_length or len(episode.tokens)) for episode in joined]


def kto_loss_name(settings: PreferenceSettings, rows_per_step: int) -> str:
    """Return the name of KTO's loss, or raise InputError if it is unknown or a step has too few rows for it."""
    name = settings.loss or "kto"
    if not isinstance(name, str) or name not in KTO_LOSSES:
        raise InputError(f"KTO has no loss {name!r}. {suggestion(str(name), KTO_LOSSES)}")
    if name == "kto" and rows_per_step < 2:
        raise InputError("KTO estimates its KL from the other rows of a step, so a step needs at least 2")
    return name


def _sums(scores: Sequence[TokenScores]) -> Tensor:
    return torch.stack([own.logprobs.double().sum() for own in scores])
