// Softmax and log-normalisers of logits, [rows][width]. `scale` is one over the temperature.
#include "threads.h"

#define SUMMED_AT_ONCE 1024  // a running sum over a whole vocabulary would round the many tiny terms away

typedef struct {
    void *logits;
    float *normalisers, *weights, *entropies;
    const float *factors;
    long rows, width;
    float scale;
} Softmax;

// Loads one vector of a row's logits, with -inf in the lanes past the row's end.
INLINE floats load_logits(bool is_fp32, const void *logits, long i, long n) {
    floats values = is_fp32 ? load_floats((const float *)logits + i, n) : load((const element *)logits + i, n);
    for (long lane = n; lane < LANES; lane++) values[lane] = -INFINITY;
    return values;
}

// Computes each row's log-normaliser. For the sampler, whose logits are fp32, it also writes the weights and entropies.
INLINE void normalise_rows(bool for_sampler, const Softmax p, Range rows) {
    for (long row = rows.start; row < rows.end; row++) {
        floats most = splat(-INFINITY), total = splat(0), moment = splat(0);
        FOR_VECTORS(i, n, p.width) most = maximum(most, load_logits(for_sampler, p.logits, row * p.width + i, n));
        float top = lane_max(most);
        for (long first = 0; first < p.width; first += SUMMED_AT_ONCE) {
            floats part = splat(0), moment_part = splat(0);
            FOR_VECTORS(i, n, MIN(SUMMED_AT_ONCE, p.width - first)) {
                long place = row * p.width + first + i;
                floats x = (load_logits(for_sampler, p.logits, place, n) - top) * p.scale, weight = exponential(x);
                part += weight;
                if (!for_sampler) continue;
                store_floats(p.weights + place, weight, n);
                moment_part += weight * maximum(splat(LEAST_EXPONENT), x);
            }
            total += part, moment += moment_part;
        }
        float sum = lane_sum(total);
        p.normalisers[row] = top * p.scale + logf(sum);
        if (for_sampler) p.entropies[row] = logf(sum) - lane_sum(moment) / sum;
    }
}

static void scorer_rows(void *job, Thread *thread) { normalise_rows(false, *(Softmax *)job, own_share(thread, ((Softmax *)job)->rows, 1)); }
static void sampler_rows(void *job, Thread *thread) { normalise_rows(true, *(Softmax *)job, own_share(thread, ((Softmax *)job)->rows, 1)); }

static void probability_rows(void *job, Thread *thread) {
    const Softmax p = *(Softmax *)job;
    Range rows = own_share(thread, p.rows, 1);
    for (long row = rows.start; row < rows.end; row++) {
        element *logits = (element *)p.logits + row * p.width;
        float normaliser = p.normalisers[row], factor = p.factors[row];
        FOR_VECTORS(i, n, p.width) store(logits + i, exponential(load(logits + i, n) * p.scale - normaliser) * factor, n);
    }
}

static bool run_softmax(Work *work, Softmax softmax) { return run_threads(work, &softmax, softmax.rows * softmax.width > WORTH_THREADS); }

// Writes each row's log of the sum of exponentials.
KERNEL log_normalisers(element *logits, float *normalisers, long rows, long width, double scale) {
    return run_softmax(scorer_rows, (Softmax){logits, normalisers, .rows = rows, .width = width, .scale = scale});
}

// Overwrites each row of logits with its probabilities, times the row's factor.
KERNEL scaled_probabilities(element *logits, float *normalisers, const float *factors, long rows, long width, double scale) {
    return run_softmax(probability_rows, (Softmax){logits, normalisers, .factors = factors, .rows = rows, .width = width, .scale = scale});
}

// Writes weights in proportion to the probabilities, and each row's normaliser and entropy.
KERNEL weigh_tokens(float *logits, float *weights, float *normalisers, float *entropies, long rows, long width, double scale) {
    return run_softmax(sampler_rows, (Softmax){logits, normalisers, weights, entropies, .rows = rows, .width = width, .scale = scale});
}
