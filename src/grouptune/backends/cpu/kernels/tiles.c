#include "tiles.h"

#define ROWS_AHEAD 8  // rows that packing prefetches: each may be on another page, which the hardware does not prefetch

INLINE void prefetch_row(Rows rows, long row, long width) {
    if (row >= rows.count) return;
    for (long byte = 0; byte < width * (long)sizeof(element); byte += CACHE_LINE) __builtin_prefetch((const char *)row_of(rows, row) + byte);
}

void pack_transposed(Rows rows, long depth, word *panels) {
    long steps = STEPS(depth), row_bytes = depth * sizeof(element);
    for (long first = 0; first < rows.count; first += LANES) {
        word *columns = panels + first / PANEL * steps * PANEL + first % PANEL;
        FOR_VECTORS(step, n, steps) {
            long bytes = MIN((long)sizeof(words), row_bytes - 4 * step);
            words square[LANES];
            if (first + LANES <= rows.count && bytes == sizeof(words)) {
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = *(const words *)(row_of(rows, first + i) + step * PER_WORD);
                if (first + 2 * LANES <= rows.count && 4 * step % CACHE_LINE == 0)
                    UNROLLED for (int i = 0; i < LANES; i++) __builtin_prefetch(row_of(rows, first + LANES + i) + step * PER_WORD, 0, 2);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) *(words *)(columns + (step + i) * PANEL) = square[i];
            } else {
                words edge[LANES] = {0};
                for (long i = 0; i < MIN(LANES, rows.count - first); i++) edge[i] = load_bytes(row_of(rows, first + i) + step * PER_WORD, bytes);
                transpose(edge);
                for (long i = 0; i < n; i++) *(words *)(columns + (step + i) * PANEL) = edge[i];
            }
        }
    }
}

void pack_rows(Rows rows, long width, long panel, word *panels) {
    long steps = STEPS(rows.count);
    for (long step = 0; step < steps; step++) {
        long row = step * PER_WORD;
        const element *first = row_of(rows, row), *second = BF16 && row + 1 < rows.count ? row_of(rows, row + 1) : NULL;
        for (long i = 0; i < PER_WORD; i++) prefetch_row(rows, row + ROWS_AHEAD + i, width);
        word *to = panels + step * panel;
        for (long start = 0; start < width; start += panel, to += steps * panel)
            for (long i = 0; i < panel; i += LANES) {
                long n = MIN(LANES, width - start - i);
                words packed = {0};
                if (n > 0) packed = (words)load(first + start + i, n) >> 16 * BF16;
                if (n > 0 && second) packed |= (words)load(second + start + i, n);
                *(words *)(to + i) = packed;
            }
    }
}

// Computes one tile of up to TILE_ROWS rows for each of `count` panels.
static __attribute__((noinline)) void tile_row(long rows, Left left, const word *panels, long panel_steps, long count, long steps, float *result, long stride, bool adds) {
#define CASE(n) \
    case n: for (long i = 0; i < count; i++) tile(n, TILE_VECTORS, false, left, panels + i * panel_steps * PANEL, steps, result + i * PANEL, stride, adds, (Prefetch){0}); break;
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
#undef CASE
}

// Computes the `n` columns of one vector of a panel, as for LoRA's few columns. Twelve rows keep the multipliers busy.
static __attribute__((noinline)) void tile_column(long rows, Left left, const word *panel, long n, long steps, float *result, long stride, bool adds) {
    for (long height; rows > 0; rows -= height, left.data += height * left.row_stride) {
        float sums[2 * TILE_ROWS][LANES];
        height = rows >= 2 * TILE_ROWS ? 2 * TILE_ROWS : MIN(TILE_ROWS, rows);
#define CASE(count) case count: tile(count, 1, false, left, panel, steps, sums[0], LANES, false, (Prefetch){0}); break;
        switch (height) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(12) }
#undef CASE
        for (long r = 0; r < height; r++, result += stride) store_floats(result, *(floats *)sums[r] + (adds ? load_floats(result, n) : splat(0)), n);
    }
}

// A tile's rows of the left operand stay in the L1 cache, while the panels stream past them from L2.
void multiply(Left left, long rows, const word *panels, long panel_steps, long columns, long steps, float *result, long stride, bool adds) {
    long whole = columns / PANEL;
    for (long row = 0; row < rows && whole; row += TILE_ROWS)
        tile_row(MIN(TILE_ROWS, rows - row), rows_from(left, row), panels, panel_steps, whole, steps, result + row * stride, stride, adds);
    FOR_VECTORS(i, n, columns % PANEL) tile_column(rows, left, panels + whole * panel_steps * PANEL + i, n, steps, result + whole * PANEL + i, stride, adds);
}
