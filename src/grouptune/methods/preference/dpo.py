"""Direct preference optimisation: raise each better answer's log-prob over a worse one's, relative to a reference."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError, suggestion
from grouptune.core.state import Metrics
from grouptune.data.layouts.preferences import Judged, JudgedExamples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.methods.preference.losses import LIKELIHOOD, ON_SCORES, PAIR_LOSSES, SORTING, Side, pair_losses
from grouptune.methods.preference.method import JudgedBatch, JudgedMethod, Pairs, length_pairs
from grouptune.methods.preference.scores import answer_lengths, by_answer, described_tokens, read_described
from grouptune.methods.preference.settings import PreferenceSettings
from grouptune.methods.protocol import Setup

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DpoBatch(JudgedBatch):
    """Ranked answers with their log-probs under the reference, and the DPO loss on their pairs."""

    row_metrics = ("rewards/accuracies",)
    objective: PreferenceSettings
    reference: Sequence[Tensor]  # the log-probs of each episode's loss tokens
    # Set if a pair's loss depends on other pairs: each row's loss, and its gradient for each episode's log-probs.
    tangent: tuple[Tensor, Sequence[Tensor]] | None = None

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        is_described = self.diagnostics or self.objective.weighting
        return read_described(scorer, episodes) if is_described else scorer.score(episodes)

    def loss(self, part: MicroBatch) -> Record:
        pairs, lengths, beta = Pairs.of(self, part), answer_lengths(self, part), self.objective.beta
        chosen, rejected = self._sides(part, pairs, lengths)
        is_right = chosen.log_ratio > rejected.log_ratio
        metrics = {
            "rewards/chosen": beta * chosen.log_ratio,
            "rewards/rejected": beta * rejected.log_ratio,
            "rewards/margins": beta * (chosen.log_ratio - rejected.log_ratio),
            "rewards/accuracies": is_right.double(),
            "logps/chosen": chosen.logprobs,
            "logps/rejected": rejected.logprobs,
        }
        record = {name: pairs.row_means(values) for name, values in metrics.items()}
        record["length_pairs"] = length_pairs(lengths[pairs.chosen], lengths[pairs.rejected], is_right)
        if self.diagnostics and part.scores.hits is not None:
            is_best = torch.isin(torch.repeat_interleave(lengths), pairs.best)
            record |= described_tokens(part.scores, is_best) | {"mean_token_accuracy": part.scores.hits.cpu()[is_best]}
        if self.tangent is None:
            losses = pair_losses(chosen, rejected, self.objective)
            return record | {"loss": self._row_losses(part, pairs, lengths, losses)}
        row_losses, gradients = self.tangent
        logprobs, slopes = part.scores.logprobs.cpu(), torch.cat([gradients[index] for index in part.members])
        values = row_losses[[self.group_ids[part.members[place]] for place in pairs.best.tolist()]]
        return record | {"loss": values + (logprobs - logprobs.detach()) @ slopes / len(values)}

    def prepared(self, engine: TokenEngine, latest: Metrics) -> Self:
        """If a pair's loss depends on other pairs, compute the whole batch's loss and gradient in an extra pass."""
        losses = self.objective.dpo_losses
        if SORTING.isdisjoint(losses) and not (self.objective.weighting and LIKELIHOOD in losses):
            return self
        whole = self.scored_whole(engine)
        logprobs = whole.scores.logprobs.requires_grad_()
        by_row = self.loss(whole)["loss"]
        slopes = torch.autograd.grad(by_row.sum(), logprobs)[0].split(answer_lengths(self, whole).tolist())
        return replace(self, tangent=(by_row.detach(), slopes))

    def _sides(self, part: MicroBatch, pairs: Pairs, lengths: Tensor) -> tuple[Side, Side]:
        """Sum the log-probs of each pair's better and worse answer, under the policy and under the reference."""
        reference = torch.cat([self.reference[index] for index in part.members])
        tables = [by_answer(values, lengths) for values in (part.scores.logprobs, reference)]
        # LD-DPO discounts the tokens by which one answer of a pair is the longer.
        is_extra = torch.arange(int(lengths.max())) >= lengths[pairs.chosen].minimum(lengths[pairs.rejected])[:, None]
        discount = self.objective.ld_alpha
        factors = is_extra.new_ones((), dtype=torch.float64).where(~is_extra, 1.0 if discount is None else discount)

        def side(answers: Tensor) -> Side:
            own, of_reference = ((table[answers] * factors).sum(-1) for table in tables)
            return Side(own, of_reference, lengths[answers])

        return side(pairs.chosen), side(pairs.rejected)

    def _row_losses(self, part: MicroBatch, pairs: Pairs, lengths: Tensor, losses: Tensor) -> Tensor:
        """Turn the pairs' losses into each row's share of the step's loss, with any WPO weights and any SFT term."""
        scores, weights = part.scores, torch.ones_like(losses)
        if self.objective.weighting:  # WPO: a pair counts by how likely the policy is to write it
            aligned = by_answer(scores.logprobs.detach() - scores.extras["log_collision"], lengths).sum(-1) / lengths
            weights = (aligned[pairs.chosen] + aligned[pairs.rejected]).exp()
        shares = pairs.row_means(losses * weights) / (self.group_ids[-1] + 1)
        if LIKELIHOOD not in self.objective.dpo_losses:
            return shares
        best = dict(zip(reversed(self.group_ids), reversed(self.episodes), strict=True)).values()
        tokens = sum(len(episode.loss_positions) for episode in best)
        likelihoods = by_answer(scores.logprobs, lengths)[pairs.best].sum(-1) / tokens
        return shares - self.objective.dpo_losses[LIKELIHOOD] * likelihoods * pairs.row_means(weights).mean()


class Dpo(JudgedMethod):
    """Train with DPO on pairs or rankings, against the starting model or another reference."""

    def __init__(self, setup: Setup[JudgedExamples], settings: PreferenceSettings) -> None:
        check_dpo_losses(settings)
        self._objective, self.uses_reference = settings, settings.reference is None
        super().__init__(setup)

    def _batch(self, engine: TokenEngine, rows: Sequence[Judged]) -> DpoBatch:
        own = self._fields(rows)
        # In the update's own micro-batches, so that at the start the policy's log-probs equal these exactly.
        reference = engine.logprobs(own["episodes"], group_ids=own["group_ids"], as_reference=True)
        return DpoBatch(**own, objective=self._objective, reference=[scores.logprobs for scores in reference])


def check_dpo_losses(settings: PreferenceSettings) -> None:
    """Raise InputError if a DPO loss is unknown, or does not go with the other settings."""
    losses = settings.dpo_losses
    known, smoothing = [*PAIR_LOSSES, LIKELIHOOD], settings.label_smoothing
    for name in losses:
        if name not in known:
            raise InputError(f"DPO has no loss {name!r}. {suggestion(name, known)}")
        if settings.f_divergence != "reverse_kl" and name not in (*ON_SCORES, LIKELIHOOD):
            raise InputError(f"the loss {name!r} is defined for the f-divergence 'reverse_kl' only")
        if settings.weighting and name in SORTING:
            raise InputError(f"the loss {name!r} sorts the pairs, so they cannot be weighted")
        if name in ("robust", "udpo") and smoothing >= 0.5:
            raise InputError(f"the loss {name!r} needs a label_smoothing below 0.5")
        if name == "exo_pair" and not smoothing:
            raise InputError("the loss 'exo_pair' needs a label_smoothing above 0, such as 0.001")
    if smoothing and not losses.keys() & {"robust", "udpo", "exo_pair", *SORTING}:
        log.warning("label_smoothing changes only the losses robust, udpo, exo_pair, aot and aot_unpaired.")
