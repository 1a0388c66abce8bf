// Passes over logits, [rows][width]. `scale` is one over the temperature.
#include "vectors.h"

// Each row's log of the sum of exponentials.
void normalisers(const bf16 *logits, float *result, long rows, long width, double scale) {
#pragma omp parallel for
    for (long row = 0; row < rows; row++) {
        const bf16 *own = logits + row * width;
        floats most = all(-INFINITY), total = all(0);
        for (long i = 0; i < width; i += LANES) most = _mm512_max_ps(most, load(own + i));
        float top = _mm512_reduce_max_ps(most);
        for (long i = 0; i < width; i += LANES) total += exponential((load(own + i) - top) * (float)scale);
        result[row] = top * scale + logf(_mm512_reduce_add_ps(total));
    }
}

// In place: each row's probabilities, times its factor.
void probabilities(bf16 *logits, const float *normalisers, const float *factors, long rows, long width, double scale) {
#pragma omp parallel for
    for (long row = 0; row < rows; row++)
        for (bf16 *at = logits + row * width; at < logits + (row + 1) * width; at += LANES)
            store(at, exponential(load(at) * (float)scale - normalisers[row]) * factors[row]);
}

// For the sampler: weights in proportion to the probabilities, with each row's normaliser and entropy.
void weigh_tokens(const float *logits, float *weights, float *normalisers, float *entropies, long rows, long width, double scale) {
#pragma omp parallel for
    for (long row = 0; row < rows; row++) {
        floats most = all(-INFINITY), total = all(0), moment = all(0);
        for (long i = row * width; i < (row + 1) * width; i += LANES) most = _mm512_max_ps(most, _mm512_loadu_ps(logits + i));
        float top = _mm512_reduce_max_ps(most);
        for (long i = row * width; i < (row + 1) * width; i += LANES) {
            floats x = bounded((_mm512_loadu_ps(logits + i) - top) * (float)scale), weight = exponential(x);
            _mm512_storeu_ps(weights + i, weight);
            total += weight, moment += weight * x;
        }
        float sum = _mm512_reduce_add_ps(total);
        normalisers[row] = top * scale + logf(sum);
        entropies[row] = logf(sum) - _mm512_reduce_add_ps(moment) / sum;
    }
}
