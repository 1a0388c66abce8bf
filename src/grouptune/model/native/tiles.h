// Matrix products in tiles that stay in registers.
//
// The instruction multiplies pairs of neighbours along the summed axis. So the right operand is first packed into
// panels, [columns / PANEL][steps][PANEL] pairs, where a step is one pair of that axis.
#pragma once
#include <stdlib.h>

#include "vectors.h"

#define PANEL 64

typedef uint32_t __attribute__((may_alias)) pair;

// A matrix whose row i is at data + stride * (index ? index[i] : i). Rows from `count` on are zeros.
typedef struct { const bf16 *data; long stride, count; const long *index; } Rows;

INLINE const bf16 *row_of(Rows rows, long i) { return rows.data + rows.stride * (rows.index ? rows.index[i] : i); }

// Memory that a thread keeps for its next call.
static inline void *scratch(int slot, long bytes) {
    static __thread struct { void *memory; long bytes; } kept[16];
    if (kept[slot].bytes < bytes) {
        free(kept[slot].memory);
        kept[slot].bytes = ROUND_UP(bytes * 5 / 4, 64);
        if (!(kept[slot].memory = aligned_alloc(64, kept[slot].bytes))) abort();
    }
    return kept[slot].memory;
}

// For a product that sums along each row. The rows become the columns of panels that are `panel` wide.
static inline void pack_along(Rows rows, long width, long panel, pair *to) {
    for (long first = 0; first < ROUND_UP(rows.count, panel); first += LANES)
        for (long step = 0; step < width / 2; step += LANES) {
            __m512i square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++)
                square[i] = first + i < rows.count ? _mm512_loadu_si512(row_of(rows, first + i) + 2 * step) : (__m512i){};
            transpose(square);
            pair *corner = to + (first / panel * (width / 2) + step) * panel + first % panel;
            UNROLLED for (int i = 0; i < LANES; i++) _mm512_store_si512(corner + i * panel, square[i]);
        }
}

// For a product that sums over the rows. Two rows make a step.
static inline void pack_across(Rows rows, long width, long steps, pair *to) {
    for (long step = 0; step < steps; step++) {
        const bf16 *even = 2 * step < rows.count ? row_of(rows, 2 * step) : NULL;
        const bf16 *odd = 2 * step + 1 < rows.count ? row_of(rows, 2 * step + 1) : NULL;
        for (long column = 0; column < width; column += LANES) {
            __m512i pairs = (even ? widened(even + column) : (__m512i){}) | (odd ? (__m512i)load(odd + column) : (__m512i){});
            _mm512_store_si512(to + (column / PANEL * steps + step) * PANEL + column % PANEL, pairs);
        }
    }
}

// The left operand: the pair of a row at a step is data[row * row_stride + step * step_stride].
typedef struct { const pair *data; long row_stride, step_stride; } Left;

// `rows` and `vectors` are constants at each call. With `ahead`, that much further on in the left operand is fetched.
INLINE void tile(int rows, int vectors, Left left, const pair *panel, long steps, float *to, long stride, bool add, long ahead) {
    floats sums[8][4];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) {
        sums[r][v] = all(0);
        if (add) __builtin_prefetch(to + r * stride + v * LANES);
    }
    const int stride_of_steps = ahead ? 2 : 1;  // two steps of eight rows use up a cache line
    for (long first = 0; first < steps; first += stride_of_steps) UNROLLED for (int i = 0; i < stride_of_steps; i++) {
        long step = first + i;
        if (ahead && !i) __builtin_prefetch(left.data + ahead + step * rows, 0, 2);
        __m512bh right[4];
        UNROLLED for (int v = 0; v < vectors; v++) right[v] = (__m512bh)_mm512_load_si512(panel + (step * vectors + v) * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            __m512bh own = (__m512bh)_mm512_set1_epi32(left.data[r * left.row_stride + step * left.step_stride]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = _mm512_dpbf16_ps(sums[r][v], right[v], own);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) {
        float *place = to + r * stride + v * LANES;
        if (add) sums[r][v] += _mm512_loadu_ps(place);
        _mm512_storeu_ps(place, sums[r][v]);
    }
}

// to[rows][columns] = left x panels, or +=. The first `steps` of each panel's `panel_steps` are used.
static __attribute__((noinline, unused)) void multiply(
    Left left, long rows, const pair *panels, long panel_steps, long columns, long steps, float *to, long stride, bool add
) {
    for (long column = 0; column < columns; column += PANEL)
        for (long row = 0; row < rows; row += 6) {
            Left part = {left.data + row * left.row_stride, left.row_stride, left.step_stride};
#define TILE(n) case n: tile(n, 4, part, panels + column * panel_steps, steps, to + row * stride + column, stride, add, 0); break;
            switch (MIN(6, rows - row)) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) }
#undef TILE
        }
}
