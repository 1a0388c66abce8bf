"""The load-balancing loss of a mixture of experts (Fedus et al., 2021, arXiv:2101.03961), as transformers has it.

It is experts x the sum over experts of load x mean probability, both taken over all tokens and all routers of a step.
The load has no gradient. Once it is known for the whole step, the loss is a sum over tokens, and micro-batches add up.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError
from grouptune.models.patches.routers import balancing_coefficient, experts_per_token, recorded_router_logits

log = logging.getLogger(__name__)

TRIAL_TOKENS = 7
TOLERANCE = 0.05  # in low precision, the model's own loss rounds close probabilities into ties


class WholeEpisode(Episode):
    """An episode whose last token the model reads too. That token predicts nothing, but counts in load balancing."""

    @property
    def context(self) -> tuple[int, ...]:
        return self.tokens


@dataclass(frozen=True)
class Routing:
    """The logits of a model's routers on one micro-batch, with the weight of each position."""

    logits: Sequence[Tensor]  # [positions, experts] for each router
    shares: Tensor  # [positions]: the part of the step's tokens that each stands for


@dataclass(frozen=True)
class Balancing:
    """Computes the load-balancing loss of one model, a micro-batch at a time."""

    coefficient: float
    top_k: int

    def load(self, routing: Routing) -> Tensor:
        """Return, for each expert, the share of the step's tokens that this micro-batch routes to it."""
        shares = routing.shares
        picks = (
            torch.zeros_like(logits, dtype=shares.dtype).scatter_(1, logits.topk(self.top_k).indices, 1.0)
            for logits in routing.logits
        )
        return torch.stack([shares @ picked for picked in picks]).mean(0)

    def loss(self, routing: Routing, step_load: Tensor | None) -> Tensor:
        """Return a micro-batch's part of the loss, before the coefficient. Without `step_load` it is the whole step."""
        load = self.load(routing) if step_load is None else step_load.to(routing.shares.device)
        probabilities = torch.stack([routing.shares @ logits.float().softmax(-1) for logits in routing.logits]).mean(0)
        return len(load) * load @ probabilities


@torch.no_grad()
def choose_balancing(model: PreTrainedModel, asked: float | None) -> Balancing | None:
    """Return the load-balancing loss that the user or the config asks for, after checking it against the model's."""
    if not (coefficient := balancing_coefficient(model.config, asked)):
        return None
    model.eval()
    config = model.config.get_text_config()
    ids = torch.arange(TRIAL_TOKENS, device=model.device)[None] + config.vocab_size // 4
    with recorded_router_logits(model) as logits:
        model.get_decoder()(input_ids=ids, use_cache=False)
    if not logits and not asked:  # a dense model of a family that also has sparse ones
        return None
    top_k, shapes = experts_per_token(model), {values.shape for values in logits}
    if top_k and len(shapes) == 1 and len(logits[0]) == TRIAL_TOKENS:
        balancing, shares = Balancing(coefficient, top_k), torch.ones_like(ids[0]) / TRIAL_TOKENS
        own = getattr(model(input_ids=ids, output_router_logits=True, use_cache=False), "aux_loss", None)
        if own is None or math.isclose(own, balancing.loss(Routing(logits, shares), None), rel_tol=TOLERANCE):
            return balancing
    problem = "routes its tokens in a way that is not supported" if logits else "has no router that gives its logits"
    if asked:
        raise InputError(f"router_aux_loss_coef is {asked}, but this {config.model_type} model {problem}")
    log.warning(f"This {config.model_type} model {problem}, so it is trained without its load-balancing loss.")
    return None
