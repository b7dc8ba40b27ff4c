// The weights with which a generation's next token is drawn. truncation.py has the same in PyTorch, by sorting.
//
// Here nothing is sorted. The least value that top_k or top_p keeps is found by bisection, in at most 32 passes over a
// row. The row stays in the second cache, and each pass is vectorised.

#include "arithmetic.h"

// One row of the settings. `Truncation` in truncation.py has the same fields, in the same order.
typedef struct {
    double temperature, min_p, top_k, top_p;
} truncation;

// A float's rank is an integer that sorts as the float does. This turns either one's bits into the other's.
INLINE int32_t flip_negatives(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }
INLINE int64_t rank_of(float x) { return flip_negatives(bits_of(x)); }
INLINE float of_rank(int64_t rank) { return from_bits(flip_negatives(rank)); }

// Returns the sum of the values that are over the bar or, if `counting`, their number.
INLINE float amount_above(const float *values, int64_t width, float bar, int counting) {
    enum { SUMS = 4 * LANES };  // several registers of them, so that no addition waits for the one before
    float sums[SUMS] = {0};
    int64_t first = 0;
    for (; first + SUMS <= width; first += SUMS) {
        UNROLLED for (int lane = 0; lane < SUMS; lane += LANES) {
            VECTORISED for (int i = lane; i < lane + LANES; i++) {
                float value = values[first + i];
                float amount = counting ? 1 : value;
                sums[i] += value > bar ? amount : 0;
            }
        }
    }
    float total = 0;
    for (int64_t i = first; i < width; i++) total += values[i] > bar ? (counting ? 1 : values[i]) : 0;
    for (int i = 0; i < SUMS; i++) total += sums[i];
    return total;
}

// Returns the least float from `low` to `high` that has less than `limit` above it. Nothing may be above `high`.
INLINE float least_kept(const float *values, int64_t width, float low, float high, double limit, int counting) {
    int64_t lowest = rank_of(low);
    int64_t highest = rank_of(high);
    while (lowest < highest) {
        int64_t middle = lowest + (highest - lowest) / 2;
        if (amount_above(values, width, of_rank(middle), counting) < limit) {
            highest = middle;
        } else {
            lowest = middle + 1;
        }
    }
    return of_rank(highest);
}

// `weights` and `logits` are [width].
static void truncate_row(float *weights, const float *logits, truncation settings, int64_t width) {
    float largest = -INFINITY;
#pragma omp simd simdlen(LANES) reduction(max : largest)
    for (int64_t i = 0; i < width; i++) largest = logits[i] > largest ? logits[i] : largest;

    float least_logit = -INFINITY;
    if (0 < settings.top_k && settings.top_k < width) {
        least_logit = least_kept(logits, width, -INFINITY, largest, settings.top_k, /* counting */ 1);
    }
    float per_temperature = 1 / settings.temperature;
    float min_p = settings.min_p;
    VECTORISED for (int64_t i = 0; i < width; i++) {
        float weight = exponential((logits[i] - largest) * per_temperature);
        int is_cut = (logits[i] < least_logit) | (weight < min_p);
        weights[i] = is_cut ? 0 : weight;
    }
    if (settings.top_p == 1) return;

    double nucleus = settings.top_p * amount_above(weights, width, 0, /* counting */ 0);
    float least_weight = least_kept(weights, width, 0, 1, nucleus, /* counting */ 0);
    VECTORISED for (int64_t i = 0; i < width; i++) weights[i] = weights[i] < least_weight ? 0 : weights[i];
}

//   weights:   [rows, padded_width], whose padding gets zeros
//   logits:    [rows, width]
//   settings:  [rows]
void truncated_weights(float *weights, const float *logits, const truncation *settings, int64_t rows, int64_t width,
                       int64_t padded_width) {
#pragma omp parallel for schedule(dynamic) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        float *weights_of_row = weights + row * padded_width;
        truncate_row(weights_of_row, logits + row * width, settings[row], width);
        for (int64_t i = width; i < padded_width; i++) weights_of_row[i] = 0;
    }
}
