// A linear layer whose weights lie in panels: [panels, words of the input, PANEL outputs].
// A thread keeps a block of one panel in its cache while a band of rows passes by, and meanwhile fetches the next.

#include "arithmetic.h"

enum { ROWS = 6, BAND = 8 * ROWS, VECTORS = REGISTERS / 8, PANEL = VECTORS * LANES };
// A narrow panel's block stays in the first cache. A wide one's comes from the second, and has to be asked for early.
enum { WIDE = LANES == 16, BLOCK = WIDE ? 512 : 256, AT_ONCE = WIDE ? 1 : 4 };

int panel_width(void) { return PANEL; }

// Adds the product of ROWS rows and `depth` words of a panel. Rows past the last repeat it.
INLINE void multiply(float (*tile)[PANEL], const word *x, int64_t rows, int64_t stride, const words *block,
                     int64_t depth, const char *ahead, int64_t pace) {
    floats sums[ROWS][VECTORS];
    const word *row[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) {
        row[r] = x + least(r, rows - 1) * stride;
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = ((floats *)tile[r])[v];
    }
#pragma GCC unroll AT_ONCE
    for (int64_t i = 0; i < depth; i++, block += VECTORS, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int v = 0; WIDE && v < VECTORS; v++) __builtin_prefetch(block + 8 * VECTORS + v);
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = add_dot(sums[r][v], block[v], row[r][i]);
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) ((floats *)tile[r])[v] = sums[r][v];
}

// When `gated`, each panel's first half holds gates and its second their values, and the output is silu(gate) * value.
void product(real *out, const real *x, const words *panels, const float *bias, int64_t rows, int64_t inputs,
             int64_t outputs, int64_t gated) {
    int64_t stride = inputs / PER_WORD, width = gated ? PANEL / 2 : PANEL;
    int64_t bands = (rows + BAND - 1) / BAND, tasks = bands * ((outputs + width - 1) / width);
#pragma omp parallel for schedule(guided)
    for (int64_t task = 0; task < tasks; task++) {
        int64_t panel = task / bands, first = task % bands * BAND, count = least(BAND, rows - first);
        int64_t tiles = (count + ROWS - 1) / ROWS, pace = least(PANEL * sizeof(word) / tiles, 64);
        float band[BAND][PANEL] __attribute__((aligned(64)));
        for (int64_t r = 0; r < tiles * ROWS; r++) {
            VECTORISED for (int i = 0; i < PANEL; i++) band[r][i] = bias[panel * PANEL + i];
        }
        for (int64_t at = 0; at < stride; at += BLOCK) {
            int64_t depth = least(BLOCK, stride - at);
            const words *block = panels + (panel * stride + at) * VECTORS;
            for (int64_t r = 0; r < count; r += ROWS) {
                const char *ahead = (const char *)(block + depth * VECTORS) + r / ROWS * depth * pace;
                multiply(band + r, (const word *)x + (first + r) * stride + at, count - r, stride, block, depth, ahead, pace);
            }
        }
        for (int64_t r = 0; r < count; r++) {
            float *sum = band[r];
            real *to = out + (first + r) * outputs + panel * width;
            if (gated) {
                VECTORISED for (int i = 0; i < PANEL / 2; i++) sum[i] *= sum[i + PANEL / 2] / (1 + exponential(-sum[i]));
            }
            VECTORISED for (int64_t i = 0; i < least(width, outputs - panel * width); i++) to[i] = narrow(sum[i]);
        }
    }
}
