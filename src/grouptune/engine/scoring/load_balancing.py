"""Whether a run has a load-balancing loss, and what that reads from a micro-batch."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError
from grouptune.engine.scoring.balancing_loss import balancing_loss, expert_load
from grouptune.models.patches.routers import balancing_coefficient, experts_per_token, recorded_router_logits

log = logging.getLogger(__name__)

TRIAL_TOKENS = 7
TOLERANCE = 0.05  # in low precision, the model's own loss rounds close probabilities into ties


class WholeEpisode(Episode):
    """An episode that the model reads to its end. The last token predicts nothing, but it is routed like any other."""

    @property
    def context(self) -> tuple[int, ...]:
        return self.tokens


@dataclass(frozen=True)
class Routing:
    """What the routers made of one micro-batch."""

    logits: Sequence[Tensor]  # [positions, experts] for each router
    shares: Tensor  # [positions]: the part of the step's tokens that each stands for


@dataclass(frozen=True)
class Balancing:
    """The load-balancing loss of one model. `objectives/balancing.py` defines it."""

    coefficient: float
    top_k: int

    def load(self, routing: Routing) -> Tensor:
        """[experts]: a micro-batch's part of the step's load."""
        return expert_load(routing.logits, routing.shares, self.top_k)

    def loss(self, routing: Routing, step_load: Tensor | None) -> Tensor:
        """A micro-batch's part of the loss, before the coefficient. Without `step_load`, it is the whole step."""
        load = self.load(routing) if step_load is None else step_load.to(routing.shares.device)
        return balancing_loss(routing.logits, routing.shares, load)


@torch.no_grad()
def choose_balancing(model: PreTrainedModel, asked: float | None) -> Balancing | None:
    """The loss that the user or the model's config asks for, once it has matched any that the model has of its own."""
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
