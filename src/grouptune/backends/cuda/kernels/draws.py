"""Draws tokens as `reference/draws.py` does, in two kernels that read the logits once."""

import triton
import triton.language as tl

from grouptune.backends.reference import draws as reference

LOWEST = tl.constexpr(-1e30)  # stands for the logit of a token that cannot be drawn
SLIVER = tl.constexpr(reference.SLIVER)


@triton.jit(do_not_specialize=["stride"])
def sum_buckets(
    logits: tl.tensor,  # [rows, VOCABULARY], with any stride between rows
    stride: tl.tensor,
    sums: tl.tensor,  # [rows, 3, BUCKETS]: the highest score, and relative to it the sums of weight and weight x score
    temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    BUCKETS: tl.constexpr,
    BUCKET: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Sum the softmax weights in a few buckets of one row's logits, from which `race` then draws a bucket."""
    row, buckets = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    tokens = buckets[:, None] * BUCKET + tl.arange(0, BUCKET)[None, :]
    scores = _scores(logits + row * stride, tokens, temperature, VOCABULARY)
    highest = tl.max(scores, 1)
    below = scores - highest[:, None]
    weights, target, inside = tl.exp(below), sums + row * (3 * BUCKETS) + buckets, buckets < BUCKETS
    tl.store(target, highest, inside)
    tl.store(target + BUCKETS, tl.sum(weights, 1), inside)
    tl.store(target + 2 * BUCKETS, tl.sum(weights * below, 1), inside)


@triton.jit(do_not_specialize=["stride", "candidate_stride"], do_not_specialize_on_alignment=["noise", "rows"])
def race(
    logits: tl.tensor,
    stride: tl.tensor,
    sums: tl.tensor,
    temperature: tl.tensor,
    candidates: tl.tensor,  # the scores to draw from, with their own stride, sums and temperature
    candidate_stride: tl.tensor,
    candidate_sums: tl.tensor,
    candidate_temperature: tl.tensor,
    rows: tl.tensor,  # [answers]
    noise: tl.tensor,  # [answers, BUCKET + BUCKETS]
    windows: tl.tensor,  # [answers, 2] or None. Each is overwritten with the window of the next draw
    tokens: tl.tensor,  # [answers], like the next two
    logprobs: tl.tensor,
    entropies: tl.tensor,
    VOCABULARY: tl.constexpr,
    BUCKETS: tl.constexpr,
    BUCKET: tl.constexpr,
    WIDTH: tl.constexpr,  # the power of two that holds the buckets
) -> None:
    """Draw one answer's token, first its bucket and then a token in it, and write its log-prob and entropy."""
    answer, buckets, members = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, BUCKET)
    row, own_noise = tl.load(rows + answer), noise + answer * (BUCKET + BUCKETS)
    highest, weights, _ = _bucket_weights(candidate_sums + row * (3 * BUCKETS), buckets, BUCKETS)
    low, high = -1.0, 2.0
    if windows is not None:
        low, high = tl.load(windows + 2 * answer), tl.load(windows + 2 * answer + 1)
    bucket_noise = tl.load(own_noise + BUCKET + buckets, buckets < BUCKETS, 1.0)
    bucket, low, high = _winner(weights, bucket_noise, buckets, low, high)
    scores = _scores(candidates + row * candidate_stride, bucket * BUCKET + members, candidate_temperature, VOCABULARY)
    member, low, high = _winner(tl.exp(scores - highest), tl.load(own_noise + members), members, low, high)
    # With NaNs any index may win, and it must be valid.
    token = tl.minimum(tl.maximum(bucket * BUCKET + member, 0), VOCABULARY - 1)
    if windows is not None:
        tl.store(windows + 2 * answer, low)
        tl.store(windows + 2 * answer + 1, high)

    highest, weights, weighted = _bucket_weights(sums + row * (3 * BUCKETS), buckets, BUCKETS)
    total = tl.sum(weights)
    tl.store(tokens + answer, token)
    tl.store(logprobs + answer, tl.load(logits + row * stride + token) / temperature - highest - tl.log(total))
    tl.store(entropies + answer, tl.log(total) - tl.sum(weighted) / total)


@triton.jit
def _winner(
    weights: tl.tensor, noise: tl.tensor, indices: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Draw an index from the weight that lies in a window, and rescale the window to the winner's share."""
    ends, total = tl.cumsum(weights, 0), tl.sum(weights)
    starts, low, high = ends - weights, low * total, high * total
    index = tl.argmax((weights - tl.maximum(low - starts, 0.0) - tl.maximum(ends - high, 0.0)) / noise, 0)
    start, weight = tl.sum(tl.where(indices == index, starts, 0.0)), tl.sum(tl.where(indices == index, weights, 0.0))
    low = tl.minimum(tl.maximum((low - start) / weight, -1.0), 1 - SLIVER)
    return index, low, tl.minimum(tl.maximum((high - start) / weight, SLIVER), 2.0)


@triton.jit
def _scores(logits: tl.tensor, tokens: tl.tensor, temperature: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    scores = tl.load(logits + tokens, tokens < VOCABULARY, -float("inf")) / temperature
    return tl.where(scores < LOWEST, LOWEST, scores)  # unlike a maximum, this keeps a NaN


@triton.jit
def _bucket_weights(
    sums: tl.tensor, buckets: tl.tensor, BUCKETS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a row's highest score and, relative to it, each bucket's sum of weights and of weight x score."""
    inside = buckets < BUCKETS
    own_highest = tl.load(sums + buckets, inside, LOWEST)
    highest = tl.max(own_highest)
    factor = tl.exp(own_highest - highest)
    weights = tl.load(sums + BUCKETS + buckets, inside, 0.0) * factor
    return (
        highest,
        weights,
        tl.load(sums + 2 * BUCKETS + buckets, inside, 0.0) * factor + weights * (own_highest - highest),
    )
