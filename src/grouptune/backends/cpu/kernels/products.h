// What the matrix products in floating point (products.c) and in 8 bits (int8.c) have in common.
#pragma once
#include "threads.h"
#include "tiles.h"

#define BLOCK_WORDS 73728  // of the packed right operand: 288 KB, which stay in the L2 cache
#define BLOCK_COLUMNS 576
#define BLOCK_STEPS 576
#define STRIP 48  // rows of the left operand at a time: whole tiles, and whole vectors
#define WORTH_THREADS_PRODUCT 262144  // multiplications

// left[rows][depth] x right[depth][columns]. A transposed operand is stored the other way round.
typedef struct { const element *left, *right; long depth; bool left_is_transposed, right_is_transposed; } Term;

// result[rows][columns] = main + update + bias, rounded once. The update is LoRA's, and has no depth without an adapter.
typedef struct {
    Term main, update;
    long rows, columns;
    const element *bias;  // may be NULL
    element *result;  // or else:
    float *sums;
    bool adds;
} Product;

// A block of a product's result, up to BLOCK_COLUMNS wide, with its fp32 sums and a thread's buffers for packing.
typedef struct { Range rows, columns; float *sums; long stride; word *panels, *strip; } Block;

INLINE Block empty_block(Thread *thread) {
    word *panels = scratch(thread, BLOCK_WORDS * sizeof(word));
    return (Block){.panels = panels, .strip = scratch(thread, STRIP * BLOCK_STEPS * sizeof(word))};
}

// Adds the update and the bias to a block's sums of the main term, and writes the result.
void finish_block(const Product *p, Block block);

INLINE bool is_worth_threads(const Product *p) { return MAX(p->rows, LANES) * p->columns * p->main.depth > WORTH_THREADS_PRODUCT; }
