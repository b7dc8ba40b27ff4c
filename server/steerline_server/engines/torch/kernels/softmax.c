// Distributions over a vocabulary, a row at a time, so that the row stays in the cache from one pass over it to the
// next. Logits are float32 in a model of any dtype.

#include "arithmetic.h"

enum { SEARCH_BLOCK = 128 };

// Returns the index of the largest of x, [width]; of the first, if several are as large.
INLINE int64_t argmax(const float *x, int64_t width) {
    int64_t best = 0;
    for (int64_t first = 0; first < width; first += SEARCH_BLOCK) {
        int64_t stop = least(first + SEARCH_BLOCK, width);
        // This test vectorises, and spares most blocks the search below, which does not.
        int has_larger = 0;
#pragma omp simd simdlen(LANES) reduction(| : has_larger)
        for (int64_t i = first; i < stop; i++) has_larger |= x[i] > x[best];
        if (!has_larger) continue;
        for (int64_t i = first; i < stop; i++) best = x[i] > x[best] ? i : best;
    }
    return best;
}

// Turns each row x of the logits into logprobs, in place: x - max(x) - log(sum(e^(x - max(x)))).
//   logits:  [rows, width]
//   top:     [rows], which gets each row's most likely token
void log_softmax(float *logits, int64_t *top, int64_t rows, int64_t width) {
#pragma omp parallel for schedule(dynamic) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        float *x = logits + row * width;
        top[row] = argmax(x, width);
        float largest = x[top[row]];
        double total = 0;
#pragma omp simd simdlen(16) reduction(+ : total)
        for (int64_t i = 0; i < width; i++) total += exponential(x[i] - largest);
        float log_total = log(total);
        VECTORISED for (int64_t i = 0; i < width; i++) x[i] = x[i] - largest - log_total;
    }
}

// For each pair of rows, KL(p, q) = sum(p * (log p - log q)).
//   out:          [pairs]
//   logprobs:     [any number of rows, width]
//   bases, rows:  [pairs], the rows of `logprobs` that hold each pair's log p and its log q
void divergences(float *out, const float *logprobs, const int64_t *bases, const int64_t *rows, int64_t pairs,
                 int64_t width) {
#pragma omp parallel for schedule(dynamic) if (pairs * width > WORTH_THREADS)
    for (int64_t pair = 0; pair < pairs; pair++) {
        const float *log_p = logprobs + bases[pair] * width;
        const float *log_q = logprobs + rows[pair] * width;
        double total = 0;
#pragma omp simd simdlen(16) reduction(+ : total)
        for (int64_t i = 0; i < width; i++) total += exponential(log_p[i]) * (log_p[i] - log_q[i]);
        out[pair] = total;
    }
}
