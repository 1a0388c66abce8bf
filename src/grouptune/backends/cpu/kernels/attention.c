// Attention along the paths of a prefix tree, with no mask and no gathered copy of the keys.
//
// Queries and outputs are [tokens][heads][size], and keys and values [nodes][key_heads][size]. Keys are taken in blocks
// with a running softmax, and the backward pass computes the weights again (FlashAttention: Dao et al., 2022).
#include <sched.h>
#include <stdatomic.h>

#include "threads.h"
#include "tiles.h"

#define KEY_BLOCK 128
#define ROW_BLOCK 96
#define SCORE_STRIDE (KEY_BLOCK + 16)  // no power of two, or a column's values would compete for a few cache sets
#define VALUE_CHUNK 64  // the columns of a head whose sums stay in registers while decoding
#define NO_SCORE -1e30f  // finite, so that a row that has seen no key yet gives no NaN

// A run of queries on one path, nodes[offset:][:length]. They are its last `queries` nodes, and start at row `token`.
typedef struct { long offset, length, token, queries; } Piece;

typedef struct {
    const element *query, *key, *value;
    element *output;
    float *normalisers;  // [tokens][heads]: the log of each softmax's divisor
    const Piece *pieces;
    const long *nodes;
    long piece_count, heads, key_heads, size, is_causal, window;  // a window of 0 has no limit
    float scale;
    const element *upstream;
    element *query_gradient;
    float *key_gradient, *value_gradient;
    atomic_long next_task, next_decode_task, *next_to_add;  // the last: for each key head, whose turn it is to add gradients
} Attention;

// A thread's unit of work: one piece and some key heads. It has a row for each query and each of their `heads` query heads.
typedef struct { Piece piece; long number, key_head, heads, rows, keys; Rows key, value; } Task;

// Takes the next task from `counter`, with up to `span` key heads. Returns false when there are no more.
static bool take_task(const Attention *a, atomic_long *counter, long span, Task *task) {
    long number = atomic_fetch_add(counter, 1), parts = CEIL_DIV(a->key_heads, span), head = number % parts * span;
    if (number >= a->piece_count * parts) return false;
    Piece piece = a->pieces[number / parts];
    long unseen = a->window ? MAX(0, piece.length - piece.queries + 1 - a->window) : 0, keys = piece.length - unseen;
    long heads = MIN(span, a->key_heads - head) * (a->heads / a->key_heads);
    Rows key = {a->key + head * a->size, a->key_heads * a->size, keys, a->nodes + piece.offset + unseen}, value = key;
    value.data = a->value + head * a->size;
    *task = (Task){piece, number / parts, head, heads, piece.queries * heads, keys, key, value};
    return true;
}

// Returns the most rows and the most keys of any task, which decide the size of a thread's buffers.
static Task largest_task(const Attention *a) {
    Task most = {.rows = a->heads};
    for (long i = 0; i < a->piece_count; i++) {
        most.rows = MAX(most.rows, a->pieces[i].queries * (a->heads / a->key_heads));
        most.keys = MAX(most.keys, a->pieces[i].length);
    }
    return most;
}

// Returns the index of a task's row in [tokens][heads].
INLINE long head_of(const Attention *a, const Task *t, long row) {
    return (t->piece.token + row / t->heads) * a->heads + t->key_head * (a->heads / a->key_heads) + row % t->heads;
}

INLINE Range keys_seen(const Attention *a, const Task *t, long row) {
    long end = a->is_causal ? t->keys - t->piece.queries + row / t->heads + 1 : t->keys;
    return (Range){a->window ? MAX(0, end - a->window) : 0, end};
}

// Returns how many keys of the block at `start` must be scored for these rows, or 0 or less if they see none.
INLINE long span_of(const Attention *a, const Task *t, long first_row, long rows, long start) {
    if (keys_seen(a, t, first_row).start >= start + KEY_BLOCK) return 0;
    return MIN(KEY_BLOCK, keys_seen(a, t, first_row + rows - 1).end - start);
}

INLINE Rows block_of(Rows rows, long start) { return (Rows){rows.data, rows.stride, MIN(KEY_BLOCK, rows.count - start), rows.index + start}; }

// Copies a task's rows of [tokens][heads][size] together, each padded to whole words.
static Left gather_rows(const Attention *a, const Task *t, const element *tensor, element *to) {
    long stride = ROUND_UP(a->size, PER_WORD);
    for (long row = 0; row < t->rows; row++) {
        to[row * stride + stride - 1] = 0;
        memcpy(to + row * stride, tensor + head_of(a, t, row) * a->size, a->size * sizeof(element));
    }
    return (Left){to, stride, PER_WORD};
}

// Masks the scores that a row may not see among the `span` keys from `start` on, and the padding of the last vector.
INLINE void mask_row(Range seen, long start, long span, float *scores) {
    for (long key = 0; key < MIN(span, seen.start - start); key++) scores[key] = -INFINITY;
    for (long key = MAX(0, MIN(span, seen.end - start)); key < ROUND_UP(span, LANES); key++) scores[key] = -INFINITY;
}

INLINE float row_max(const float *scores, long count) {
    floats most = splat(NO_SCORE);
    for (long i = 0; i < count; i += LANES) most = maximum(most, *(const floats *)(scores + i));
    return lane_max(most);
}

typedef struct { float top, total; } Softmax;

// A thread's memory for the forward pass.
typedef struct { element *queries, *weights; word *keys, *values; float *scores, *sums; Softmax *softmax; } Buffers;

static void finish_row(const Attention *a, const Task *t, long row, const float *sums, Softmax softmax) {
    long head = head_of(a, t, row);
    FOR_VECTORS(i, n, a->size) store(a->output + head * a->size + i, *(const floats *)(sums + i) * (1 / softmax.total), n);
    a->normalisers[head] = softmax.top * a->scale + logf(softmax.total);
}

// sums[:vectors] += the weighted values of the keys `start` to `end`, from `column` on.
INLINE void add_values(int vectors, long n, Rows value, long column, const float *weights, long start, long end, float *sums) {
    floats own[VALUE_CHUNK / LANES];
    UNROLLED for (int v = 0; v < vectors; v++) own[v] = *(floats *)(sums + column + v * LANES);
    for (long key = start; key < end; key++) {
        const element *row = value.data + value.stride * value.index[key] + column;
        UNROLLED for (int v = 0; v < vectors; v++) own[v] += load(row + v * LANES, n) * weights[key];
    }
    UNROLLED for (int v = 0; v < vectors; v++) *(floats *)(sums + column + v * LANES) = own[v];
}

// Attends for a task with one query, as in decoding. Packing would cost more than it saves, so keys and values are read in
// place. All heads use a few nodes at a time, and a prompt that the previous task has read is still in the CPU's cache.
static void attend_one_query(const Attention *a, const Task *t, float *scores, float *sums, Softmax *softmax) {
    long size = a->size, unit = LANES * PER_WORD, whole = size / unit * unit, stride = ROUND_UP(t->keys, LANES), width = ROUND_UP(size, PANEL);
    long group = a->heads / a->key_heads;
    const element *queries = a->query + head_of(a, t, 0) * size;
    for (long start = 0; start < t->keys; start += LANES) {
        const element *keys[LANES];
        UNROLLED for (int k = 0; k < LANES; k++) keys[k] = row_of(t->key, MIN(start + k, t->keys - 1));
        for (long row = 0, column = 0; row < t->rows; column += size) {
            for (long key = start; key < MIN(start + LANES, t->keys); key++) {  // the weights have pushed them out of the cache
                if (key + LANES < t->keys) prefetch_bytes(row_of(t->key, key + LANES) + column, size * sizeof(element));
                prefetch_bytes(row_of(t->value, key) + column, size * sizeof(element));
            }
            for (long end = row + group; row < end; row++) {
                const element *query = queries + row * size;
                long rest = (size - whole) * sizeof(element);
                floats dots[LANES];
                UNROLLED for (int k = 0; k < LANES; k++) dots[k] = splat(0);
                for (long i = 0; i < whole; i += unit)
                    UNROLLED for (int k = 0; k < LANES; k++) dots[k] = add_products(dots[k], *(const words *)(query + i), *(const words *)(keys[k] + column + i));
                if (rest)
                    UNROLLED for (int k = 0; k < LANES; k++) dots[k] = add_products(dots[k], load_bytes(query + whole, rest), load_bytes(keys[k] + column + whole, rest));
                *(floats *)(scores + row * stride + start) = row_sums(dots);
            }
        }
    }
    for (long row = 0; row < t->rows; row++) {
        float *own = scores + row * stride;
        mask_row((Range){0, t->keys}, 0, t->keys, own);
        float top = row_max(own, t->keys);
        floats total = splat(0);
        for (long i = 0; i < t->keys; i += LANES) total += *(floats *)(own + i) = exponential((*(floats *)(own + i) - top) * a->scale);
        softmax[row] = (Softmax){top, lane_sum(total)};
    }
    for (long start = 0; start < t->keys; start += LANES) {
        Rows value = t->value;
        for (long row = 0, end = MIN(start + LANES, t->keys); row < t->rows; value.data += size)
            for (long last = row + group; row < last; row++) {
                long column = 0;
                for (; column + VALUE_CHUNK <= size; column += VALUE_CHUNK)
                    add_values(VALUE_CHUNK / LANES, LANES, value, column, scores + row * stride, start, end, sums + row * width);
                FOR_VECTORS(i, n, size - column) add_values(1, n, value, column + i, scores + row * stride, start, end, sums + row * width);
            }
    }
}

// Attends for a task with several queries. The keys are packed a block at a time, and each row has a running softmax.
static void attend_in_blocks(const Attention *a, const Task *t, const Buffers *b) {
    long size = a->size, steps = STEPS(size), width = ROUND_UP(size, PANEL);
    Left query = gather_rows(a, t, a->query, b->queries);
    for (long row = 0; row < t->rows; row++) b->softmax[row] = (Softmax){NO_SCORE, 0};
    for (long start = 0; start < t->keys; start += KEY_BLOCK) {
        Rows block = block_of(t->value, start);
        pack_transposed(block_of(t->key, start), size, b->keys);
        pack_rows(block, size, PANEL, b->values);
        for (long first = 0; first < t->rows; first += ROW_BLOCK) {
            long rows = MIN(ROW_BLOCK, t->rows - first), span = span_of(a, t, first, rows, start);
            if (span <= 0) continue;
            multiply(rows_from(query, first), rows, b->keys, steps, ROUND_UP(span, LANES), steps, b->scores, SCORE_STRIDE, false);
            for (long row = 0; row < rows; row++) {
                float *scores = b->scores + row * SCORE_STRIDE, *sums = b->sums + (first + row) * width, scale = a->scale;
                element *weights = b->weights + row * SCORE_STRIDE;
                Softmax *running = b->softmax + first + row;
                mask_row(keys_seen(a, t, first + row), start, span, scores);
                float block_top = row_max(scores, span), top = MAX(running->top, block_top);
                floats total = splat(0), decay = exponential(splat((running->top - top) * scale));
                for (long i = 0; i < span; i += LANES) {
                    floats weight = exponential((*(floats *)(scores + i) - top) * scale);
                    store(weights + i, weight, LANES);
                    total += weight;
                }
                for (long i = 0; i < size; i += LANES) *(floats *)(sums + i) *= decay;
                *running = (Softmax){top, running->total * decay[0] + lane_sum(total)};
            }
            multiply((Left){b->weights, SCORE_STRIDE, PER_WORD}, rows, b->values, STEPS(block.count), width, STEPS(span), b->sums + first * width, width, true);
        }
    }
}

static void forward(void *job, Thread *thread) {
    Attention *a = job;
    Task t = largest_task(a);
    long steps = STEPS(a->size), width = ROUND_UP(a->size, PANEL);
    Buffers b;
    b.queries = scratch(thread, t.rows * steps * sizeof(word));
    b.keys = scratch(thread, KEY_BLOCK * steps * sizeof(word));
    b.values = scratch(thread, KEY_BLOCK * width * sizeof(element));
    b.scores = scratch(thread, MAX(ROW_BLOCK * SCORE_STRIDE, a->heads * ROUND_UP(t.keys, LANES)) * sizeof(float));
    b.weights = BF16 ? scratch(thread, ROW_BLOCK * SCORE_STRIDE * sizeof(element)) : (void *)b.scores;
    b.sums = scratch(thread, t.rows * width * sizeof(float));
    b.softmax = scratch(thread, t.rows * sizeof(Softmax));

    // A node's key heads lie together. Decoding is bound by memory, so one thread takes them all if there are rows enough.
    long decode_span = MAX(1, MIN(a->key_heads, a->piece_count * a->key_heads / (2 * thread->count)));
    for (int is_decoding = 0; is_decoding < 2; is_decoding++)
        while (take_task(a, is_decoding ? &a->next_decode_task : &a->next_task, is_decoding ? decode_span : 1, &t)) {
            if ((t.piece.queries == 1) != is_decoding) continue;
            memset(b.sums, 0, t.rows * width * sizeof(float));
            if (is_decoding) attend_one_query(a, &t, b.scores, b.sums, b.softmax);
            else attend_in_blocks(a, &t, &b);
            for (long row = 0; row < t.rows; row++) finish_row(a, &t, row, b.sums + row * width, b.softmax[row]);
        }
}

// Returns the transpose of [rows][span] as a left operand. In bf16 a word must pair two rows, which takes a copy.
static Left transposed(const element *by_key, long rows, long span, word *copy) {
    if (BF16) pack_rows((Rows){by_key, SCORE_STRIDE, rows}, span, SCORE_STRIDE, copy);
    return (Left){BF16 ? (const element *)copy : by_key, PER_WORD, SCORE_STRIDE * PER_WORD};
}

// Adds a task's key and value gradients to its nodes. Pieces share nodes, so they take turns in a fixed order, and the
// rounding does not depend on which thread is first.
static void add_in_order(Attention *a, const Task *t, const float *key_sums, const float *value_sums, long width) {
    while (atomic_load(a->next_to_add + t->key_head) != t->number) sched_yield();
    for (long key = 0; key < t->keys; key++) {
        long place = (t->key.index[key] * a->key_heads + t->key_head) * a->size;
        for (long i = 0; i < a->size; i++) a->key_gradient[place + i] += key_sums[key * width + i];
        for (long i = 0; i < a->size; i++) a->value_gradient[place + i] += value_sums[key * width + i];
    }
    atomic_store(a->next_to_add + t->key_head, t->number + 1);
}

static void backward(void *job, Thread *thread) {
    Attention *a = job;
    Task t = largest_task(a);
    long size = a->size, steps = STEPS(size), width = ROUND_UP(size, PANEL);
    long row_bytes = t.rows * steps * sizeof(word), packed_bytes = STEPS(t.rows) * width * sizeof(word);
    long block_bytes = KEY_BLOCK * width * sizeof(element), score_count = ROW_BLOCK * SCORE_STRIDE;
    element *query_rows = scratch(thread, row_bytes), *upstream_rows = scratch(thread, row_bytes);
    word *packed_queries = scratch(thread, packed_bytes), *packed_upstream = scratch(thread, packed_bytes);
    word *keys = scratch(thread, block_bytes), *values = scratch(thread, block_bytes), *key_rows = scratch(thread, block_bytes);
    float *scores = scratch(thread, score_count * sizeof(float)), *weight_gradients = scratch(thread, score_count * sizeof(float));
    element *weights = BF16 ? scratch(thread, score_count * sizeof(element)) : (void *)scores;
    element *score_gradients = BF16 ? scratch(thread, score_count * sizeof(element)) : (void *)weight_gradients;
    word *copy = scratch(thread, BF16 * score_count * sizeof(element));
    float *means = scratch(thread, t.rows * sizeof(float)), *query_sums = scratch(thread, t.rows * width * sizeof(float));
    float *key_sums = scratch(thread, t.keys * width * sizeof(float)), *value_sums = scratch(thread, t.keys * width * sizeof(float));

    while (take_task(a, &a->next_task, 1, &t)) {
        Left query = gather_rows(a, &t, a->query, query_rows), upstream = gather_rows(a, &t, a->upstream, upstream_rows);
        pack_rows((Rows){query.data, query.row_stride, t.rows}, size, PANEL, packed_queries);
        pack_rows((Rows){upstream.data, upstream.row_stride, t.rows}, size, PANEL, packed_upstream);
        // d score = weight x (d weight - the weighted mean of all d weights), and that mean is upstream . output.
        for (long row = 0; row < t.rows; row++) {
            floats dot = splat(0);
            long place = head_of(a, &t, row) * size;
            FOR_VECTORS(i, n, size) dot += load(a->upstream + place + i, n) * load(a->output + place + i, n);
            means[row] = lane_sum(dot);
        }
        memset(query_sums, 0, t.rows * width * sizeof(float));
        memset(key_sums, 0, t.keys * width * sizeof(float));
        memset(value_sums, 0, t.keys * width * sizeof(float));
        for (long start = 0; start < t.keys; start += KEY_BLOCK) {
            Rows block = block_of(t.key, start);
            pack_transposed(block, size, keys);
            pack_rows(block, size, PANEL, key_rows);
            pack_transposed(block_of(t.value, start), size, values);
            for (long first = 0; first < t.rows; first += ROW_BLOCK) {
                long rows = MIN(ROW_BLOCK, t.rows - first), span = span_of(a, &t, first, rows, start), skipped = STEPS(first) * PANEL;
                if (span <= 0) continue;
                multiply(rows_from(query, first), rows, keys, steps, ROUND_UP(span, LANES), steps, scores, SCORE_STRIDE, false);
                multiply(rows_from(upstream, first), rows, values, steps, ROUND_UP(span, LANES), steps, weight_gradients, SCORE_STRIDE, false);
                for (long row = 0; row < rows; row++) {
                    float normaliser = a->normalisers[head_of(a, &t, first + row)], mean = means[first + row], scale = a->scale;
                    mask_row(keys_seen(a, &t, first + row), start, span, scores + row * SCORE_STRIDE);
                    for (long i = row * SCORE_STRIDE; i < row * SCORE_STRIDE + span; i += LANES) {
                        floats weight = exponential(*(floats *)(scores + i) * scale - normaliser);
                        store(score_gradients + i, weight * (*(floats *)(weight_gradients + i) - mean) * scale, LANES);
                        store(weights + i, weight, LANES);
                    }
                }
                multiply((Left){score_gradients, SCORE_STRIDE, PER_WORD}, rows, key_rows, STEPS(block.count), width, STEPS(span), query_sums + first * width, width, true);
                multiply(transposed(score_gradients, rows, span, copy), span, packed_queries + skipped, STEPS(t.rows), width, STEPS(rows), key_sums + start * width, width, true);
                multiply(transposed(weights, rows, span, copy), span, packed_upstream + skipped, STEPS(t.rows), width, STEPS(rows), value_sums + start * width, width, true);
            }
        }
        for (long row = 0; row < t.rows; row++)
            FOR_VECTORS(i, n, size) store(a->query_gradient + head_of(a, &t, row) * size + i, *(floats *)(query_sums + row * width + i), n);
        add_in_order(a, &t, key_sums, value_sums, width);
    }
}

KERNEL attend(
    const element *query, const element *key, const element *value, element *output, float *normalisers, const Piece *pieces,
    const long *nodes, long piece_count, long heads, long key_heads, long size, long is_causal, long window, double scale
) {
    Attention a = {query, key, value, output, normalisers, pieces, nodes, piece_count, heads, key_heads, size, is_causal, window, scale};
    return run_threads(forward, &a, true);
}

// The last arguments are those that `attend` had. The keys' and values' gradients are added to what is there.
KERNEL attend_backward(
    const element *upstream, element *query_gradient, float *key_gradient, float *value_gradient,
    const element *query, const element *key, const element *value, element *output, float *normalisers, const Piece *pieces,
    const long *nodes, long piece_count, long heads, long key_heads, long size, long is_causal, long window, double scale
) {
    atomic_long next_to_add[key_heads];
    for (long head = 0; head < key_heads; head++) atomic_init(next_to_add + head, 0);
    Attention a = {
        query, key, value, output, normalisers, pieces, nodes, piece_count, heads, key_heads, size, is_causal, window, scale,
        upstream, query_gradient, key_gradient, value_gradient, 0, 0, next_to_add,
    };
    return run_threads(backward, &a, true);
}
