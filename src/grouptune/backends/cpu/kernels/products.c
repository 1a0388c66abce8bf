// The three matrix products of a linear layer, whose weight is [outputs][inputs]. No packed copy of a weight is kept.
#include "threads.h"
#include "tiles.h"

#define BLOCK_WORDS 73728  // of the packed right operand: 288 KB, which stay in the L2 cache
#define BLOCK_COLUMNS 576
#define BLOCK_STEPS 576
#define STRIP 48  // rows of the left operand at a time: whole tiles, and whole vectors
#define FEW_TOKENS 96  // up to here, packing the tokens is cheaper than packing the weight
#define WORTH_THREADS_PRODUCT 262144  // multiplications

// result[rows][columns] = left[rows][depth] x right[depth][columns]. A transposed operand is stored the other way round.
typedef struct {
    const element *left, *right, *bias;
    bool left_is_transposed, right_is_transposed;
    long rows, columns, depth;
    element *result;  // or else:
    float *sums;
    bool adds;
    long bias_stride;  // from one row's bias to the next's, so 0 if all have the same
} Product;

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

// sums[rows][width] (+)= left[rows][start:][:depth] x panels
static void multiply_block(const Product *p, Range rows, long start, long depth, const word *panels, long width, word *strip, float *sums, long stride, bool adds) {
    long steps = STEPS(depth);
    for (long row = rows.start; row < rows.end; row += STRIP, sums += STRIP * stride) {
        long height = MIN(STRIP, rows.end - row);
        Left left = {p->left + row * p->depth + start, p->depth, PER_WORD};
        if (p->left_is_transposed) {
            pack_rows((Rows){p->left + start * p->rows + row, p->rows, depth}, height, STRIP, strip);
            left = (Left){(element *)strip, PER_WORD, STRIP * PER_WORD};
        } else if (depth % PER_WORD) {  // half of a row's last word would lie beyond it
            memset(strip, 0, height * steps * sizeof(word));
            for (long r = 0; r < height; r++) memcpy(strip + r * steps, left.data + r * p->depth, depth * sizeof(element));
            left = (Left){(element *)strip, steps * PER_WORD, PER_WORD};
        }
        multiply(left, height, panels, steps, width, steps, sums, stride, adds);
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
    long most_steps = p->left_is_transposed ? BLOCK_WORDS / BLOCK_COLUMNS : BLOCK_STEPS;
    long block_steps = CEIL_DIV(STEPS(p->depth), CEIL_DIV(STEPS(p->depth), most_steps));
    long most_columns = MIN(BLOCK_COLUMNS, BLOCK_WORDS / block_steps / PANEL * PANEL), blocks = CEIL_DIV(own_columns, most_columns);
    word *panels = scratch(thread, BLOCK_WORDS * sizeof(word)), *strip = scratch(thread, STRIP * BLOCK_STEPS * sizeof(word));
    float *in_place = BF16 ? p->sums : p->sums ? p->sums : (float *)p->result;
    float *buffer = in_place ? NULL : scratch(thread, own_rows * most_columns * sizeof(float));

    for (long block = 0; block < blocks; block++) {
        Range part = part_of(own_columns, PANEL, block, blocks);
        long column = columns.start + part.start, width = part.end - part.start, stride = in_place ? p->columns : most_columns;
        float *sums = in_place ? in_place + rows.start * p->columns + column : buffer;
        for (long start = 0; start < p->depth; start += block_steps * PER_WORD) {
            long depth = MIN(block_steps * PER_WORD, p->depth - start);
            if (p->right_is_transposed) pack_transposed((Rows){p->right + column * p->depth + start, p->depth, width}, depth, panels);
            else pack_rows((Rows){p->right + start * p->columns + column, p->columns, depth}, width, PANEL, panels);
            multiply_block(p, rows, start, depth, panels, width, strip, sums, stride, p->adds || start);
        }
        for (long row = 0; row < own_rows && (buffer || p->bias); row++)
            FOR_VECTORS(i, n, width) {
                floats values = load_floats(sums + row * stride + i, n);
                if (p->bias) values += load(p->bias + (rows.start + row) * p->bias_stride + column + i, n);
                store(p->result + (rows.start + row) * p->columns + column + i, values, n);
            }
    }
}

// Twelve rows of the weight times `vectors` of a panel, while the rows after them arrive from memory.
static __attribute__((noinline)) void streaming_tiles(long vectors, Left left, const word *panel, long steps, float *sums, long stride, Prefetch ahead) {
    if (vectors == 1) return tile(2 * TILE_ROWS, 1, true, left, panel, steps, sums, stride, false, ahead);
    ahead.stride /= 2;
    for (int half = 0; half < 2; half++) {
#define CASE(n) case n: tile(TILE_ROWS, MIN(n, TILE_VECTORS), true, left, panel, steps, sums, stride, false, ahead); break;
        switch (vectors) { CASE(2) CASE(3) CASE(4) }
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
    long tokens = p->rows, steps = STEPS(p->depth), panel_count = CEIL_DIV(tokens, PANEL), stride = panel_count * PANEL;
    word *panels = scratch(thread, stride * steps * sizeof(word));
    float *sums = scratch(thread, STRIP * stride * sizeof(float));  // [outputs][tokens]
    pack_transposed((Rows){p->left, p->depth, tokens}, p->depth, panels);
    for (long output = outputs.start; output < outputs.end; output += STRIP) {
        long height = MIN(STRIP, outputs.end - output), row = 0;
        Left left = {p->right + output * p->depth, p->depth, PER_WORD};
        for (; row + 2 * TILE_ROWS <= height; row += 2 * TILE_ROWS, left.data += 2 * TILE_ROWS * p->depth) {
            Prefetch ahead = {(const char *)(left.data + 2 * TILE_ROWS * p->depth), 2 * TILE_ROWS * sizeof(word) / panel_count};
            for (long first = 0; first < tokens; first += PANEL, ahead.data += steps * ahead.stride)
                streaming_tiles(CEIL_DIV(MIN(PANEL, tokens - first), LANES), left, panels + first * steps, steps, sums + row * stride + first, stride, ahead);
        }
        multiply(left, height - row, panels, steps, stride, steps, sums + row * stride, stride, false);
        FOR_VECTORS(i, n, height) {
            FOR_VECTORS(token, count, tokens) {
                words square[LANES];
                UNROLLED for (int r = 0; r < LANES; r++) square[r] = *(words *)(sums + (i + r) * stride + token);
                transpose(square);
                UNROLLED for (int t = 0; t < LANES; t++)
                    if (t < count) {
                        floats bias = p->bias ? load(p->bias + (token + t) * p->bias_stride + output + i, n) : splat(0);
                        store(p->result + (token + t) * p->columns + output + i, (floats)square[t] + bias, n);
                    }
            }
        }
    }
}

static bool run_product(Work *work, Product product) {
    return run_threads(work, &product, MAX(product.rows, LANES) * product.columns * product.depth > WORTH_THREADS_PRODUCT);
}

// y = x weight^T + bias, rounded once. The bias may be NULL, or with `by_token` have a row for each token
KERNEL linear(const element *x, const element *weight, const element *bias, element *y, long tokens, long inputs, long outputs, long by_token) {
    Work *work = tokens <= FEW_TOKENS && inputs % PER_WORD == 0 ? streaming_product : blocked_product;
    return run_product(work, (Product){x, weight, bias, false, true, tokens, outputs, inputs, .result = y, .bias_stride = by_token ? outputs : 0});
}

// gradient = upstream weight
KERNEL linear_input_gradient(const element *upstream, const element *weight, element *gradient, long tokens, long inputs, long outputs) {
    return run_product(blocked_product, (Product){upstream, weight, NULL, false, false, tokens, inputs, outputs, .result = gradient});
}

// gradient = upstream^T x, or +=, in fp32
KERNEL linear_weight_gradient(const element *upstream, const element *x, float *gradient, long tokens, long inputs, long outputs, long adds) {
    return run_product(blocked_product, (Product){upstream, x, NULL, true, false, outputs, inputs, tokens, .sums = gradient, .adds = adds});
}
