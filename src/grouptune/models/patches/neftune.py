"""Adds noise to the embeddings during training, as in NEFTune (Jain et al., 2023, arXiv:2310.05914)."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


@contextmanager
def embedding_noise(model: PreTrainedModel, alpha: float, length: int) -> Iterator[None]:
    """Add uniform noise of up to `alpha` / sqrt(`length` x width) to the embeddings, in passes with gradients."""

    def noisy(_: nn.Module, __: object, embeddings: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return embeddings
        bound = alpha / math.sqrt(length * embeddings.shape[-1])
        return embeddings + torch.empty_like(embeddings).uniform_(-bound, bound)

    if not alpha:
        yield
        return
    with model.get_input_embeddings().register_forward_hook(noisy):
        yield
