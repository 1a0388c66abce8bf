// Sixteen numbers at a time, with AVX512-BF16. Values are stored in bf16 and added up in fp32.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))
#define LANES 16

typedef uint16_t bf16;
typedef __m512 floats;

INLINE floats all(float value) { return _mm512_set1_ps(value); }
INLINE __m512i widened(const bf16 *from) { return _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)); }
INLINE floats load(const bf16 *from) { return (floats)_mm512_slli_epi32(widened(from), 16); }
INLINE void store(bf16 *to, floats values) { _mm256_storeu_si256((void *)to, (__m256i)_mm512_cvtneps_pbh(values)); }

// As if the values had been stored: the model's own code rounds between its operations.
INLINE floats rounded(floats values) {
    return (floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(values)), 16);
}

// Where exp is 0 or infinite in fp32 anyway. NaN passes through.
INLINE floats bounded(floats x) { return _mm512_min_ps(all(200), _mm512_max_ps(all(-200), x)); }

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where seven terms of the series are good to 2e-7.
INLINE floats exponential(floats x) {
    x = bounded(x);
    floats n = _mm512_roundscale_ps(x * (float)M_LOG2E, _MM_FROUND_TO_NEAREST_INT);
    floats r = _mm512_fnmadd_ps(n, all((float)M_LN2), x);
    floats tail = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
    return _mm512_scalef_ps(1 + r * (1 + r * (0.5f + r * tail)), n);
}

// Four perfect shuffles transpose a square of 16 x 16 words.
INLINE void transpose(__m512i rows[LANES]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    UNROLLED for (int round = 0; round < 4; round++) {
        __m512i next[LANES];
        UNROLLED for (int i = 0; i < 8; i++) {
            next[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + 8]);
            next[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + 8]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}
