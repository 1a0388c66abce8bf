"""Draws tokens from logits. A draw depends only on its key and position, never on the rest of the batch."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from grouptune.backends.backend import Backend
from grouptune.backends.protocol import Draws
from grouptune.backends.reference.draws import noise_width

# The constants of SplitMix64, as signed integers.
GAMMA, FIRST_MIXER, SECOND_MIXER = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@dataclass(frozen=True)
class Distribution:
    """Holds the settings that turn logits into the distribution from which tokens are drawn."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the logits of the tokens in the prompt and the answer so far
    banned: tuple[int, ...] = ()  # like the filters and the penalty, this leaves the recorded log-probs as they are


def random_key(*parts: int | str) -> int:
    """Hash values such as (seed, step, row, sample) into a signed 64-bit key for random draws."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


def draw(
    backend: Backend,
    logits: Tensor,
    rows: Tensor,
    noise: Tensor,
    how: Distribution,
    seen: Tensor | None = None,
    windows: Tensor | None = None,
) -> Draws:
    """Draw one token for each answer, that of answer i from logits[rows[i]] with the random numbers noise[i].

    A repetition penalty needs `seen`, [answers, any number], with the ids that each has so far. `windows` holds each
    answer's `Window`.
    """
    if how == Distribution(how.temperature) and how.temperature:
        return backend.kernels.draw_tokens(logits, how.temperature, None, rows, noise, windows)
    allowed = logits
    if seen is not None:
        logits, rows = logits[rows], torch.arange(len(rows), device=rows.device)
        allowed = RepetitionPenaltyLogitsProcessor(float(how.repetition_penalty))(seen, logits)
    if banned := tuple(token for token in how.banned if token < logits.shape[1]):
        allowed = allowed.index_fill(1, token_ids(banned, logits.device), -torch.inf)
    if how.temperature:
        candidates = _filter(allowed / how.temperature, how)
    else:
        candidates = torch.full_like(logits, -torch.inf).scatter_(1, allowed.argmax(-1, keepdim=True), 0.0)
    return backend.kernels.draw_tokens(logits, how.temperature or 1.0, candidates, rows, noise, windows)


@lru_cache(16)
def token_ids(ids: tuple[int, ...], device: torch.device) -> Tensor:
    """Return token ids as a tensor on a device. It is cached, because copying it to a GPU waits for the GPU."""
    return torch.tensor(ids, dtype=torch.long, device=device)


def _filter(scores: Tensor, how: Distribution) -> Tensor:
    if how.top_k:
        scores = TopKLogitsWarper(how.top_k)(None, scores)
    if how.top_p < 1:
        scores = nucleus(scores, how.top_p)
    if how.min_p:
        scores = MinPLogitsWarper(how.min_p)(None, scores)
    return scores


def nucleus(scores: Tensor, top_p: float) -> Tensor:
    """Keep the likeliest tokens whose probabilities add up to `top_p`, as transformers does, and mask the others."""
    if scores.device.type != "cpu":
        return TopPLogitsWarper(top_p)(None, scores)
    # torch's sort would take longer than the model's pass. NumPy's is vectorised, but only for the values alone.
    ascending = torch.from_numpy(np.sort(scores.numpy()))
    tails = ascending.softmax(-1).cumsum_(-1)
    counts = torch.searchsorted(tails, tails.new_full((len(tails), 1), 1 - top_p), right=True)  # of the masked
    edges = ascending.gather(1, counts.clamp_(max=scores.shape[1] - 1))
    kept = scores.masked_fill(scores < edges, -torch.inf)
    for row, edge, ties in zip(kept.numpy(), edges.numpy(), counts - torch.searchsorted(ascending, edges), strict=True):
        row[np.flatnonzero(row == edge)[: int(ties)]] = -np.inf
    return kept


def draw_noise(keys: Tensor, positions: Tensor, vocabulary: int) -> Tensor:
    """Return the exponential random numbers for the draws with these keys and positions, along a new last axis.

    They come from SplitMix64 (Steele, Lea and Flood, 2014), used as a counter-based generator.
    """
    count = noise_width(vocabulary)
    counters = positions[..., None] * count + torch.arange(count, device=keys.device)
    bits = keys[..., None] + counters * GAMMA
    bits = (bits ^ _shift(bits, 30)) * FIRST_MIXER
    bits = (bits ^ _shift(bits, 27)) * SECOND_MIXER
    uniform = (_shift(bits, 41).float() + 0.5) / 2**23  # 23 bits are exact in fp32: never 0 or 1
    return -uniform.log()


def _shift(bits: Tensor, by: int) -> Tensor:
    """Shift signed 64-bit integers right as if they were unsigned, for which torch has no arithmetic."""
    return (bits >> by) & ((1 << (64 - by)) - 1)
