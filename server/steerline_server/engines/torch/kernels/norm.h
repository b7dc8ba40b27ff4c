// RMSNorm of one row, for norm.c and block.c.

#pragma once

#include "arithmetic.h"

// out = x / sqrt(mean(x^2) + epsilon) * weight. Each is [width].
INLINE void normalise(real *out, const float *x, const float *weight, int64_t width, double epsilon) {
    float squares = 0;
#pragma omp simd simdlen(16) reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / width + epsilon);
    VECTORISED for (int64_t i = 0; i < width; i++) out[i] = narrow(x[i] * scale * weight[i]);
}

// The same of a row of `real`. `out` may be `x`.
INLINE void normalise_reals(real *out, const real *x, const float *weight, int64_t width, double epsilon) {
    float widened[width];
    VECTORISED for (int64_t i = 0; i < width; i++) widened[i] = widen(x[i]);
    normalise(out, widened, weight, width, epsilon);
}
