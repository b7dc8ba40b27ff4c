// What the kernels have in common. They are compiled for float32 or, with -DBFLOAT16, for bfloat16. `real` is that
// type, and weights.h has those of the weights. Sums are in float32 or wider, and a NaN that comes in always goes out.

#pragma once

#include <math.h>
#include <stdint.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

// How many floats a vector register holds, and how many such registers there are.
#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX__)
enum { LANES = 8, REGISTERS = 16 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

enum { CACHE_LINE = 64 };          // bytes
enum { WORTH_THREADS = 1 << 15 };  // a pass over fewer numbers than this is faster on one thread

// An UNROLLED loop has a constant count, so the small arrays that it indexes can live in registers.
#define UNROLLED _Pragma("GCC unroll 16")
#define VECTORISED _Pragma("omp simd simdlen(LANES)")
#define INLINE static inline __attribute__((always_inline))

// A word is 32 bits: one float32, or two neighbouring bfloat16. Products are taken a word at a time.
typedef uint32_t word __attribute__((may_alias, aligned(2)));
// A vector register of words, and one of floats. A cast from one to the other keeps the bits.
typedef uint32_t words __attribute__((vector_size(4 * LANES), may_alias, aligned(4)));
typedef float floats __attribute__((vector_size(4 * LANES), may_alias, aligned(4)));

typedef union {
    float value;
    uint32_t bits;
} float_bits;

INLINE uint32_t bits_of(float x) { return (float_bits){.value = x}.bits; }
INLINE float from_bits(uint32_t bits) { return (float_bits){.bits = bits}.value; }

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Each type has four functions:
//   widen(x)                    x as a float32, exactly
//   widen_lanes(x)              the same of x[0] to x[LANES - 1], as a register
//   narrow(x)                   the `real` that is nearest to x
//   add_dot(sum, each, shared)  in each lane l, sum[l] + the dot product of the words each[l] and shared
#ifdef BFLOAT16
typedef uint16_t real;  // the upper half of a float32's bits

enum { QUIET_NAN = 0x7fc00000 };

INLINE float widen(real x) { return from_bits((uint32_t)x << 16); }

INLINE floats widen_lanes(const real *x) {
#if defined(__AVX512F__)
    words in_lower_halves = (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)x));
#elif defined(__AVX2__)
    words in_lower_halves = (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)x));
#else  // GCC makes slow code of this for wide vectors
    words in_lower_halves;
    UNROLLED for (int l = 0; l < LANES; l++) in_lower_halves[l] = x[l];
#endif
    return (floats)(in_lower_halves << 16);
}

INLINE real narrow(float x) {
    // Adding just under half of the last kept bit carries into it if the dropped bits are over half. A tie carries
    // only if that bit is odd, and so goes to the even neighbour. The same sum could turn a NaN into a number.
    uint32_t bits = bits_of(x);
    uint32_t is_odd = bits >> 16 & 1;
    int is_number = x == x;
    uint32_t rounded = is_number ? bits + 0x7fff + is_odd : QUIET_NAN;
    return rounded >> 16;
}

INLINE floats add_dot(floats sum, words each, uint32_t shared) {
    words in_every_lane = (words){0} + shared;
#ifdef __AVX512BF16__
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(each), "v"(in_every_lane));
    return sum;
#else
    // Keep this form: with a second `+=`, GCC 12 spills a tile's sums, and a product of few rows is 1.4 times slower.
    sum += (floats)(each << 16) * (floats)(in_every_lane << 16);  // the words' lower halves, widened,
    return sum + (floats)(each & 0xffff0000) * (floats)(in_every_lane & 0xffff0000);  // and their upper halves
#endif
}
#else
typedef float real;

INLINE float widen(real x) { return x; }
INLINE floats widen_lanes(const real *x) { return *(const floats *)x; }
INLINE real narrow(float x) { return x; }
INLINE floats add_dot(floats sum, words each, uint32_t shared) { return sum + (floats)each * from_bits(shared); }
#endif

enum { REALS_PER_WORD = sizeof(word) / sizeof(real) };

// Returns e^x, to float32's precision between e^-87 and e^88. Unlike expf, it vectorises.
//
//   e^x = 2^n * e^r,  where n = round(x / ln 2) and r = x - n ln 2, so that |r| <= 0.35
INLINE float exponential(float x) {
    const float log2_e = 1.44269504f;
    // ln 2 is their difference. The first has so few bits that n times it is exact.
    const float ln2_coarse = 0.693359375f;
    const float ln2_excess = 2.12194440e-4f;
    // A float this large has no bits for a fraction. So adding it rounds to an integer, which lands in the low bits.
    const float rounder = 0x1.8p23f;
    enum { EXPONENT_BIAS = 127, FRACTION_BITS = 23 };

    // At these bounds 2^n becomes infinite, and zero. A NaN passes both.
    float bounded = x;
    if (x > 89) {
        bounded = 89;
    } else if (x < -88) {
        bounded = -88;
    }
    float n_in_low_bits = bounded * log2_e + rounder;
    float n = n_in_low_bits - rounder;
    float r = bounded - n * ln2_coarse + n * ln2_excess;

    // e^r = 1 + r + r^2/2! + ... + r^7/7!, by Horner's rule
    float series = 1 / 720.f + r * (1 / 5040.f);
    series = 1 / 120.f + r * series;
    series = 1 / 24.f + r * series;
    series = 1 / 6.f + r * series;
    series = 1 / 2.f + r * series;
    series = 1 + r * series;
    series = 1 + r * series;

    float two_to_the_n = from_bits((bits_of(n_in_low_bits) + EXPONENT_BIAS) << FRACTION_BITS);
    return series * two_to_the_n;
}
