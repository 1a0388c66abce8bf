// Attention along the paths of a prefix tree: prefill, decoding and both passes of the update.
#include <string.h>

#include "tiles.h"

#define CHUNK 48  // rows of scores at a time

// The last `queries` nodes of a path, which are the tokens from `token` on. The path is nodes[offset:][:length].
typedef struct { long offset, length, token, queries; } Piece;

// [tokens][heads][size], with any strides but the last.
typedef struct { const bf16 *data; long token_stride, head_stride; } Heads;

typedef struct { const Piece *pieces; const long *nodes; long count; } Lists;

typedef struct {
    Heads query, key, value;
    const Lists *lists;
    long heads, key_heads, size, causal, window;
} Problem;

// One piece under one key head. Its rows are the piece's queries, each under all heads that share that key head.
typedef struct { Piece piece; long key_head, group, rows, keys, padded; Rows key, value; } Task;

static Task task_of(const Problem *p, long number) {
    Piece piece = p->lists->pieces[number / p->key_heads];
    long head = number % p->key_heads, group = p->heads / p->key_heads;
    long unseen = p->window ? MAX(0, piece.length - piece.queries + 1 - p->window) : 0, keys = piece.length - unseen;
    const long *path = p->lists->nodes + piece.offset + unseen;
    Rows key = {p->key.data + head * p->key.head_stride, p->key.token_stride, keys, path};
    Rows value = {p->value.data + head * p->value.head_stride, p->value.token_stride, keys, path};
    return (Task){piece, head, group, piece.queries * group, keys, ROUND_UP(keys, PANEL), key, value};
}

static bf16 *place_of(Heads tensor, const Task *t, long row) {
    long token = t->piece.token + row / t->group, head = t->key_head * t->group + row % t->group;
    return (bf16 *)tensor.data + token * tensor.token_stride + head * tensor.head_stride;
}

static void gather(Heads tensor, const Task *t, long first, long rows, long size, bf16 *to) {
    for (long row = 0; row < rows; row++) memcpy(to + row * size, place_of(tensor, t, first + row), size * sizeof(bf16));
}

static long keys_seen(const Problem *p, const Task *t, long row) {
    return p->causal ? t->keys - t->piece.queries + row / t->group + 1 : t->keys;
}

// Turns a row of scores into weights, and returns the factor that would make them add up to 1.
static float weigh(const Problem *p, const Task *t, long row, float *scores, long span, float scale) {
    long end = keys_seen(p, t, row);
    for (long key = 0; p->window && key < end - p->window; key++) scores[key] = -INFINITY;
    for (long key = end; key < span; key++) scores[key] = -INFINITY;
    floats *vectors = (floats *)scores, most = all(-INFINITY), total = all(0);
    for (long i = 0; i < span / LANES; i++) most = _mm512_max_ps(most, vectors[i]);
    float top = _mm512_reduce_max_ps(most);
    for (long i = 0; i < span / LANES; i++) total += vectors[i] = exponential((vectors[i] - top) * scale);
    return 1 / _mm512_reduce_add_ps(total);
}

static void store_row(const float *from, long count, float factor, bf16 *to) {
    for (long i = 0; i < count; i += LANES) store(to + i, _mm512_load_ps(from + i) * factor);
}

// The output is [tokens][heads][size].
void attend(const Problem *p, bf16 *output, double scale) {
    long size = p->size, steps = size / 2;
    Heads out = {output, p->heads * size, size};
#pragma omp parallel for schedule(dynamic)
    for (long number = 0; number < p->lists->count * p->key_heads; number++) {
        Task t = task_of(p, number);
        long padded = t.padded, chunk = MIN(CHUNK, t.rows);
        pair *keys = scratch(0, padded * size * 2), *values = scratch(1, padded * size * 2);
        bf16 *queries = scratch(2, chunk * size * 2), *weights = scratch(3, chunk * padded * 2);
        float *scores = scratch(4, chunk * padded * 4), *sums = scratch(5, chunk * size * 4), factors[CHUNK];
        pack_along(t.key, size, PANEL, keys);
        pack_across(t.value, size, padded / 2, values);
        for (long first = 0; first < t.rows; first += CHUNK) {
            long rows = MIN(CHUNK, t.rows - first), span = ROUND_UP(keys_seen(p, &t, first + rows - 1), PANEL);
            gather(p->query, &t, first, rows, size, queries);
            multiply((Left){(pair *)queries, steps, 1}, rows, keys, steps, span, steps, scores, span, false);
            for (long row = 0; row < rows; row++) {
                factors[row] = weigh(p, &t, first + row, scores + row * span, span, scale);
                store_row(scores + row * span, span, 1, weights + row * span);
            }
            multiply((Left){(pair *)weights, span / 2, 1}, rows, values, padded / 2, size, span / 2, sums, size, false);
            for (long row = 0; row < rows; row++) store_row(sums + row * size, size, factors[row], place_of(out, &t, first + row));
        }
    }
}

// sums[span][size] += by_key^T by_size, of [rows][span] and [rows][size].
static void add_by_key(const bf16 *by_key, const bf16 *by_size, long rows, long span, long size, float *sums) {
    long steps = (rows + 1) / 2;
    pair *left = scratch(14, steps * PANEL * 4), *right = scratch(15, steps * size * 4);
    pack_across((Rows){by_size, size, rows}, size, steps, right);
    for (long key = 0; key < span; key += PANEL) {
        pack_across((Rows){by_key + key, span, rows}, PANEL, steps, left);
        multiply((Left){left, 1, PANEL}, PANEL, right, steps, size, steps, sums + key * size, size, true);
    }
}

// The weights are computed again. The keys' and values' gradients are added to [nodes][key_heads][size].
void attend_backward(const Problem *p, const bf16 *upstream, bf16 *query_gradient, float *key_gradient, float *value_gradient, double scale) {
    long size = p->size, steps = size / 2;
    Heads above = {upstream, p->heads * size, size}, below = {query_gradient, p->heads * size, size};
#pragma omp parallel for schedule(dynamic) ordered
    for (long number = 0; number < p->lists->count * p->key_heads; number++) {
        Task t = task_of(p, number);
        long padded = t.padded, whole = padded * size;
        pair *keys = scratch(0, whole * 2), *values = scratch(1, whole * 2), *keys_across = scratch(6, whole * 2);
        bf16 *queries = scratch(2, CHUNK * size * 2), *own_upstream = scratch(7, CHUNK * size * 2);
        bf16 *weights = scratch(3, CHUNK * padded * 2), *slopes = scratch(8, CHUNK * padded * 2);
        float *scores = scratch(4, CHUNK * padded * 4), *pulls = scratch(9, CHUNK * padded * 4), *sums = scratch(5, CHUNK * size * 4);
        float *key_sums = memset(scratch(10, whole * 4), 0, whole * 4), *value_sums = memset(scratch(11, whole * 4), 0, whole * 4);
        pack_along(t.key, size, PANEL, keys);
        pack_along(t.value, size, PANEL, values);
        pack_across(t.key, size, padded / 2, keys_across);
        for (long first = 0; first < t.rows; first += CHUNK) {
            long rows = MIN(CHUNK, t.rows - first), span = ROUND_UP(keys_seen(p, &t, first + rows - 1), PANEL);
            gather(p->query, &t, first, rows, size, queries);
            gather(above, &t, first, rows, size, own_upstream);
            multiply((Left){(pair *)queries, steps, 1}, rows, keys, steps, span, steps, scores, span, false);
            multiply((Left){(pair *)own_upstream, steps, 1}, rows, values, steps, span, steps, pulls, span, false);
            for (long row = 0; row < rows; row++) {
                // d score = weight x (pull - the weighted mean of the pulls)
                float factor = weigh(p, &t, first + row, scores + row * span, span, scale);
                floats *weight = (floats *)(scores + row * span), *pull = (floats *)(pulls + row * span), total = all(0);
                for (long i = 0; i < span / LANES; i++) total += weight[i] * pull[i];
                float mean = _mm512_reduce_add_ps(total) * factor, scaled = factor * scale;
                for (long i = 0; i < span / LANES; i++) {
                    store(weights + row * span + i * LANES, weight[i] * factor);
                    store(slopes + row * span + i * LANES, weight[i] * (pull[i] - mean) * scaled);
                }
            }
            multiply((Left){(pair *)slopes, span / 2, 1}, rows, keys_across, padded / 2, size, span / 2, sums, size, false);
            for (long row = 0; row < rows; row++) store_row(sums + row * size, size, 1, place_of(below, &t, first + row));
            add_by_key(slopes, queries, rows, span, size, key_sums);
            add_by_key(weights, own_upstream, rows, span, size, value_sums);
        }
#pragma omp ordered  // so that the sums do not depend on which thread is first
        for (long key = 0; key < t.keys; key++) {
            long place = (t.key.index[key] * p->key_heads + t.key_head) * size;
            for (long i = 0; i < size; i++) key_gradient[place + i] += key_sums[key * size + i];
            for (long i = 0; i < size; i++) value_gradient[place + i] += value_sums[key * size + i];
        }
    }
}
