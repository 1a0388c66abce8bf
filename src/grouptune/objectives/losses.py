"""A step's loss is the sum over its tokens of weight x token loss.

The weights are fixed from the whole step before it is cut up, so micro-batches simply add.
"""

from typing import Literal, assert_never

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


def token_weights(loss: Literal["grpo", "dapo", "dr_grpo"], lengths: Tensor, max_tokens: int) -> Tensor:
    """[episodes]: the weight of each token of each episode, given their numbers of chosen tokens."""
    lengths = lengths.double()
    match loss:
        case "grpo":  # every answer counts the same (Shao et al., 2024, arXiv:2402.03300)
            return 1 / (lengths * len(lengths))
        case "dapo":  # every token counts the same (Yu et al., 2025, arXiv:2503.14476)
            return 1 / lengths.sum().expand_as(lengths)
        case "dr_grpo":  # a constant divisor (Liu et al., 2025, arXiv:2503.20783)
            return torch.full_like(lengths, 1 / (len(lengths) * max_tokens))
    assert_never(loss)


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """[tokens] each. With one update for each batch the ratio is 1, so PPO's clip never binds."""
    return -torch.exp(logprobs - old_logprobs) * advantages


def kl_penalty(logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimate, exp(d) - d - 1 with d = reference - policy, times the token's ratio.

    Multiplied out, the exponential term is exp(reference - old), which has no gradient. Capping it
    keeps the loss finite and leaves the gradient, -ratio x d, exact.
    """
    log_ratio = logprobs - old_logprobs
    constant = torch.expm1((reference_logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO))
    return constant - torch.expm1(log_ratio) - torch.exp(log_ratio) * (reference_logprobs - logprobs)
