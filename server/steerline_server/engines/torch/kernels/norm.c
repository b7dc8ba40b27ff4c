// RMSNorm, in one pass over memory.

#include "arithmetic.h"

// In each row, out = x / sqrt(mean(x^2) + epsilon) * weight.
//   out, x:  [rows, width]
//   weight:  [width]
void norm(real *out, const real *x, const float *weight, int64_t rows, int64_t width, double epsilon) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        const real *x_row = x + row * width;
        real *out_row = out + row * width;
        float squares = 0;
#pragma omp simd simdlen(16) reduction(+ : squares)
        for (int64_t i = 0; i < width; i++) squares += widen(x_row[i]) * widen(x_row[i]);
        float scale = 1 / sqrtf(squares / width + epsilon);
        VECTORISED for (int64_t i = 0; i < width; i++) out_row[i] = narrow(widen(x_row[i]) * scale * weight[i]);
    }
}
