// The vector layer: all that differs between instruction sets and dtypes.
//
// The build sets LANES, the floats in a register, and BF16, which is 1 if tensors hold bf16. Arithmetic is in fp32.
// These are the compiler's generic vectors, so the same source becomes AVX2, AVX-512 or NEON.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

// Marks a function that Python calls. It takes only pointers, longs and doubles, and returns false if it ran out of memory.
#define KERNEL __attribute__((visibility("default"))) int
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(n, unit) (((n) + (unit) - 1) / (unit))
#define ROUND_UP(n, unit) (CEIL_DIV(n, unit) * (unit))
#define CACHE_LINE 64
#define ROUNDING_SHIFT 0x1.8p23f  // adding it rounds a float to a whole number, which lands in the lowest bits

// Steps `i` through `count` values a vector at a time. `n` lanes are in use: all of them, except in the last vector.
#define FOR_VECTORS(i, n, count) for (long i = 0, n; (n = MIN(LANES, (count) - i)) > 0; i += LANES)

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t word __attribute__((aligned(2), may_alias));  // one fp32 value, or two neighbouring bf16 values

INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats select_lanes(words mask, floats yes, floats no) { return (floats)((mask & (words)yes) | (~mask & (words)no)); }

// Gives `b` where either is NaN.
INLINE floats maximum(floats a, floats b) {
#if defined(__AVX2__) && LANES == 8  // without mask registers, selecting takes four instructions
    return (floats)_mm256_max_ps((__m256)a, (__m256)b);
#else
    return select_lanes((words)(a > b), a, b);
#endif
}

INLINE void prefetch_bytes(const void *from, long bytes) {
    for (long byte = 0; byte < bytes; byte += CACHE_LINE) __builtin_prefetch((const char *)from + byte, 0, 2);
}

// Reads `bytes` of a vector and leaves zeros after them. Nothing beyond is touched.
INLINE words load_bytes(const void *from, long bytes) {
    if (__builtin_expect(bytes == sizeof(words), 1)) return *(const words *)from;
    words part = {0};
    memcpy(&part, from, bytes);
    return part;
}

INLINE floats load_floats(const float *from, long n) { return (floats)load_bytes(from, 4 * n); }

INLINE void store_floats(float *to, floats values, long n) {
    if (__builtin_expect(n == LANES, 1)) *(floats *)to = values;
    else memcpy(to, &(floats[]){values}, 4 * n);
}

#if BF16
#define PER_WORD 2
typedef uint16_t element;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE floats widened(halves values) {
#ifdef __AVX512F__  // gcc would convert each half apart
    return (floats)((words)_mm512_cvtepu16_epi32((__m256i)values) << 16);
#else
    return (floats)(__builtin_convertvector(values, words) << 16);
#endif
}

// Rounds to the nearest bf16, with ties to even.
INLINE halves narrowed(floats values) {
#ifdef __AVX512BF16__
    return (halves)_mm512_cvtneps_pbh((__m512)values);
#else
    words bits = (words)values, nearest = bits + 0x7FFF + (bits >> 16 & 1);
    return __builtin_convertvector((words)select_lanes((words)(values == values), (floats)nearest, splat(NAN)) >> 16, halves);
#endif
}

INLINE floats load(const element *from, long n) {
    if (__builtin_expect(n == LANES, 1)) return widened(*(const halves *)from);
    halves part = {0};
    memcpy(&part, from, 2 * n);
    return widened(part);
}

INLINE void store(element *to, floats values, long n) {
    if (__builtin_expect(n == LANES, 1)) *(halves *)to = narrowed(values);
    else memcpy(to, &(halves[]){narrowed(values)}, 2 * n);
}

// Rounds values to the tensors' dtype, as the model's own code does between its operations.
INLINE floats rounded(floats values) { return widened(narrowed(values)); }

INLINE words broadcast_word(const element *from) { return (words){0} + *(const word *)from; }

// Adds to each lane's sum the dot product of that lane's two words.
INLINE floats add_products(floats sums, words a, words b) {
#ifdef __AVX512BF16__
    return (floats)_mm512_dpbf16_ps((__m512)sums, (__m512bh)a, (__m512bh)b);
#else
    return sums + (floats)(a << 16) * (floats)(b << 16) + (floats)(a & 0xFFFF0000) * (floats)(b & 0xFFFF0000);
#endif
}
#else
#define PER_WORD 1
typedef float element;
typedef float aliased_float __attribute__((may_alias));  // packing writes them as words

INLINE floats load(const element *from, long n) { return load_floats(from, n); }
INLINE void store(element *to, floats values, long n) { store_floats(to, values, n); }
INLINE floats rounded(floats values) { return values; }
INLINE words broadcast_word(const element *from) { return (words)splat(*(const aliased_float *)from); }
INLINE floats add_products(floats sums, words a, words b) { return sums + (floats)a * (floats)b; }
#endif

// VNNI multiplies unsigned bytes by signed ones. XOR with this adds 128 to each signed byte of a word.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define BYTE_OFFSET 0x80808080
#else
#define BYTE_OFFSET 0
#endif

// Adds to each lane's integer the dot product of that lane's four bytes, from -127 to 127. Those of `a` have BYTE_OFFSET.
INLINE words add_byte_products(words sums, words a, words b) {
#if defined(__AVX512VNNI__)
    return (words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
    return (words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#elif defined(__AVX512BW__)  // with the signs of `a` moved to `b`, a pair of products fits in 16 bits
    __m512i flipped = _mm512_mask_sub_epi8((__m512i)b, _mm512_movepi8_mask((__m512i)a), _mm512_setzero_si512(), (__m512i)b);
    return sums + (words)_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)a), flipped), _mm512_set1_epi16(1));
#elif defined(__AVX2__) && LANES == 8
    __m256i flipped = _mm256_sign_epi8((__m256i)b, (__m256i)a);
    return sums + (words)_mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)a), flipped), _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
    return (words)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b);
#else
    UNROLLED for (int shift = 0; shift < 32; shift += 8) sums += (words)(((ints)(a << shift) >> 24) * ((ints)(b << shift) >> 24));
    return sums;
#endif
}

// The shuffle patterns that interleave two vectors. A quad is four lanes, and AVX2 is slow to move single lanes out of theirs.
// So the first pair interleaves lanes within each quad, and the second interleaves whole quads.
#define QUAD(first) first, first + 1, first + 2, first + 3
#define PAIRS(first) first, first + LANES, first + 1, first + 1 + LANES
#if LANES == 4
#define BY_LANES(half) PAIRS(2 * half)
#define BY_QUADS(half) QUAD(4 * half)
#elif LANES == 8
#define BY_LANES(half) PAIRS(2 * half), PAIRS(2 * half + 4)
#define BY_QUADS(half) QUAD(4 * half), QUAD(4 * half + 8)
#else
#define BY_LANES(half) PAIRS(2 * half), PAIRS(2 * half + 4), PAIRS(2 * half + 8), PAIRS(2 * half + 12)
#define BY_QUADS(half) QUAD(8 * half), QUAD(8 * half + 16), QUAD(8 * half + 4), QUAD(8 * half + 20)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (words){lanes})
#endif
#define LOG_LANES __builtin_ctz(LANES)

typedef struct { floats low, high; } Interleaved;

// One of the LOG_LANES rounds of a transposition or a reduction. The first two stay within quads.
INLINE Interleaved interleave(int round, floats a, floats b) {
    if (round < 2) return (Interleaved){SHUFFLE(a, b, BY_LANES(0)), SHUFFLE(a, b, BY_LANES(1))};
    return (Interleaved){SHUFFLE(a, b, BY_QUADS(0)), SHUFFLE(a, b, BY_QUADS(1))};
}

// Transposes each square of 4 x 4 lanes, and then the square of those squares.
INLINE void transpose(words rows[LANES]) {
    UNROLLED for (int round = 0; round < LOG_LANES; round++) {
        words next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            int step = round < 2 ? 1 : 4, gap = round < 2 ? 2 : LANES / 2, from = i + i / gap * gap, to = i + i / step * step;
            Interleaved both = interleave(round, (floats)rows[from], (floats)rows[from + gap]);
            next[to] = (words)both.low, next[to + step] = (words)both.high;
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

// Lane i of the result is the sum of rows[i], which is overwritten.
INLINE floats row_sums(floats rows[LANES]) {
    UNROLLED for (int round = 0; round < LOG_LANES; round++)
        UNROLLED for (int i = 0; i < LANES / 2 >> round; i++) {
            int gap = round < 2 ? 2 - round : LANES / 2 >> round, from = i + i / gap * gap;
            Interleaved both = interleave(round, rows[from], rows[from + gap]);
            rows[i] = both.low + both.high;
        }
    return rows[0];
}

INLINE float lane_sum(floats v) {
    UNROLLED for (int round = 0; round < LOG_LANES; round++) v = interleave(round, v, v).low + interleave(round, v, v).high;
    return v[0];
}

INLINE float lane_max(floats v) {
    UNROLLED for (int round = 0; round < LOG_LANES; round++) v = maximum(interleave(round, v, v).low, interleave(round, v, v).high);
    return v[0];
}

// Below this, `exponential` gives 0 in place of 1e-26 or less, which keeps slow subnormal numbers out of later products.
#define LEAST_EXPONENT -60.f

// Needs x <= 88. exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where seven terms of the series are good to 2e-7. NaN stays NaN.
INLINE floats exponential(floats x) {
    floats shifted = x * 1.44269504f + ROUNDING_SHIFT, n = shifted - ROUNDING_SHIFT;
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first of which multiplies exactly
    floats series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    floats power = (floats)(((words)shifted + 127) << 23);
    return (floats)((words)(series * power) & ~(words)(x < LEAST_EXPONENT));
}

INLINE floats sigmoid(floats x) { return 1 / (1 + exponential(-maximum(splat(LEAST_EXPONENT), x))); }
