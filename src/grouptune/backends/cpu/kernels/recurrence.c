// The recurrent layers' step for one new token. `slots` is [2][rows]: where each row's state is read, and where it is written.
//
// Rows that are padding all write one spare slot, in any order. Nothing that is kept depends on it.
#include "threads.h"

#define STRIP 4  // vectors: the width of a strip of a state's columns, which stays in the L1 cache between the two passes
#define NORM_EPSILON 1e-6f

typedef struct {
    const element *inputs, *weight, *bias;
    element *states, *outputs;
    const long *slots;
    long rows, channels, width;
} Convolution;

static void convolve_channels(void *job, Thread *thread) {
    const Convolution p = *(Convolution *)job;
    Range own = own_share(thread, p.channels, 2 * CACHE_LINE);
    long kept = p.width - 1, count = own.end - own.start;
    if (!count) return;
    element *taps = scratch(thread, p.width * count * sizeof(element));  // [width][count]
    for (long channel = 0; channel < count; channel++)
        for (long tap = 0; tap < p.width; tap++) taps[tap * count + channel] = p.weight[(own.start + channel) * p.width + tap];

    for (long row = 0; row < p.rows; row++) {
        const element *source = p.states + p.slots[row] * kept * p.channels + own.start, *input = p.inputs + row * p.channels + own.start;
        element *target = p.states + p.slots[p.rows + row] * kept * p.channels + own.start;
        FOR_VECTORS(i, n, count) {
            floats sum = p.bias ? load(p.bias + own.start + i, n) : splat(0);
            for (long tap = 0; tap < p.width; tap++) {
                floats x = load(tap < kept ? source + tap * p.channels + i : input + i, n);
                sum += x * load(taps + tap * count + i, n);
                if (tap) store(target + (tap - 1) * p.channels + i, x, n);
            }
            store(p.outputs + row * p.channels + own.start + i, sum, n);
        }
    }
}

// inputs and outputs are [rows][channels], weight [channels][width], and states [slots][width - 1][channels].
KERNEL convolve_step(
    const element *inputs, const element *weight, const element *bias, element *states, const long *slots, element *outputs,
    long rows, long channels, long width
) {
    Convolution job = {inputs, weight, bias, states, outputs, slots, rows, channels, width};
    return run_threads(convolve_channels, &job, rows * channels * width > WORTH_THREADS);
}

typedef struct {
    const element *queries, *keys, *values;
    const float *log_decays, *rates;
    float *states;
    const long *slots;
    element *outputs;
    long rows, heads, key_heads, key_size, value_size;
    bool is_delta_rule;
} Recurrence;

// Converts a query or a key to fp32. For the delta rule, it is also normalised to `length`.
INLINE void widen(float *to, const element *from, long size, bool is_normalised, float length) {
    floats squares = splat(0);
    FOR_VECTORS(i, n, size) squares += load(from + i, n) * load(from + i, n);
    float factor = is_normalised ? length / sqrtf(lane_sum(squares) + NORM_EPSILON) : 1;
    FOR_VECTORS(i, n, size) store_floats(to + i, load(from + i, n) * factor, n);
}

// Updates and reads one strip of a head's state: all its rows, and `vectors` vectors of `n` columns each.
INLINE void recur_strip(
    const Recurrence *p, const float *query, const float *key, const float *source, float *target,
    const element *value, element *output, float decay, float rate, int vectors, long n
) {
    floats written[STRIP] = {0}, read[STRIP] = {0};
    if (p->is_delta_rule)
        for (long k = 0; k < p->key_size; k++)
            UNROLLED for (int v = 0; v < vectors; v++) written[v] += key[k] * load_floats(source + k * p->value_size + v * LANES, n);
    UNROLLED for (int v = 0; v < vectors; v++) written[v] = rate * (load(value + v * LANES, n) - decay * written[v]);
    for (long k = 0; k < p->key_size; k++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            floats state = decay * load_floats(source + k * p->value_size + v * LANES, n) + key[k] * written[v];
            store_floats(target + k * p->value_size + v * LANES, state, n);
            read[v] += query[k] * state;
        }
    UNROLLED for (int v = 0; v < vectors; v++) store(output + v * LANES, read[v], n);
}

static void recur_heads(void *job, Thread *thread) {
    const Recurrence p = *(Recurrence *)job;
    Range own = own_share(thread, p.rows * p.heads, 1);
    float *query = scratch(thread, 2 * p.key_size * sizeof(float)), *key = query + p.key_size;
    for (long at = own.start; at < own.end; at++) {
        long row = at / p.heads, head = at % p.heads, size = p.key_size * p.value_size, column = 0;
        long shared = (row * p.key_heads + head / (p.heads / p.key_heads)) * p.key_size;
        widen(query, p.queries + shared, p.key_size, p.is_delta_rule, 1 / sqrtf(p.key_size));
        widen(key, p.keys + shared, p.key_size, p.is_delta_rule, 1);
        const float *source = p.states + (p.slots[row] * p.heads + head) * size;
        float *target = p.states + (p.slots[p.rows + row] * p.heads + head) * size, decay = expf(p.log_decays[at]);
        // The state comes from main memory, and the hardware's prefetcher cannot follow a read in strips.
        for (long i = 0; i < size; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(source + i);
        const element *value = p.values + at * p.value_size;
        element *output = p.outputs + at * p.value_size;
        for (; column + STRIP * LANES <= p.value_size; column += STRIP * LANES)
            recur_strip(&p, query, key, source + column, target + column, value + column, output + column, decay, p.rates[at], STRIP, LANES);
        for (; column < p.value_size; column += LANES)
            recur_strip(&p, query, key, source + column, target + column, value + column, output + column, decay, p.rates[at], 1, MIN(LANES, p.value_size - column));
    }
}

// queries and keys are [rows][key_heads][key_size], values and outputs [rows][heads][value_size], log_decays and rates
// [rows][heads], and states [slots][heads][key_size][value_size].
KERNEL recur_step(
    const element *queries, const element *keys, const element *values, const float *log_decays, const float *rates,
    float *states, const long *slots, element *outputs,
    long rows, long heads, long key_heads, long key_size, long value_size, long is_delta_rule
) {
    Recurrence job = {queries, keys, values, log_decays, rates, states, slots, outputs, rows, heads, key_heads, key_size, value_size, is_delta_rule};
    return run_threads(recur_heads, &job, rows * heads * key_size * value_size > WORTH_THREADS);
}
