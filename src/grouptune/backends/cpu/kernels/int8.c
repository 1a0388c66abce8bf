// The products of a linear layer whose frozen weight is held in 8 bits. reference/int8.py describes that format.
//
// The other operand, activations or gradients, is rounded to 8 bits too, with a scale for each SIDE values of a token. A
// vector's lanes are tokens, and the weight's words are broadcast. So the weight needs no second copy for the backward
// pass, rotating and scaling need no shuffles, and a token's result does not depend on the other tokens.
#include "products.h"

#define SIDE 64  // of the weight's square tiles
#define SIDE_STEPS (SIDE / 4)
#define TILE_BYTES (SIDE * SIDE)
#define MOST_SUMS (4 * TILE_VECTORS)  // vectors that stay in registers
#define LEAST_PEAK 1e-30f  // keeps a scale's inverse finite

// Where a dot product takes several instructions, unrolling would reorder its additions and spill their terms.
#if BYTE_OFFSET || defined(__ARM_FEATURE_DOTPROD)
#define OVER_STEPS UNROLLED
#else
#define OVER_STEPS _Pragma("GCC unroll 1")
#endif

// SIDE values of LANES tokens in 8 bits, four to a word. Sums begin at `start`, which undoes BYTE_OFFSET.
typedef struct { words steps[SIDE_STEPS], start; floats scale; } Rounded;

typedef struct {
    Product product;  // its main term has no right operand
    const uint8_t *tiles;
    const float *tile_scales, *left_scales, *result_scales;
    Rounded *rounded;  // [panels of tokens][blocks of the depth][TILE_VECTORS]
    bool is_backward;
} ByteProduct;

// Multiplies SIDE vectors, which lie `stride` apart, by Sylvester's Hadamard matrix. That is 8 times a rotation.
INLINE void hadamard(floats *values, long stride) {
    UNROLLED for (int gap = 1; gap < SIDE; gap *= 8)
        for (int group = 0; group < 8; group++) {
            floats own[8], *first = values + group * (8 / gap) * stride;
            UNROLLED for (int i = 0; i < 8; i++) own[i] = first[i * gap * stride];
            UNROLLED for (int bit = 1; bit < 8; bit *= 2)
                UNROLLED for (int i = 0; i < 8; i++)
                    if (!(i & bit)) {
                        floats difference = own[i] - own[i + bit];
                        own[i] += own[i + bit], own[i + bit] = difference;
                    }
            UNROLLED for (int i = 0; i < 8; i++) first[i * gap * stride] = own[i];
        }
}

// values[i] = the scaled values at `start + i` of LANES tokens from `token` on, with zeros beyond either edge.
INLINE void read_block(const ByteProduct *b, long token, long start, floats values[SIDE]) {
    long depth = b->product.main.depth, count = MIN(LANES, b->product.rows - token), width = MIN(SIDE, depth - start);
    const element *row = b->product.main.left + token * depth + start;
    const floats *scales = (const floats *)(b->left_scales + start);
    if (count < LANES || width < SIDE) memset(values, 0, SIDE * sizeof(floats));
    for (long t = 0; t < count; t++, row += depth) {
        prefetch_bytes(row + 2 * SIDE, SIDE * sizeof(element));
        if (width == SIDE) UNROLLED for (int i = 0; i < SIDE; i += LANES) values[i + t] = load(row + i, LANES) * scales[i / LANES];
        else FOR_VECTORS(i, n, width) values[i + t] = load(row + i, n) * scales[i / LANES];
    }
    for (long i = 0; i < SIDE; i += LANES) transpose((words *)values + i);
}

INLINE ints larger(ints a, ints b) { return (ints)select_lanes((words)(a > b), (floats)a, (floats)b); }

INLINE void round_block(const floats values[SIDE], Rounded *to) {
    // As integers, magnitudes keep their order and NaN is the largest. So the scale passes on what is not finite.
    ints peak = (ints)splat(LEAST_PEAK);
    for (int i = 0; i < SIDE; i += 4) {
        const ints *bits = (const ints *)values + i;
        ints first = larger(bits[0] & INT32_MAX, bits[1] & INT32_MAX), second = larger(bits[2] & INT32_MAX, bits[3] & INT32_MAX);
        peak = larger(peak, larger(first, second));
    }
    floats inverse = 127 / (floats)peak;
    words offsets = {0};
    for (int step = 0; step < SIDE_STEPS; step++) {
        words packed = {0};
        UNROLLED for (int i = 0; i < 4; i++) packed |= ((words)(values[4 * step + i] * inverse + ROUNDING_SHIFT) & 0xFF) << 8 * i;
        to->steps[step] = packed;
        offsets = add_byte_products(offsets, (words){0} + BYTE_OFFSET, packed);
    }
    to->start = -offsets, to->scale = (floats)peak * (1.f / (127 * 8));  // the 8 is that of `hadamard`
}

static void round_tokens(void *job, Thread *thread) {
    const ByteProduct *b = job;
    long blocks = CEIL_DIV(b->product.main.depth, SIDE);
    Range own = own_share(thread, CEIL_DIV(b->product.rows, LANES) * blocks, 1);
    for (long task = own.start; task < own.end; task++) {
        long vector = task / blocks, block = task % blocks;
        floats values[SIDE] __attribute__((aligned(CACHE_LINE)));
        read_block(b, vector * LANES, block * SIDE, values);
        if (!b->is_backward) hadamard(values, 1);
        round_block(values, b->rounded + (vector / TILE_VECTORS * blocks + block) * TILE_VECTORS + vector % TILE_VECTORS);
    }
}

// Copies a tile so that each word holds four values along the summed axis. Forward that is [row][step] words, as the tile
// is stored. Backward it is [step][row], and column c of the tile becomes row `staged_row(c)`.
INLINE void stage(bool is_backward, const uint8_t *tile, word *to) {
    for (long group = 0; group < TILE_BYTES / 4; group += 4 * SIDE_STEPS)
        UNROLLED for (long i = group; i < group + SIDE_STEPS; i += LANES) {
            words rows[4];
            UNROLLED for (int r = 0; r < 4; r++) rows[r] = *(const words *)(tile + 4 * i + r * SIDE) ^ BYTE_OFFSET;
            UNROLLED for (int bit = 1; bit < 4 * is_backward; bit *= 2)  // transposes each square of 4 x 4 bytes
                UNROLLED for (int r = 0; r < 4; r++)
                    if (!(r & bit)) {
                        words swapped = (rows[r] >> 8 * bit ^ rows[r + bit]) & (bit == 1 ? 0x00FF00FF : 0x0000FFFF);
                        rows[r] ^= swapped << 8 * bit, rows[r + bit] ^= swapped;
                    }
            UNROLLED for (int r = 0; r < 4; r++) *(words *)(to + i + r * SIDE_STEPS) = rows[r];
        }
}

INLINE long staged_row(bool is_backward, long column) { return is_backward ? column % 4 * SIDE_STEPS + column / 4 : column; }

// sums[SIDE][TILE_VECTORS] += a staged tile x `vectors` of tokens, while the next tokens and the tile at `ahead` arrive.
INLINE void byte_tile(bool is_backward, int vectors, const word *staged, const Rounded *tokens, float tile_scale, floats *sums, const uint8_t *ahead) {
    const int rows = MOST_SUMS / (vectors == 3 ? 4 : vectors);
    const long row_stride = is_backward ? 1 : SIDE_STEPS, step_stride = is_backward ? SIDE : 1;
    floats scales[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) scales[v] = tokens[v].scale * tile_scale;
    _Pragma("GCC unroll 1")
    for (long row = 0; row < SIDE; row += rows, staged += rows * row_stride, sums += rows * TILE_VECTORS) {
        words whole[MOST_SUMS][TILE_VECTORS];
        UNROLLED for (int r = 0; r < rows; r++) {
            __builtin_prefetch(ahead + (row + r) * SIDE);
            if (vectors == TILE_VECTORS) __builtin_prefetch((const char *)(tokens + vectors) + (row + r) * (vectors * sizeof(Rounded) / SIDE));
            UNROLLED for (int v = 0; v < vectors; v++) whole[r][v] = tokens[v].start;
        }
        __asm__("" : "+r"(tokens));  // or the compiler would load all of them before the loop, and spill them
        OVER_STEPS for (long step = 0; step < SIDE_STEPS; step++)
            UNROLLED for (int r = 0; r < rows; r++) {
                words weights = (words){0} + staged[r * row_stride + step * step_stride];
                UNROLLED for (int v = 0; v < vectors; v++) whole[r][v] = add_byte_products(whole[r][v], weights, tokens[v].steps[step]);
            }
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
            sums[r * TILE_VECTORS + v] += __builtin_convertvector((ints)whole[r][v], floats) * scales[v];
    }
}

static __attribute__((noinline)) void multiply_tile(bool is_backward, long vectors, const word *staged, const Rounded *tokens, float scale, floats *sums, const void *ahead) {
#define CASE(n) case n: return is_backward ? byte_tile(true, MIN(n, TILE_VECTORS), staged, tokens, scale, sums, ahead) : byte_tile(false, MIN(n, TILE_VECTORS), staged, tokens, scale, sums, ahead);
    switch (vectors) { CASE(1) CASE(2) CASE(3) CASE(4) }
#undef CASE
}

// Turns sums[SIDE][TILE_VECTORS], whose lanes are tokens, into a block's sums by token, and scales them.
static void unpack_sums(const ByteProduct *b, long vectors, floats *sums, Block block) {
    for (long v = 0; v < vectors; v++) {
        if (b->is_backward) hadamard(sums + v, TILE_VECTORS);  // `staged_row` only moves an index's bits, which this ignores
        for (long i = 0; i < SIDE; i += LANES) {
            floats scales = *(const floats *)(b->result_scales + block.columns.start + i);
            const floats *first = sums + staged_row(b->is_backward, i) * TILE_VECTORS + v;
            words square[LANES];
            UNROLLED for (int k = 0; k < LANES; k++) square[k] = (words)first[staged_row(b->is_backward, k) * TILE_VECTORS];
            transpose(square);
            UNROLLED for (int t = 0; t < LANES; t++) *(floats *)(block.sums + (v * LANES + t) * SIDE + i) = (floats)square[t] * scales;
        }
    }
}

// A task is a panel of tokens and SIDE columns of the result. Those columns' tiles are staged once for all panels.
static void multiply_bytes(void *job, Thread *thread) {
    const ByteProduct *b = job;
    const Product *p = &b->product;
    long blocks = CEIL_DIV(p->main.depth, SIDE), strips = CEIL_DIV(p->columns, SIDE), panels = CEIL_DIV(p->rows, PANEL);
    long strip_stride = b->is_backward ? 1 : blocks, block_stride = b->is_backward ? strips : 1;  // in tiles
    word *staged = scratch(thread, blocks * TILE_BYTES);
    floats *sums = scratch(thread, SIDE * PANEL * sizeof(float));
    Block block = empty_block(thread);
    block.sums = scratch(thread, PANEL * SIDE * sizeof(float)), block.stride = SIDE;
    Range own = own_share(thread, strips * panels, 1);
    for (long task = own.start; task < own.end; task++) {
        long strip = task / panels, panel = task % panels;
        block.rows = (Range){panel * PANEL, MIN(p->rows, (panel + 1) * PANEL)};
        block.columns = (Range){strip * SIDE, MIN(p->columns, (strip + 1) * SIDE)};
        long count = block.rows.end - block.rows.start, vectors = CEIL_DIV(count, LANES), rows_at_once = CEIL_DIV(count, blocks);
        bool stages = task == own.start || !panel;
        memset(sums, 0, SIDE * PANEL * sizeof(float));
        for (long i = 0; i < blocks; i++) {
            long tile = strip * strip_stride + i * block_stride;
            const Rounded *tokens = b->rounded + (panel * blocks + i) * TILE_VECTORS;
            word *place = staged + (panels > 1 ? i * TILE_BYTES / 4 : 0);  // used once, it may as well stay in the L1 cache
            if (stages && b->is_backward) stage(true, b->tiles + tile * TILE_BYTES, place);
            else if (stages) stage(false, b->tiles + tile * TILE_BYTES, place);
            for (long row = i * rows_at_once; row < MIN(count, (i + 1) * rows_at_once); row++)
                prefetch_bytes(p->result + (block.rows.start + row) * p->columns + block.columns.start, SIDE * sizeof(element));
            const void *ahead = stages ? (const void *)(b->tiles + (tile + 2 * block_stride) * TILE_BYTES) : place + TILE_BYTES / 4;
            multiply_tile(b->is_backward, vectors, place, tokens, b->tile_scales[tile], sums, ahead);
        }
        unpack_sums(b, vectors, sums, block);
        finish_block(p, block);
    }
}

static bool run_byte_product(ByteProduct b) {
    bool in_parallel = is_worth_threads(&b.product);
    return run_threads(round_tokens, &b, in_parallel) && run_threads(multiply_bytes, &b, in_parallel);
}

// As `linear`. `buffer` has 72 bytes for each token and each SIDE inputs, with the tokens rounded up to 64.
KERNEL int8_linear(
    const element *x, const uint8_t *tiles, const float *tile_scales, const float *row_scales, const float *column_scales, Rounded *buffer,
    const element *bias, element *y, long tokens, long inputs, long outputs, const element *hidden, const element *up, long rank
) {
    Product product = {{x, NULL, inputs}, {hidden, up, rank, false, true}, tokens, outputs, bias, y};
    return run_byte_product((ByteProduct){product, tiles, tile_scales, column_scales, row_scales, buffer, false});
}

// As `linear_input_gradient`. `buffer` is as above, for the outputs.
KERNEL int8_linear_input_gradient(
    const element *upstream, const uint8_t *tiles, const float *tile_scales, const float *row_scales, const float *column_scales, Rounded *buffer,
    element *gradient, long tokens, long inputs, long outputs, const element *hidden, const element *down, long rank
) {
    Product product = {{upstream, NULL, outputs}, {hidden, down, rank}, tokens, inputs, NULL, gradient};
    return run_byte_product((ByteProduct){product, tiles, tile_scales, row_scales, column_scales, buffer, true});
}
