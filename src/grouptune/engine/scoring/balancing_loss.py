"""The load-balancing loss of a mixture of experts (Fedus et al., 2021, arXiv:2101.03961), as transformers has it.

It is experts x the sum over experts of load x mean probability, both taken over all tokens and all routers of a step.
The load has no gradient. Once it is known for the whole step, the loss is a sum over tokens, and micro-batches add up.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# In both, each router's logits are [positions, experts], and `shares` is [positions]: its part of the step's tokens.


def expert_load(router_logits: Sequence[Tensor], shares: Tensor, top_k: int) -> Tensor:
    """[experts]: the share of the step's tokens that are at these positions and have the expert among their `top_k`."""
    picks = (torch.zeros_like(z, dtype=shares.dtype).scatter_(1, z.topk(top_k).indices, 1.0) for z in router_logits)
    return torch.stack([shares @ picked for picked in picks]).mean(0)


def balancing_loss(router_logits: Sequence[Tensor], shares: Tensor, load: Tensor) -> Tensor:
    """These positions' part of the step's loss. `load` is the sum of `expert_load` over the whole step."""
    probabilities = torch.stack([shares @ logits.float().softmax(-1) for logits in router_logits]).mean(0)
    return len(load) * load @ probabilities
