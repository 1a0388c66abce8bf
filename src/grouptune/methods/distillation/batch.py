"""Compute the divergence from a teacher at every trained token, without holding either model's whole logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grouptune.core.episodes import Episode
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.scoring.scorers import Features, Scorer, TokenScores
from grouptune.methods.protocol import Batch
from grouptune.models.policy import Policy

# Logits in a chunk of rows. Its backward pass holds about ten tensors of this size.
CPU_CHUNK_ELEMENTS = 2**22
GPU_CHUNK_ELEMENTS = 2**25


@dataclass(frozen=True, kw_only=True)
class DistillationBatch(Batch):
    """Episodes on which the student's next-token distribution is pulled toward the teacher's."""

    teacher: Scorer
    beta: float

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        """Score a micro-batch by each token's divergence from the teacher, under "loss". The log-probs are zeros."""
        student = scorer.features(episodes)
        targets, policy = self._teacher_features(episodes, student), scorer.policy
        elements = CPU_CHUNK_ELEMENTS if targets.is_cpu else GPU_CHUNK_ELEMENTS
        size = max(1, elements // policy.model.config.get_text_config().vocab_size)
        chunks = [
            checkpoint(self._compare, policy, own, target, use_reentrant=False, preserve_rng_state=False)
            for own, target in zip(student.values.split(size), targets.split(size), strict=True)
        ]
        divergences, entropies, agreements = torch.cat(chunks, dim=1)[:, student.rows]
        extras = {"loss": divergences, "entropy": entropies.detach(), "teacher_agreement": agreements.detach()}
        return TokenScores(torch.zeros_like(entropies), student.computed, extras=extras)

    def loss(self, part: MicroBatch) -> Record:
        return {**part.scores.extras, "loss": part.scores.extras["loss"] * self.by_token(self.weights, part)}

    @torch.no_grad()
    def _teacher_features(self, episodes: Sequence[Episode], student: Features) -> Tensor:
        """Run the teacher, and return its last hidden state at each position that the student has features for."""
        rows = student.rows.split([len(episode.loss_positions) for episode in episodes])
        result = None
        for members in self.teacher.micro_batches(episodes, student.computed):
            features = self.teacher.features([episodes[index] for index in members])
            if result is None:
                result = features.values.new_zeros(len(student.values), features.values.shape[1])
            result[torch.cat([rows[index] for index in members])] = features.values[features.rows]
        assert result is not None
        return result

    def _compare(self, student: Policy, features: Tensor, teacher_features: Tensor) -> Tensor:
        """Return each position's divergence, the student's entropy, and whether both models favour the same token."""
        pairs = (student, features), (self.teacher.policy, teacher_features)
        logits = [policy.head.logits(policy.backend, values) for policy, values in pairs]
        width = min(each.shape[1] for each in logits)  # a head may lack the tokenizer's last ids
        own, target = ((each[:, :width] / self.temperature).log_softmax(-1) for each in logits)
        with torch.no_grad():
            entropies, agreements = -(own.exp() * own).sum(-1), own.argmax(-1) == target.argmax(-1)
        return torch.stack([jensen_shannon(own, target, self.beta), entropies, agreements])


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Return the generalised Jensen-Shannon divergence for each row of two models' log-probs.

    At a `beta` of 0 it is KL(teacher || student), and at 1 KL(student || teacher). Between them it is the weighted
    sum of each one's KL to their mixture, in which the teacher has the share `beta` (arXiv:2306.13649).
    """
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)
