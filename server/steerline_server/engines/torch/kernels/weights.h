// How a panel's weights lie in memory. Usually they are of the type `real`. With -DBFLOAT16_WEIGHTS or
// -DFLOAT16_WEIGHTS, they are in a checkpoint's half precision while `real` is float32, and are widened as they are
// read. That is exact, so a product gives the very bits that it would from float32 weights, for half the memory.
//
//   stored_vector    the weights that fill one register
//   widen_vector(w)  that register
//   square           the smallest piece of a panel that lies together in its transpose too

#pragma once

#include "arithmetic.h"

#if defined(BFLOAT16_WEIGHTS) || defined(FLOAT16_WEIGHTS)
// Only x86 with AVX2 or more keeps such weights.
enum { WIDENS = 1 };
typedef uint16_t stored_vector __attribute__((vector_size(2 * LANES), may_alias, aligned(2)));
typedef uint16_t square;  // one weight

INLINE words widen_vector(stored_vector weights) {
#if defined(BFLOAT16_WEIGHTS) && defined(__AVX512F__)
    return (words)_mm512_cvtepu16_epi32((__m256i)weights) << 16;
#elif defined(BFLOAT16_WEIGHTS)
    return (words)_mm256_cvtepu16_epi32((__m128i)weights) << 16;
#elif defined(__AVX512F__)
    return (words)_mm512_cvtph_ps((__m256i)weights);
#else
    return (words)_mm256_cvtph_ps((__m128i)weights);
#endif
}
#else
enum { WIDENS = 0 };
typedef words stored_vector;
#ifdef BFLOAT16
typedef uint64_t square __attribute__((may_alias, aligned(2)));  // 2 inputs by 2 outputs
#else
typedef word square;  // one weight
#endif

INLINE words widen_vector(stored_vector weights) { return weights; }
#endif

#ifdef BFLOAT16
// Turns [a b c d] into [a c b d].
INLINE square transposed_square(square weights) {
    uint64_t a_and_d = weights & 0xffff00000000ffff;
    uint64_t b = weights & 0x00000000ffff0000;
    uint64_t c = weights & 0x0000ffff00000000;
    return a_and_d | (b << 16) | (c >> 16);
}
#else
INLINE square transposed_square(square weights) { return weights; }
#endif
