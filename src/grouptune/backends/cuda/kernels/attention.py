"""Implements FlashAttention (Dao, 2023, arXiv:2307.08691) on a prefix tree.

The query heads that share a key head are folded into the rows: row r is head r % RATIO of query r // RATIO. So a key is
read once for all of them, at any ratio. `tables.py` lays out `tiles`, `blocks`, `keys` and `spans`. Scores are kept in
units of log 2, and so are the normalisers.
"""

import triton
import triton.language as tl

from grouptune.backends.cuda.kernels.addresses import resolve

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # a finite maximum for a row that has seen no key, so that it gives no NaN


@triton.jit(do_not_specialize=["window", "split_rows"])
def attend(
    query: tl.tensor,  # [queries, heads, SIZE]
    key: tl.tensor,  # [nodes, KEY_HEADS, SIZE]
    value: tl.tensor,  # [nodes, KEY_HEADS, VALUE_SIZE]
    sinks: tl.tensor,  # [heads], or None
    output: tl.tensor,  # [splits, queries, heads, VALUE_SIZE]
    normalisers: tl.tensor,  # [splits, queries, heads]
    tiles: tl.tensor,
    blocks: tl.tensor,
    keys: tl.tensor,
    query_depths: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    split_rows: tl.tensor,  # queries x heads
    KEY_HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # the power of two that holds both sizes
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute attention for one tile of query rows and one key head, over one split of the tile's keys."""
    tile, head, split = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row, end_row = tl.load(tile), tl.load(tile + 1)
    if first_row < end_row:
        dtype = query.dtype.element_ty
        key_rows, value_rows = resolve(key, dtype), resolve(value, dtype)
        block_list, listing = resolve(blocks, tl.int32), resolve(keys, tl.int32)
        rows = first_row + tl.arange(0, ROWS)
        is_row, queries, places = rows < end_row, rows // RATIO, _places(rows, head, KEY_HEADS, RATIO)
        q = _load_rows(query, places, is_row, SIZE, WIDTH)
        depths = tl.load(query_depths + queries, is_row, 0)

        highest, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
        if sinks is not None:  # a sink is a score without a value, and only the first split counts it
            highest = tl.load(sinks + head * RATIO + rows % RATIO).to(tl.float32) * LOG2_E
            total += (split == 0).to(tl.float32)
        mixed = tl.zeros([ROWS, WIDTH], tl.float32)
        start, end = tl.load(tile + 2), tl.load(tile + 3)
        share = tl.cdiv(end - start, tl.num_programs(2))
        for index in range(start + split * share, tl.minimum(end, start + (split + 1) * share)):
            entries = listing + tl.load(block_list + index) * (4 * BLOCK) + tl.arange(0, BLOCK)
            nodes = tl.load(entries).to(tl.int64) * KEY_HEADS + head
            k, v = (
                _load_rows(key_rows, nodes, None, SIZE, WIDTH),
                _load_rows(value_rows, nodes, None, VALUE_SIZE, WIDTH),
            )
            scores, _ = _scores(_dot(q, tl.trans(k)), scale, softcap)
            is_seen = _sees(queries[:, None], depths[:, None], entries[None, :], window, BLOCK)
            scores = tl.where(is_seen, scores, -float("inf"))
            raised = tl.maximum(highest, tl.max(scores, 1))
            weights, kept = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
            total = total * kept + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(dtype), v, mixed * kept[:, None], input_precision="ieee")
            highest = raised

        places += split.to(tl.int64) * split_rows
        divisor = tl.where(total == 0, 1.0, total)
        _store_rows(output, places, is_row, mixed / divisor[:, None], VALUE_SIZE, WIDTH)
        tl.store(normalisers + places, tl.where(total == 0, LOWEST, highest + tl.log2(divisor)), is_row)


@triton.jit(do_not_specialize=["splits", "split_rows"])
def merge_splits(
    parts: tl.tensor,  # [splits, rows, VALUE_SIZE]
    normalisers: tl.tensor,  # [splits, rows]
    output: tl.tensor,  # [rows, VALUE_SIZE]
    splits: tl.tensor,
    split_rows: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Combine the outputs of attention's splits, each weighted by its share of the softmax."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row = rows < split_rows
    highest, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for split in range(splits):
        places = split * split_rows + rows
        normaliser = tl.load(normalisers + places, is_row, 0.0)
        raised = tl.maximum(highest, normaliser)
        weight, kept = tl.exp2(normaliser - raised), tl.exp2(highest - raised)
        mixed = mixed * kept[:, None] + _load_rows(parts, places, is_row, VALUE_SIZE, WIDTH) * weight[:, None]
        total, highest = total * kept + weight, raised
    _store_rows(output, rows, is_row, mixed / total[:, None], VALUE_SIZE, WIDTH)


@triton.jit(do_not_specialize=["window"])
def query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    normalisers: tl.tensor,
    upstream: tl.tensor,
    query_grad: tl.tensor,
    deltas: tl.tensor,  # [queries, heads]: written here, as the sum of upstream x output
    tiles: tl.tensor,
    blocks: tl.tensor,
    keys: tl.tensor,
    query_depths: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    KEY_HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute the queries' gradient for one tile of rows and one key head."""
    tile, head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    rows = tl.load(tile) + tl.arange(0, ROWS)
    is_row, queries, places = rows < tl.load(tile + 1), rows // RATIO, _places(rows, head, KEY_HEADS, RATIO)
    q, do = _load_rows(query, places, is_row, SIZE, WIDTH), _load_rows(upstream, places, is_row, VALUE_SIZE, WIDTH)
    delta = tl.sum(do.to(tl.float32) * _load_rows(output, places, is_row, VALUE_SIZE, WIDTH).to(tl.float32), 1)
    tl.store(deltas + places, delta, is_row)
    depths, normaliser = tl.load(query_depths + queries, is_row, 0), tl.load(normalisers + places, is_row, -LOWEST)

    dq = tl.zeros([ROWS, WIDTH], tl.float32)
    for index in range(tl.load(tile + 2), tl.load(tile + 3)):
        entries = keys + tl.load(blocks + index) * (4 * BLOCK) + tl.arange(0, BLOCK)
        nodes = tl.load(entries).to(tl.int64) * KEY_HEADS + head
        k, v = _load_rows(key, nodes, None, SIZE, WIDTH), _load_rows(value, nodes, None, VALUE_SIZE, WIDTH)
        scores, slope = _scores(_dot(q, tl.trans(k)), scale, softcap)
        is_seen = _sees(queries[:, None], depths[:, None], entries[None, :], window, BLOCK)
        weights = tl.exp2(tl.where(is_seen, scores - normaliser[:, None], -float("inf")))
        ds = weights * (_dot(do, tl.trans(v)) - delta[:, None]) * slope
        dq = tl.dot(ds.to(k.dtype), k, dq, input_precision="ieee")
    _store_rows(query_grad, places, is_row, dq * scale, SIZE, WIDTH)


@triton.jit(do_not_specialize=["window"])
def key_gradients(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    normalisers: tl.tensor,
    upstream: tl.tensor,
    deltas: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    spans: tl.tensor,
    keys: tl.tensor,
    query_depths: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    KEY_HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute the keys' and values' gradients for one block of keys and one key head, which no other program writes."""
    block, head = tl.program_id(0), tl.program_id(1)
    entries = keys + block * (4 * BLOCK) + tl.arange(0, BLOCK)
    nodes, is_key = tl.load(entries).to(tl.int64) * KEY_HEADS + head, tl.load(entries + 3 * BLOCK) > 0
    k, v = _load_rows(key, nodes, None, SIZE, WIDTH), _load_rows(value, nodes, None, VALUE_SIZE, WIDTH)

    dk, dv = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    end_row = tl.load(spans + 2 * block + 1)
    for first_row in range(tl.load(spans + 2 * block), end_row, ROWS):
        rows = first_row + tl.arange(0, ROWS)
        is_row, queries, places = rows < end_row, rows // RATIO, _places(rows, head, KEY_HEADS, RATIO)
        q, do = _load_rows(query, places, is_row, SIZE, WIDTH), _load_rows(upstream, places, is_row, VALUE_SIZE, WIDTH)
        depths, normaliser = tl.load(query_depths + queries, is_row, 0), tl.load(normalisers + places, is_row, -LOWEST)
        scores, slope = _scores(_dot(k, tl.trans(q)), scale, softcap)  # [BLOCK, ROWS]
        is_seen = _sees(queries[None, :], depths[None, :], entries[:, None], window, BLOCK)
        weights = tl.exp2(tl.where(is_seen, scores - normaliser[None, :], -float("inf")))
        dv = tl.dot(weights.to(v.dtype), do, dv, input_precision="ieee")
        ds = weights * (_dot(v, tl.trans(do)) - tl.load(deltas + places, is_row, 0.0)[None, :]) * slope
        dk = tl.dot(ds.to(k.dtype), q, dk, input_precision="ieee")
    _store_rows(key_grad, nodes, is_key, dk * scale, SIZE, WIDTH)
    _store_rows(value_grad, nodes, is_key, dv, VALUE_SIZE, WIDTH)


@triton.jit
def _sees(
    queries: tl.tensor, depths: tl.tensor, entries: tl.tensor, window: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    distance = depths - tl.load(entries + BLOCK)
    is_seen = (distance >= 0) & (queries >= tl.load(entries + 2 * BLOCK)) & (queries < tl.load(entries + 3 * BLOCK))
    if window is not None:
        is_seen &= distance < window
    return is_seen


@triton.jit
def _scores(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Scale and cap the products of queries and keys, and return those scores and the cap's derivative."""
    if softcap is None:
        scores, slope = products * (scale * LOG2_E), 1.0
    else:
        tanh = 1 - 2 / (tl.exp2(tl.minimum(products * (2 * LOG2_E * scale / softcap), 60.0)) + 1)
        scores, slope = tanh * (softcap * LOG2_E), 1 - tanh * tanh
    return scores, slope


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="ieee")  # Triton would round fp32 to TF32


@triton.jit
def _places(rows: tl.tensor, head: tl.tensor, KEY_HEADS: tl.constexpr, RATIO: tl.constexpr) -> tl.tensor:
    """Return the index in [queries x heads] of each row of a tile, whose rows mix queries and their heads."""
    return ((rows // RATIO).to(tl.int64) * KEY_HEADS + head) * RATIO + rows % RATIO


@triton.jit
def _load_rows(
    source: tl.tensor, places: tl.tensor, is_row: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, WIDTH)[None, :]
    inside = columns < SIZE
    if is_row is not None:
        inside &= is_row[:, None]
    return tl.load(source + places[:, None] * SIZE + columns, inside, 0.0)


@triton.jit
def _store_rows(
    target: tl.tensor, places: tl.tensor, is_row: tl.tensor, values: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(target + places[:, None] * SIZE + columns, values, is_row[:, None] & (columns < SIZE))
