// The product of gemm.c, for the other kernels. That file describes its arguments.

#pragma once

#include "arithmetic.h"

void gemm(void *out, const real *x, const void *panels, const float *bias, int64_t rows, int64_t inputs,
          int64_t outputs, int64_t gated, int64_t unrounded);
