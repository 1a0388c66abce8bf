// Norms, activations and rotations, in one pass each. The forward passes round where transformers' code does.
#include "threads.h"

typedef struct {
    const element *x, *weight, *upstream;
    element *result;
    float *weight_sums;
    long rows, width, rows_per_sum;
    float epsilon, offset;
} Norm;

INLINE float inverse_rms(const element *x, long width, float epsilon) {
    floats squares = splat(0);
    FOR_VECTORS(i, n, width) squares += load(x + i, n) * load(x + i, n);
    return 1 / sqrtf(lane_sum(squares) / width + epsilon);
}

static void norm_rows(void *job, Thread *thread) {
    const Norm p = *(Norm *)job;
    Range rows = own_share(thread, p.rows, 1);
    for (long start = rows.start * p.width; start < rows.end * p.width; start += p.width) {
        float factor = inverse_rms(p.x + start, p.width, p.epsilon);
        FOR_VECTORS(i, n, p.width) {
            floats unit = load(p.x + start + i, n) * factor;  // with an offset, as in Gemma, this is not rounded
            store(p.result + start + i, (load(p.weight + i, n) + p.offset) * (p.offset ? unit : rounded(unit)), n);
        }
    }
}

static void norm_gradient_rows(void *job, Thread *thread) {
    const Norm p = *(Norm *)job;
    Range rows = own_share(thread, p.rows, p.rows_per_sum);
    for (long row = rows.start; row < rows.end; row++) {
        const element *x = p.x + row * p.width, *upstream = p.upstream + row * p.width;
        float factor = inverse_rms(x, p.width, p.epsilon), *sums = p.weight_sums + row / p.rows_per_sum * p.width;
        floats along = splat(0);
        FOR_VECTORS(i, n, p.width) {
            floats product = load(upstream + i, n) * load(x + i, n) * factor;
            store_floats(sums + i, load_floats(sums + i, n) + product, n);
            along += product * (load(p.weight + i, n) + p.offset);
        }
        float mean = lane_sum(along) / p.width * factor;
        FOR_VECTORS(i, n, p.width)
            store(p.result + row * p.width + i, (load(upstream + i, n) * (load(p.weight + i, n) + p.offset) - load(x + i, n) * mean) * factor, n);
    }
}

// y = x / rms(x) * (weight + offset)
KERNEL rms_norm(const element *x, const element *weight, element *y, long rows, long width, double epsilon, double offset) {
    return run_threads(norm_rows, &(Norm){x, weight, NULL, y, NULL, rows, width, 0, epsilon, offset}, rows * width > WORTH_THREADS);
}

// The weight's gradient is added to [rows / rows_per_sum][width], whose rows the caller sums.
KERNEL rms_norm_backward(
    const element *upstream, const element *x, const element *weight, element *gradient, float *weight_sums,
    long rows, long width, long rows_per_sum, double epsilon, double offset
) {
    Norm norm = {x, weight, upstream, gradient, weight_sums, rows, width, rows_per_sum, epsilon, offset};
    return run_threads(norm_gradient_rows, &norm, rows * width > WORTH_THREADS);
}

// Computes an activation, or with `upstream` the gradients of x and of `up`.
typedef struct { const element *x, *up, *upstream; element *result, *up_result; long count; } Activation;

static void swiglu_values(void *job, Thread *thread) {
    const Activation p = *(Activation *)job;
    Range own = own_share(thread, p.count, LANES);
    FOR_VECTORS(offset, n, own.end - own.start) {
        long i = own.start + offset;
        floats x = load(p.x + i, n), up = load(p.up + i, n), open = sigmoid(x);
        if (!p.upstream) {
            store(p.result + i, rounded(x * open) * up, n);
            continue;
        }
        floats passed = load(p.upstream + i, n) * open;
        store(p.result + i, passed * up * (1 + x * (1 - open)), n);
        store(p.up_result + i, passed * x, n);
    }
}

// GELU in its tanh form is x sigmoid(x (A + B x^2)).
static void gelu_values(void *job, Thread *thread) {
    const Activation p = *(Activation *)job;
    const float A = 1.59576912f, B = A * 0.044715f;  // A = 2 sqrt(2 / pi)
    Range own = own_share(thread, p.count, LANES);
    FOR_VECTORS(offset, n, own.end - own.start) {
        long i = own.start + offset;
        floats x = load(p.x + i, n), open = sigmoid(x * (A + B * x * x));
        store(p.result + i, p.upstream ? load(p.upstream + i, n) * open * (1 + x * (1 - open) * (A + 3 * B * x * x)) : x * open, n);
    }
}

static bool activate(Work *work, Activation activation) { return run_threads(work, &activation, activation.count > WORTH_THREADS / 4); }

// y = silu(gate) * up
KERNEL swiglu(const element *gate, const element *up, element *y, long count) {
    return activate(swiglu_values, (Activation){gate, up, NULL, y, NULL, count});
}

KERNEL swiglu_backward(const element *upstream, const element *gate, const element *up, element *gate_gradient, element *up_gradient, long count) {
    return activate(swiglu_values, (Activation){gate, up, upstream, gate_gradient, up_gradient, count});
}

KERNEL gelu(const element *x, element *y, long count) { return activate(gelu_values, (Activation){x, NULL, NULL, y, NULL, count}); }

KERNEL gelu_backward(const element *upstream, const element *x, element *gradient, long count) {
    return activate(gelu_values, (Activation){x, NULL, upstream, gradient, NULL, count});
}

typedef struct { const element *x, *cos, *sin; element *y; long tokens, heads, size, is_backward; } Rotation;

static void rotate_tokens(void *job, Thread *thread) {
    const Rotation p = *(Rotation *)job;
    Range tokens = own_share(thread, p.tokens, 1);
    for (long head = tokens.start * p.heads; head < tokens.end * p.heads; head++) {
        const element *x = p.x + head * p.size, *cos = p.cos + head / p.heads * p.size, *sin = p.sin + head / p.heads * p.size;
        FOR_VECTORS(low, n, p.size / 2) {
            long high = low + p.size / 2;
            floats a = load(x + low, n), b = load(x + high, n), sin_low = -load(sin + low, n), sin_high = load(sin + high, n);
            store(p.y + head * p.size + low, rounded(a * load(cos + low, n)) + rounded(b * (p.is_backward ? sin_high : sin_low)), n);
            store(p.y + head * p.size + high, rounded(b * load(cos + high, n)) + rounded(a * (p.is_backward ? sin_low : sin_high)), n);
        }
    }
}

// Rotary position embedding of [tokens][heads][size], by angles [tokens][size]. The backward pass is its transpose.
KERNEL rotate(const element *x, const element *cos, const element *sin, element *y, long tokens, long heads, long size, long is_backward) {
    return run_threads(rotate_tokens, &(Rotation){x, cos, sin, y, tokens, heads, size, is_backward}, tokens * heads * size > WORTH_THREADS);
}

typedef struct { const element *from; element *to; const long *places; long rows, width; } Scatter;

static void scatter_share(void *job, Thread *thread) {
    const Scatter p = *(Scatter *)job;
    Range rows = own_share(thread, p.rows, 1);
    for (long row = rows.start; row < rows.end; row++) memcpy(p.to + p.places[row] * p.width, p.from + row * p.width, p.width * sizeof(element));
}

// to[places[row]] = from[row]
KERNEL scatter_rows(const element *from, element *to, const long *places, long rows, long width) {
    return run_threads(scatter_share, &(Scatter){from, to, places, rows, width}, rows * width > WORTH_THREADS / 8);
}
