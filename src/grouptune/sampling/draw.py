"""Logits -> tokens. A draw depends only on its key and position, never on the rest of the batch."""

import hashlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from grouptune.model.native.softmax import weigh_tokens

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


def draw(logits: Tensor, rows: Tensor, keys: Tensor, positions: Tensor, how: Distribution) -> Draws:
    """Answer i draws from logits[rows[i]]: answers that are the same so far share a row."""
    if how == Distribution(how.temperature) and how.temperature and (fast := weigh_tokens(logits, how.temperature)):
        weights, normalisers, entropies = fast
        tokens = _race(weights, rows, keys, positions)
        return Draws(tokens, logits[rows, tokens] / how.temperature - normalisers[rows], entropies[rows])
    logprobs = (logits if how.temperature in (0, 1) else logits / how.temperature).log_softmax(-1)
    probs = logprobs.exp()
    entropies = -(probs * logprobs).nansum(-1)
    allowed = logprobs
    if banned := [token for token in how.banned if token < logprobs.shape[1]]:
        allowed = logprobs.clone()
        for token in banned:  # one by one: a list would be copied from the host, which a CUDA graph cannot do
            allowed[:, token].fill_(-torch.inf)
        allowed = allowed.log_softmax(-1)
    if how.temperature == 0:
        tokens = allowed.argmax(-1)[rows]
    else:
        filtered = _filter(allowed, how)
        tokens = _race(probs if filtered is logprobs else filtered.exp(), rows, keys, positions)
    return Draws(tokens, logprobs[rows, tokens], entropies[rows])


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
