"""The generalised Jensen-Shannon divergence of distillation (Agarwal et al., 2024, arXiv:2306.13649)."""

import math

import torch
from torch import Tensor


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Return the divergence between two models for each row of their log-probs, which are [rows, vocabulary].

    At a `beta` of 0 it is KL(teacher || student), and at 1 KL(student || teacher). Between them it is the weighted
    sum of each one's KL to their mixture, in which the teacher has the share `beta`.
    """
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)
