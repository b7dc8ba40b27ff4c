// RMSNorm, in one pass over memory.

#include "norm.h"

// In each row, out = x / sqrt(mean(x^2) + epsilon) * weight.
//   out, x:  [rows, width]
//   weight:  [width]
void norm(real *out, const real *x, const float *weight, int64_t rows, int64_t width, double epsilon) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        normalise_reals(out + row * width, x + row * width, weight, width, epsilon);
    }
}
