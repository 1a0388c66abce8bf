// The two products of a linear layer that PyTorch does badly. The weight is [outputs][inputs], multiples of PANEL.
#include "tiles.h"

#define TOKENS_AT_ONCE 512  // so that a panel of each operand stays in the cache

// For the few tokens of a decode step. They are packed, and the weight is read once from where it lies.
void few_tokens(const bf16 *x, const bf16 *weight, const bf16 *bias, bf16 *y, long tokens, long inputs, long outputs) {
    long steps = inputs / 2, panel = tokens <= 16 ? 16 : (tokens + 15) / 16 % 3 ? 32 : 48;
#pragma omp parallel
    {
        pair *packed = scratch(0, ROUND_UP(tokens, panel) * steps * sizeof(pair));
        pack_along((Rows){x, inputs, tokens}, inputs, panel, packed);
#pragma omp for nowait
        for (long output = 0; output < outputs; output += LANES)
            for (long first = 0; first < tokens; first += panel) {
                float sums[LANES][48] __attribute__((aligned(64)));
                for (int half = 0; half < LANES; half += 8) {
                    Left rows = {(const pair *)weight + (output + half) * steps, steps, 1};
#define TILE(n) case n: tile(8, n, rows, packed + first * steps, steps, sums[half], 48, false, 8 * steps); break;
                    switch (panel / LANES) { TILE(1) TILE(2) TILE(3) }
                }
                floats offset = bias ? load(bias + output) : all(0);
                for (long token = first; token < MIN(tokens, first + panel); token += LANES) {
                    __m512i square[LANES];
                    UNROLLED for (int i = 0; i < LANES; i++) square[i] = _mm512_load_si512(sums[i] + token - first);
                    transpose(square);
                    UNROLLED for (int i = 0; i < LANES; i++)
                        if (token + i < tokens) store(y + (token + i) * outputs + output, (floats)square[i] + offset);
                }
            }
    }
}

// gradient = upstream^T x, or +=, straight into fp32.
void weight_gradient(const bf16 *upstream, const bf16 *x, float *gradient, long tokens, long inputs, long outputs, long add) {
    long parts = (tokens + TOKENS_AT_ONCE - 1) / TOKENS_AT_ONCE, steps = ((tokens + parts - 1) / parts + 1) / 2;
    pair *panels = scratch(0, inputs * steps * sizeof(pair));
#pragma omp parallel
    for (long first = 0; first < tokens; first += 2 * steps) {
        long count = MIN(2 * steps, tokens - first), packed_output = -1;
        pair *left = scratch(1, PANEL * steps * sizeof(pair));
#pragma omp for
        for (long input = 0; input < inputs; input += PANEL)
            pack_across((Rows){x + first * inputs + input, inputs, count}, PANEL, steps, panels + input * steps);
#pragma omp for collapse(2)
        for (long output = 0; output < outputs; output += PANEL)
            for (long input = 0; input < inputs; input += PANEL) {
                if (packed_output != output)
                    pack_across((Rows){upstream + first * outputs + output, outputs, count}, PANEL, steps, left);
                packed_output = output;
                float *corner = gradient + output * inputs + input;
                multiply((Left){left, 1, PANEL}, PANEL, panels + input * steps, steps, PANEL, steps, corner, inputs, add || first);
            }
    }
}
