// Distributions over a vocabulary, a row at a time, so that it stays in the cache. Logits are float32 in any model.

#include "arithmetic.h"

enum { BLOCK = 128 };

// The first of the largest.
INLINE int64_t argmax(const float *x, int64_t width) {
    int64_t best = 0;
    for (int64_t first = 0; first < width; first += BLOCK) {
        int64_t stop = least(first + BLOCK, width);
        int higher = 0;
#pragma omp simd simdlen(LANES) reduction(| : higher)
        for (int64_t i = first; i < stop; i++) higher |= x[i] > x[best];
        for (int64_t i = first; higher && i < stop; i++) best = x[i] > x[best] ? i : best;
    }
    return best;
}

// In place. `top` gets each row's most likely token.
void log_softmax(float *logits, int64_t *top, int64_t rows, int64_t width) {
#pragma omp parallel for schedule(dynamic) if (rows * width > 1 << 15)
    for (int64_t row = 0; row < rows; row++) {
        float *x = logits + row * width, largest = x[top[row] = argmax(x, width)];
        double total = 0;
#pragma omp simd simdlen(16) reduction(+ : total)
        for (int64_t i = 0; i < width; i++) total += exponential(x[i] - largest);
        float log_total = log(total);
        VECTORISED for (int64_t i = 0; i < width; i++) x[i] = x[i] - largest - log_total;
    }
}

// KL(base, row) for `count` pairs of the rows of `logprobs`.
void divergences(float *out, const float *logprobs, const int64_t *bases, const int64_t *rows, int64_t count,
                 int64_t width) {
#pragma omp parallel for schedule(dynamic) if (count * width > 1 << 15)
    for (int64_t pair = 0; pair < count; pair++) {
        const float *base = logprobs + bases[pair] * width, *own = logprobs + rows[pair] * width;
        double total = 0;
#pragma omp simd simdlen(16) reduction(+ : total)
        for (int64_t i = 0; i < width; i++) total += exponential(base[i]) * (base[i] - own[i]);
        out[pair] = total;
    }
}
