"""Finds a run's peak memory after a few small trial steps, by rehearsing the run's largest micro-batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pstdev
from typing import ClassVar

import torch

from grouptune.core.episodes import Episode
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import LossBatch, MicroBatch, Record
from grouptune.engine.startup.verification import ordinary_tokens

SEEN_SHARE = 0.9  # if the trial reached this share of the largest micro-batch, its own peak is used


@dataclass(frozen=True, kw_only=True)
class _Rehearsal(LossBatch):
    asks_for_reference: ClassVar[bool] = False

    def loss(self, part: MicroBatch) -> Record:
        return {"loss": 0 * part.scores.logprobs}


def peak_memory(engine: TokenEngine, trial: Sequence[LossBatch], scale: float, steps: int, sampler_scale: float) -> int:
    """Return a run's peak memory in bytes, given trial batches that the engine has already trained on.

    A real step has `scale` times the episodes of a trial batch. If the trial was too small to show the peak, the engine
    also runs a synthetic batch of the right size. The sampler will hold `sampler_scale` times the trial's tokens.
    """
    scorer, budget = engine.executor.scorer, engine.executor.budget.size
    lengths = [len(branch.context) for batch in trial for branch in _scored_branches(batch.episodes)]

    def computed(episodes: Sequence[Episode]) -> int:
        scored = _scored_branches(episodes)
        return len(scorer.multiplicities(scored)) if scored else 0

    unshared = sum(computed(batch.episodes) for batch in trial) / sum(lengths)
    tokens = round(unshared * _largest_sum(lengths, scale * len(lengths) / len(trial), steps))
    longest = engine.plan.longest_episode if not engine.plan.samples else max(lengths)
    seen = max(computed([batch.episodes[index] for index in batch.trained()]) for batch in trial)
    if max(min(seen, budget), *lengths) < SEEN_SHARE * max(min(tokens, budget), longest):
        # With two micro-batches, the second meets the first one's gradients.
        size, rest = math.ceil(fmean(lengths)), min(tokens, 2 * budget) - longest
        sizes = [longest, *[size] * round(rest / size)]
        episodes = [_made_up(engine, number, count) for number, count in enumerate(sizes)]
        with engine.one_step():
            engine.forward_backward(_Rehearsal(episodes=episodes, weights=torch.ones(len(episodes))))
        engine.step(learning_rate=0.0)
    sampled, cache_bytes = max(computed(batch.episodes) for batch in trial), engine.executor.sampler.cache_bytes
    return engine.backend.runtime.peak_memory() + cache_bytes(round(sampled * sampler_scale)) - cache_bytes(sampled)


def _scored_branches(episodes: Sequence[Episode]) -> list[Episode]:
    return [branch for episode in episodes if episode.loss_positions for branch in episode.branches]


def _largest_sum(lengths: Sequence[int], count: float, steps: int) -> float:
    """Return the expected total length in the largest of `steps` batches, each of `count` episodes like these."""
    deviations = NormalDist().inv_cdf((steps - 0.375) / (steps + 0.25))  # Blom's estimate of a maximum
    return count * fmean(lengths) + deviations * math.sqrt(count) * pstdev(lengths)


def _made_up(engine: TokenEngine, number: int, length: int) -> Episode:
    """Return an episode of random tokens, seeded by `number` so that it shares almost no prefix with others."""
    ids = ordinary_tokens(engine.policy, length + 1, seed=number)
    return Episode(tuple((ids * 3)[: length + 1]), tuple(range(1, length + 1)))
