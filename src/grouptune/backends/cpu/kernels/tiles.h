// The parts of a matrix product: packing, and the micro-kernel whose tile of sums stays in registers.
//
// A step is one word along the summed axis. The right operand is packed into panels, [columns / PANEL][steps][PANEL]
// words. The left operand is read where it lies, a word at a time, and broadcast.
#pragma once
#include "vectors.h"

#define TILE_ROWS 6
#define TILE_VECTORS (LANES == 8 ? 2 : 4)  // AVX2 has 16 registers, and the others 32
#define PANEL (TILE_VECTORS * LANES)
#define STEPS(depth) CEIL_DIV(depth, PER_WORD)

// A matrix whose row i is at data + stride * (index ? index[i] : i).
typedef struct { const element *data; long stride, count; const long *index; } Rows;

// The left operand. Its word for a row and a step is at data + row * row_stride + step * step_stride.
typedef struct { const element *data; long row_stride, step_stride; } Left;

// Memory to prefetch while a tile is computed. The address moves on by `stride` bytes at each step.
typedef struct { const char *data; long stride; } Prefetch;

INLINE const element *row_of(Rows rows, long i) { return rows.data + rows.stride * (rows.index ? rows.index[i] : i); }

INLINE Left rows_from(Left left, long row) { return (Left){left.data + row * left.row_stride, left.row_stride, left.step_stride}; }

// Packs an operand whose product sums along each row, over `depth` values. The rows become the panels' columns, with
// zeros to fill the last vector.
void pack_transposed(Rows rows, long depth, word *panels);

// Packs an operand whose product sums over its rows of `width` values. The panels are `panel` wide. Padding is zero.
void pack_rows(Rows rows, long width, long panel, word *panels);

// result[rows][columns] = left x panels, or +=. Each panel holds `panel_steps` steps, and the first `steps` are used.
void multiply(Left left, long rows, const word *panels, long panel_steps, long columns, long steps, float *result, long stride, bool adds);

// The micro-kernel. `rows`, `vectors` and `prefetches` are constants at each call.
INLINE void tile(int rows, int vectors, bool prefetches, Left left, const word *panel, long steps, float *result, long stride, bool adds, Prefetch ahead) {
    floats sums[2 * TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    const element *lower = left.data + TILE_ROWS * left.row_stride;
    _Pragma("GCC unroll 1")  // unrolled, the compiler would spill sums
    for (const word *end = panel + steps * PANEL; panel < end; panel += PANEL, left.data += left.step_stride) {
        if (prefetches) __builtin_prefetch(ahead.data, 0, 2), ahead.data += ahead.stride;
        words right[TILE_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) right[v] = *(const words *)(panel + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            words own = broadcast_word((r < TILE_ROWS ? left.data : lower) + r % TILE_ROWS * left.row_stride);
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = add_products(sums[r][v], right[v], own);
        }
        lower += left.step_stride;
        // x86 has registers for six row offsets, so twelve rows use two base addresses. This keeps the compiler from merging them.
        if (rows > TILE_ROWS) __asm__("" : "+r"(left.data), "+r"(lower));
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) {
        floats *place = (floats *)(result + r * stride + v * LANES);
        if (adds) sums[r][v] += *place;
        *place = sums[r][v];
    }
}
