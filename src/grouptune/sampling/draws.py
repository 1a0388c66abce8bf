"""Logits -> tokens. A draw depends only on its key and position, never on the rest of the batch."""

import hashlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from grouptune.backends.protocol import Backend

BUCKET = 256


@dataclass(frozen=True)
class Distribution:
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    banned: tuple[int, ...] = ()  # like the filters, this leaves the recorded log-probs as they are


@dataclass(frozen=True)
class Draws:
    """[answers] each. Log-probs and entropies are after the temperature and before any filter."""

    tokens: Tensor
    logprobs: Tensor
    entropies: Tensor


def random_key(*parts: int | str) -> int:
    """A signed 64-bit key, such as for (seed, step, row, sample)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


def draw(backend: Backend, logits: Tensor, rows: Tensor, keys: Tensor, positions: Tensor, how: Distribution) -> Draws:
    """Answer i draws from logits[rows[i]]: answers that are the same so far share a row."""
    temperature = how.temperature or 1.0
    weights, normalisers, entropies = backend.weigh_tokens(logits, temperature)
    if how.temperature == 0:
        tokens = _without(how.banned, logits).argmax(-1)[rows]
    elif how == Distribution(temperature):
        tokens = _race(weights, rows, keys, positions)
    else:
        allowed = _filter(_without(how.banned, logits) / temperature, how)
        tokens = _race(backend.weigh_tokens(allowed, 1.0)[0], rows, keys, positions)
    return Draws(tokens, logits[rows, tokens] / temperature - normalisers[rows], entropies[rows])


def _without(banned: tuple[int, ...], logits: Tensor) -> Tensor:
    columns = [token for token in banned if token < logits.shape[1]]
    return logits.index_fill(1, torch.tensor(columns, device=logits.device), -torch.inf) if columns else logits


def _filter(scores: Tensor, how: Distribution) -> Tensor:
    if how.top_k:
        scores = TopKLogitsWarper(how.top_k)(None, scores)
    if how.top_p < 1:
        scores = TopPLogitsWarper(how.top_p)(None, scores)
    if how.min_p:
        scores = MinPLogitsWarper(how.min_p)(None, scores)
    return scores


def _race(weights: Tensor, rows: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
    """argmax(weight / exponential noise) is an exact draw: first of a bucket, then of a token in it.

    Two rounds need a few hundred random numbers instead of one for each token. Unlike a search of
    the cumulative sum, rounding changes the result only when the two best are nearly tied.
    """
    if spare := -weights.shape[1] % BUCKET:
        weights = F.pad(weights, (0, spare))
    buckets = weights.unflatten(1, (-1, BUCKET))  # [rows, buckets, BUCKET]
    noise = _exponential(keys, positions, BUCKET + buckets.shape[1])
    bucket = (buckets.sum(-1)[rows] / noise[:, BUCKET:]).argmax(-1)
    return bucket * BUCKET + (buckets[rows, bucket] / noise[:, :BUCKET]).argmax(-1)


def _exponential(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """[answers, count], from SplitMix64 (Steele, Lea and Flood, 2014) used as a counter-based generator."""
    counters = positions[:, None] * count + torch.arange(count, device=keys.device)
    bits = keys[:, None] + counters * _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _shift(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift(bits, 27)) * _signed(0x94D049BB133111EB)
    uniform = (_shift(bits, 41).float() + 0.5) / 2**23  # 23 bits are exact in fp32: never 0 or 1
    return -uniform.log()


def _shift(bits: Tensor, by: int) -> Tensor:
    """A logical right shift: torch has no arithmetic on unsigned 64-bit integers."""
    return (bits >> by) & ((1 << (64 - by)) - 1)


def _signed(constant: int) -> int:
    return constant - 2**64
