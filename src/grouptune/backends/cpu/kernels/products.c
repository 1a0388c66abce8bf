// The three matrix products of a linear layer, whose weight is [outputs][inputs]. No packed copy of a weight is kept.
#include "products.h"

#define FEW_TOKENS 96  // up to here, packing the tokens is cheaper than packing the weight
#define WIDE_STEPS (BLOCK_WORDS / BLOCK_COLUMNS)  // the most that can be packed for a block of any width

// How many ways to cut the columns. The rows are cut by the remaining factor of the threads.
static long column_cuts(const Product *p, long threads) {
    long best = 1, least = INT64_MAX;
    for (long cuts = 1; cuts <= threads; cuts++) {
        long columns = ROUND_UP(CEIL_DIV(p->columns, cuts), PANEL), rows = ROUND_UP(CEIL_DIV(p->rows, threads / cuts), TILE_ROWS);
        // The arithmetic, packing the right operand, and threads that share a row prefetching each other's results.
        long cost = rows * columns + 16 * columns + (cuts > 1 ? 48 * rows : 0);
        if (threads % cuts == 0 && cost < least) best = cuts, least = cost;
    }
    return best;
}

// The block's sums (+)= left[rows][start:][:depth] x its panels
static void multiply_panels(const Product *p, Term t, Block b, long start, long depth, bool adds) {
    long steps = STEPS(depth);
    for (long row = b.rows.start; row < b.rows.end; row += STRIP, b.sums += STRIP * b.stride) {
        long height = MIN(STRIP, b.rows.end - row);
        Left left = {t.left + row * t.depth + start, t.depth, PER_WORD};
        if (t.left_is_transposed) {
            pack_rows((Rows){t.left + start * p->rows + row, p->rows, depth}, height, STRIP, b.strip);
            left = (Left){(element *)b.strip, PER_WORD, STRIP * PER_WORD};
        } else if (depth % PER_WORD) {  // half of a row's last word would lie beyond it
            memset(b.strip, 0, height * steps * sizeof(word));
            for (long r = 0; r < height; r++) memcpy(b.strip + r * steps, left.data + r * t.depth, depth * sizeof(element));
            left = (Left){(element *)b.strip, steps * PER_WORD, PER_WORD};
        }
        multiply(left, height, b.panels, steps, b.columns.end - b.columns.start, steps, b.sums, b.stride, adds);
    }
}

// The block's sums (+)= its part of a term, `steps` at a time
static void multiply_term(const Product *p, Term t, Block b, long steps, bool adds) {
    long column = b.columns.start, width = b.columns.end - column;
    for (long start = 0; start < t.depth; start += steps * PER_WORD) {
        long depth = MIN(steps * PER_WORD, t.depth - start);
        if (t.right_is_transposed) pack_transposed((Rows){t.right + column * t.depth + start, t.depth, width}, depth, b.panels);
        else pack_rows((Rows){t.right + start * p->columns + column, p->columns, depth}, width, PANEL, b.panels);
        multiply_panels(p, t, b, start, depth, adds || start);
    }
}

void finish_block(const Product *p, Block b) {
    multiply_term(p, p->update, b, WIDE_STEPS, true);
    element *result = p->result + b.rows.start * p->columns + b.columns.start;
    if ((void *)result == b.sums && !p->bias) return;
    const element *bias = p->bias ? p->bias + b.columns.start : NULL;
    long width = b.columns.end - b.columns.start, whole = bias ? 0 : width / LANES * LANES, columns = p->columns;
    const float *sums = b.sums;
    for (long rows = b.rows.end - b.rows.start; rows--; sums += b.stride, result += columns) {
        for (long i = 0; i < whole; i += LANES) store(result + i, load_floats(sums + i, LANES), LANES);
        for (long i = whole, n; (n = MIN(LANES, width - i)) > 0; i += LANES)
            store(result + i, load_floats(sums + i, n) + (bias ? load(bias + i, n) : splat(0)), n);
    }
}

static void blocked_product(void *job, Thread *thread) {
    const Product *p = job;
    long cuts = column_cuts(p, thread->count);
    Range columns = part_of(p->columns, PANEL, thread->index % cuts, cuts);
    Range rows = part_of(p->rows, TILE_ROWS, thread->index / cuts, thread->count / cuts);
    long own_columns = columns.end - columns.start, own_rows = rows.end - rows.start;
    if (!own_columns || !own_rows) return;
    // The sums are cut by the product's shape alone, so their rounding does not depend on the threads.
    long steps = STEPS(p->main.depth), most_steps = p->main.left_is_transposed ? WIDE_STEPS : BLOCK_STEPS;
    long block_steps = CEIL_DIV(steps, CEIL_DIV(steps, most_steps));
    long most_columns = MIN(BLOCK_COLUMNS, BLOCK_WORDS / block_steps / PANEL * PANEL), blocks = CEIL_DIV(own_columns, most_columns);
    float *in_place = BF16 ? p->sums : p->sums ? p->sums : (float *)p->result;
    Block block = empty_block(thread);
    block.rows = rows, block.stride = in_place ? p->columns : MIN(most_columns, ROUND_UP(own_columns, LANES));
    if (!in_place) block.sums = scratch(thread, own_rows * block.stride * sizeof(float));

    for (long index = 0; index < blocks; index++) {
        Range part = part_of(own_columns, PANEL, index, blocks);
        block.columns = (Range){columns.start + part.start, columns.start + part.end};
        if (in_place) block.sums = in_place + rows.start * p->columns + block.columns.start;
        multiply_term(p, p->main, block, block_steps, p->adds);
        if (p->result) finish_block(p, block);
    }
}

// Twelve rows of the weight times `vectors` of a panel, while the rows after them arrive from memory.
static __attribute__((noinline)) void streaming_tiles(long vectors, Left left, const word *panel, long steps, float *sums, long stride, Prefetch ahead) {
    // Twelve rows a power of two apart would overfill a set of the L1 cache, which has 8 ways on most AVX2 processors.
    if (vectors == 1 && LANES != 8) return tile(2 * TILE_ROWS, 1, true, left, panel, steps, sums, stride, false, ahead);
    ahead.stride /= 2;
    for (int half = 0; half < 2; half++) {
#define CASE(n) case n: tile(TILE_ROWS, MIN(n, TILE_VECTORS), true, left, panel, steps, sums, stride, false, ahead); break;
        switch (vectors) { CASE(1) CASE(2) CASE(3) CASE(4) }
#undef CASE
        left.data += TILE_ROWS * left.row_stride, sums += TILE_ROWS * stride, ahead.data += steps * ahead.stride;
    }
}

// For a decode step, which is bound by reading the weight. The operands change places: the few tokens are packed, the
// weight is read once from where it lies, and the result is transposed back.
static void streaming_product(void *job, Thread *thread) {
    const Product *p = job;
    Range outputs = own_share(thread, p->columns, STRIP);
    if (outputs.start == outputs.end) return;
    long tokens = p->rows, depth = p->main.depth, rank = p->update.depth, steps = STEPS(depth);
    long panel_count = CEIL_DIV(tokens, PANEL), stride = panel_count * PANEL, width = ROUND_UP(tokens, LANES);
    word *panels = scratch(thread, stride * (steps + STEPS(rank)) * sizeof(word)), *hidden = panels + stride * steps;
    float *sums = scratch(thread, STRIP * stride * sizeof(float));  // [outputs][tokens]
    pack_transposed((Rows){p->main.left, depth, tokens}, depth, panels);
    pack_transposed((Rows){p->update.left, rank, tokens}, rank, hidden);
    for (long output = outputs.start; output < outputs.end; output += STRIP) {
        long height = MIN(STRIP, outputs.end - output), row = 0;
        Left left = {p->main.right + output * depth, depth, PER_WORD}, up = {p->update.right + output * rank, rank, PER_WORD};
        prefetch_bytes(up.data, height * rank * sizeof(element));
        for (; row + 2 * TILE_ROWS <= height; row += 2 * TILE_ROWS, left.data += 2 * TILE_ROWS * depth) {
            Prefetch ahead = {(const char *)(left.data + 2 * TILE_ROWS * depth), 2 * TILE_ROWS * sizeof(word) / panel_count};
            for (long first = 0; first < tokens; first += PANEL, ahead.data += steps * ahead.stride)
                streaming_tiles(CEIL_DIV(MIN(PANEL, tokens - first), LANES), left, panels + first * steps, steps, sums + row * stride + first, stride, ahead);
        }
        multiply(left, height - row, panels, steps, width, steps, sums + row * stride, stride, false);
        if (rank) multiply(up, height, hidden, STEPS(rank), width, STEPS(rank), sums, stride, true);
        FOR_VECTORS(i, n, height) {
            floats bias = p->bias ? load(p->bias + output + i, n) : splat(0);
            FOR_VECTORS(token, count, tokens) {
                words square[LANES];
                UNROLLED for (int r = 0; r < LANES; r++) square[r] = *(words *)(sums + (i + r) * stride + token);
                transpose(square);
                UNROLLED for (int t = 0; t < LANES; t++)
                    if (t < count) store(p->result + (token + t) * p->columns + output + i, (floats)square[t] + bias, n);
            }
        }
    }
}

static bool run_product(Work *work, Product product) { return run_threads(work, &product, is_worth_threads(&product)); }

// y = x weight^T + hidden up^T + bias, rounded once. The bias may be NULL, and the rank 0
KERNEL linear(
    const element *x, const element *weight, const element *bias, element *y, long tokens, long inputs, long outputs,
    const element *hidden, const element *up, long rank
) {
    Work *work = tokens <= FEW_TOKENS && inputs % PER_WORD == 0 && rank % PER_WORD == 0 ? streaming_product : blocked_product;
    return run_product(work, (Product){{x, weight, inputs, false, true}, {hidden, up, rank, false, true}, tokens, outputs, bias, y});
}

// gradient = upstream weight + hidden down
KERNEL linear_input_gradient(
    const element *upstream, const element *weight, element *gradient, long tokens, long inputs, long outputs,
    const element *hidden, const element *down, long rank
) {
    return run_product(blocked_product, (Product){{upstream, weight, outputs}, {hidden, down, rank}, tokens, inputs, NULL, gradient});
}

// gradient = upstream^T x, or +=, in fp32
KERNEL linear_weight_gradient(const element *upstream, const element *x, float *gradient, long tokens, long inputs, long outputs, long adds) {
    return run_product(blocked_product, (Product){{upstream, x, tokens, true}, .rows = outputs, inputs, .sums = gradient, adds});
}
