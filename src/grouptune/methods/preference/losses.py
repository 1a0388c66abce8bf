"""Losses on preferred and rejected answers, under TRL's names. Each gives one value for each pair or answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from grouptune.methods.preference.settings import PreferenceSettings

MAX_EXPONENT = 80.0  # fp32 overflows at 88


@dataclass(frozen=True)
class Side:
    """The summed log-probs and the lengths of one side of some pairs: the better answers, or the worse ones."""

    logprobs: Tensor
    reference: Tensor
    lengths: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.reference

    def score(self, objective: PreferenceSettings) -> Tensor:
        """Return each answer's implicit reward under the objective's f-divergence, before beta (arXiv:2309.16240)."""
        if objective.f_divergence == "js_divergence":
            return math.log(2) - softplus(-self.log_ratio)
        # The forward KL is the alpha-divergence at 0, and the reverse KL at 1.
        power = {"reverse_kl": 1.0, "forward_kl": 0.0}.get(objective.f_divergence, objective.f_alpha) - 1
        if abs(power) < 1e-6:
            return self.log_ratio
        return (power * self.log_ratio).clamp(max=MAX_EXPONENT).expm1() / power


PairLoss = Callable[[Side, Side, PreferenceSettings], Tensor]


def _margin(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    return objective.beta * (chosen.score(objective) - rejected.score(objective))


def _gap_per_token(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    return chosen.score(objective) / chosen.lengths - rejected.score(objective) / rejected.lengths


def _smoothed(margin: Tensor, flipped: float) -> Tensor:
    """Return the logistic loss of a margin, assuming that the share `flipped` of the labels is wrong."""
    return torch.lerp(softplus(-margin), softplus(margin), flipped)


def _sigmoid(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the original DPO loss, which is logistic in the margin (Rafailov et al., 2023, arXiv:2305.18290)."""
    return softplus(-_margin(chosen, rejected, objective))


def _sigmoid_norm(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the DPO loss with each answer's reward divided by its length."""
    return softplus(-objective.beta * _gap_per_token(chosen, rejected, objective))


def _hinge(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the hinge loss, which has no gradient once the margin has reached 1."""
    return (1 - _margin(chosen, rejected, objective)).relu()


def _ipo(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the IPO loss: the squared distance between the pair's gap per token and a fixed target."""
    return (_gap_per_token(chosen, rejected, objective) - 0.5 / objective.beta).square()


def _exo(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the EXO loss: the KL from the model's preference to the smoothed label."""
    margin, flipped = _margin(chosen, rejected, objective), objective.label_smoothing
    outcomes = (margin, 1 - flipped), (-margin, flipped)
    return torch.stack([odds.sigmoid() * (-softplus(-odds) - math.log(label)) for odds, label in outcomes]).sum(0)


def _robust(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the robust DPO loss, which is unbiased when a known share of the labels is flipped."""
    flipped = objective.label_smoothing
    return _smoothed(_margin(chosen, rejected, objective), -flipped / (1 - 2 * flipped))


def _udpo(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the scaled negative log-likelihood of a pair's label, allowing that it may have been flipped."""
    margin, odds = _margin(chosen, rejected, objective), objective.label_smoothing / (1 - objective.label_smoothing)
    if not odds:
        return softplus(-margin)
    # sigmoid(m) + odds x sigmoid(-m) = sigmoid(m) x (1 + odds x exp(-m))
    return (1 + odds**0.5) / (1 - odds**0.5) * (softplus(-margin) - softplus(math.log(odds) - margin))


def _discopop(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the DiscoPOP loss, which is logistic for a negative margin, and exponential for a positive one."""
    margin = _margin(chosen, rejected, objective)
    exponential = (-margin).clamp(max=MAX_EXPONENT).exp()
    return torch.lerp(softplus(-margin), exponential, (margin / objective.discopop_tau).sigmoid())


def _nca(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the NCA loss, which acts on each answer's own reward and not only on their difference."""
    good, bad = objective.beta * chosen.log_ratio, objective.beta * rejected.log_ratio
    return softplus(-good) + (softplus(good) + softplus(bad)) / 2


def _bco(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the BCO loss, which treats each answer's reward as the logit of its being good."""
    return softplus(-objective.beta * chosen.log_ratio) + softplus(objective.beta * rejected.log_ratio)


def _sppo(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the SPPO loss with hard labels: the squared distances of the two rewards from 1/2 and -1/2."""
    target = 0.5 / objective.beta
    return (chosen.log_ratio - target).square() + (rejected.log_ratio + target).square()


def _apo_zero(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the APO loss that raises chosen answers and lowers rejected ones, for data better than the model."""
    return (-objective.beta * chosen.log_ratio).sigmoid() + (objective.beta * rejected.log_ratio).sigmoid()


def _apo_down(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the APO loss that lowers both answers, the rejected one further, for data worse than the model."""
    good, bad = objective.beta * chosen.log_ratio, objective.beta * rejected.log_ratio
    return good.sigmoid() + (bad - good).sigmoid()


def _aot(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the AOT loss, which wants each quantile of the policy's gaps in pairs to exceed the reference's."""
    gaps = _at_same_rank(chosen.logprobs - rejected.logprobs, chosen.reference - rejected.reference)
    return _smoothed(objective.beta * gaps, objective.label_smoothing)


def _aot_unpaired(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return the unpaired AOT loss, which wants each quantile of chosen rewards to exceed that of rejected ones."""
    return _smoothed(objective.beta * _at_same_rank(chosen.log_ratio, rejected.log_ratio), objective.label_smoothing)


def _at_same_rank(values: Tensor, others: Tensor) -> Tensor:
    """Subtract from each of `values` the one of `others` that has the same rank."""
    return values - others.sort(stable=True).values[values.argsort(stable=True).argsort()]


ON_SCORES: dict[str, PairLoss] = {  # these take any f-divergence
    "sigmoid": _sigmoid,
    "sigmoid_norm": _sigmoid_norm,
    "hinge": _hinge,
    "ipo": _ipo,
    "exo_pair": _exo,
    "robust": _robust,
    "udpo": _udpo,
    "discopop": _discopop,
}
PAIR_LOSSES: dict[str, PairLoss] = {
    **ON_SCORES,
    "nca_pair": _nca,
    "bco_pair": _bco,
    "sppo_hard": _sppo,
    "apo_zero": _apo_zero,
    "apo_down": _apo_down,
    "aot": _aot,
    "aot_unpaired": _aot_unpaired,
}
SORTING = frozenset(["aot", "aot_unpaired"])
LIKELIHOOD = "sft"  # the cross-entropy of the best answers. It is a mean over tokens, and not over pairs
KTO_LOSSES = ("kto", "apo_zero_unpaired")


def pair_losses(chosen: Side, rejected: Side, objective: PreferenceSettings) -> Tensor:
    """Return each pair's weighted sum of the objective's losses, leaving out the SFT term."""
    terms = (
        weight * PAIR_LOSSES[name](chosen, rejected, objective)
        for name, weight in objective.dpo_losses.items()
        if name != LIKELIHOOD
    )
    return sum(terms, torch.zeros_like(chosen.logprobs))


def kto_losses(log_ratios: Tensor, is_good: Tensor, baseline: float, beta: float) -> Tensor:
    """Return each answer's KTO loss: low for a good one above the baseline, or a bad one below (arXiv:2402.01306)."""
    return (beta * torch.where(is_good, baseline - log_ratios, log_ratios - baseline)).sigmoid()


def reward_losses(chosen: Tensor, rejected: Tensor, margins: Tensor, centring: float) -> Tensor:
    """Return each pair's Bradley-Terry loss for a reward model, plus a penalty that draws its scores' sum to 0."""
    return softplus(rejected + margins - chosen) + centring * (chosen + rejected).square()
