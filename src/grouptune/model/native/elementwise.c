// Norms, gates and rotations in one pass each. Their forward passes round where transformers' code does.
#include "vectors.h"

#define WORTH_THREADS 65536  // elements

static float inverse_size(const bf16 *x, long width, float epsilon) {
    floats squares = all(0);
    for (long i = 0; i < width; i += LANES) squares += load(x + i) * load(x + i);
    return 1 / sqrtf(_mm512_reduce_add_ps(squares) / width + epsilon);
}

void norm(const bf16 *x, const bf16 *weight, bf16 *y, long rows, long width, double epsilon) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (long start = 0; start < rows * width; start += width) {
        float factor = inverse_size(x + start, width, epsilon);
        for (long i = 0; i < width; i += LANES) store(y + start + i, load(weight + i) * rounded(load(x + start + i) * factor));
    }
}

// Each `share` of the rows adds to a row of `weight_sums` of its own.
void norm_backward(const bf16 *upstream, const bf16 *x, const bf16 *weight, bf16 *gradient, float *weight_sums, long rows, long width, long share, double epsilon) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (long first = 0; first < rows; first += share)
        for (long start = first * width; start < MIN(rows, first + share) * width; start += width) {
            float factor = inverse_size(x + start, width, epsilon), *sums = weight_sums + first / share * width;
            floats along = all(0);
            for (long i = 0; i < width; i += LANES) {
                floats product = load(upstream + start + i) * load(x + start + i) * factor;
                _mm512_storeu_ps(sums + i, _mm512_loadu_ps(sums + i) + product);
                along += product * load(weight + i);
            }
            float mean = _mm512_reduce_add_ps(along) / width * factor;
            for (long i = 0; i < width; i += LANES)
                store(gradient + start + i, (load(upstream + start + i) * load(weight + i) - load(x + start + i) * mean) * factor);
        }
}

// silu(gate) x up
void gate(const bf16 *gate, const bf16 *up, bf16 *y, long count) {
#pragma omp parallel for if (count > WORTH_THREADS / 4)
    for (long i = 0; i < count; i += LANES) store(y + i, rounded(load(gate + i) / (1 + exponential(-load(gate + i)))) * load(up + i));
}

void gate_backward(const bf16 *upstream, const bf16 *gate, const bf16 *up, bf16 *gate_gradient, bf16 *up_gradient, long count) {
#pragma omp parallel for if (count > WORTH_THREADS / 4)
    for (long i = 0; i < count; i += LANES) {
        floats x = load(gate + i), sigmoid = 1 / (1 + exponential(-x)), above = load(upstream + i) * sigmoid;
        store(gate_gradient + i, above * load(up + i) * (1 + x * (1 - sigmoid)));
        store(up_gradient + i, above * x);
    }
}

// GELU in its tanh form is x sigmoid(x (A + B x^2)). With `upstream`, the result is the gradient.
void gelu(const bf16 *x, const bf16 *upstream, bf16 *result, long count) {
    const float A = M_2_SQRTPI * M_SQRT2, B = A * 0.044715;
#pragma omp parallel for if (count > WORTH_THREADS / 4)
    for (long i = 0; i < count; i += LANES) {
        floats v = load(x + i), sigmoid = 1 / (1 + exponential(-v * (A + B * v * v)));
        if (upstream) store(result + i, load(upstream + i) * sigmoid * (1 + v * (1 - sigmoid) * (A + 3 * B * v * v)));
        else store(result + i, v * sigmoid);
    }
}

// x is [tokens][heads][size], and the angles are [tokens][size]. Backward, it is the transposed rotation.
void rotate(const bf16 *x, const bf16 *cos, const bf16 *sin, bf16 *y, long tokens, long heads, long size, long backward) {
#pragma omp parallel for if (tokens * heads * size > WORTH_THREADS)
    for (long token = 0; token < tokens; token++)
        for (long start = token * heads * size; start < (token + 1) * heads * size; start += size)
            for (long low = 0, high = size / 2; high < size; low += LANES, high += LANES) {
                const bf16 *c = cos + token * size, *s = sin + token * size;
                floats a = load(x + start + low), b = load(x + start + high);
                store(y + start + low, rounded(a * load(c + low)) + rounded(b * (backward ? load(s + high) : -load(s + low))));
                store(y + start + high, rounded(b * load(c + high)) + rounded(a * (backward ? -load(s + low) : load(s + high))));
            }
}
