// A linear layer whose weights lie in panels: [panels, words of the input, PANEL outputs].
// A thread keeps a band of rows in its second cache while the panels pass by. It keeps a block of one panel in its
// first cache while the band passes by, and meanwhile fetches the next block.

#include <omp.h>

#include "arithmetic.h"

enum { ROWS = 6, FEWER_ROWS = 4, VECTORS = REGISTERS / 8, PANEL = VECTORS * LANES };
enum { WIDE = LANES == 16, BLOCK = WIDE ? 96 : 256, BAND = (WIDE ? 16 : 12) * ROWS };
enum { LONG_ROW = 4096, LONG_BAND = 8 * ROWS, TASKS_AT_ONCE = 8 };

int panel_width(void) { return PANEL; }

INLINE int64_t parts(int64_t whole, int64_t size) { return (whole + size - 1) / size; }

// Adds the product of `height` rows, a constant, and `depth` words of a panel. Rows past the last repeat it.
// A block is summed from zero: added one by one to a large bias or sum, each of its terms would be rounded coarsely.
// A wide block that is not in the first cache yet (`cold`) has to be asked for early.
INLINE void multiply(float (*tile)[PANEL], const word *x, int64_t rows, int64_t stride, const words *block,
                     int64_t depth, const char *ahead, int64_t pace, int cold, int height) {
    floats sums[ROWS][VECTORS];
    const word *row[ROWS];
    UNROLLED for (int r = 0; r < height; r++) {
        row[r] = x + least(r, rows - 1) * stride;
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = (floats){0};
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < depth; i++, block += VECTORS, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int v = 0; cold && v < VECTORS; v++) __builtin_prefetch(block + 8 * VECTORS + v);
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = add_dot(sums[r][v], block[v], row[r][i]);
    }
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) ((floats *)tile[r])[v] += sums[r][v];
}

// When `gated`, each panel's first half holds gates and its second their values, and the output is silu(gate) * value.
// When `unrounded`, the output is float32.
void gemm(void *out, const real *x, const words *panels, const float *bias, int64_t rows, int64_t inputs,
          int64_t outputs, int64_t gated, int64_t unrounded) {
    int64_t stride = inputs / PER_WORD, width = gated ? PANEL / 2 : PANEL;
    int64_t most = stride < LONG_ROW ? BAND : LONG_BAND, bands = parts(rows, most), each_band = parts(outputs, width);
    int64_t size = unrounded ? sizeof(float) : sizeof(real);
    // Short turns, since cores that are shared run at different speeds.
    int64_t turn = least(bands * each_band / (4 * omp_get_max_threads()) + 1, TASKS_AT_ONCE);
#pragma omp parallel for schedule(dynamic, turn)
    for (int64_t task = 0; task < bands * each_band; task++) {
        int64_t height = parts(rows, bands * ROWS) * ROWS;  // even, since a short band would wait for its weights
        int64_t panel = task % each_band, first = task / each_band * height, count = least(height, rows - first);
        int64_t tiles = parts(count, ROWS), pace = least(parts(PANEL * sizeof(word), tiles), 64);
        float band[BAND][PANEL] __attribute__((aligned(64)));
        for (int64_t r = 0; r < tiles * ROWS; r++) {
            VECTORISED for (int i = 0; i < PANEL; i++) band[r][i] = bias[panel * PANEL + i];
        }
        for (int64_t at = 0; at < stride; at += BLOCK) {
            int64_t depth = least(BLOCK, stride - at);
            const words *block = panels + (panel * stride + at) * VECTORS;
            for (int64_t tile = 0, r = 0; tile < tiles; tile++) {
                const char *ahead = (const char *)(block + depth * VECTORS) + tile * depth * pace;
                const word *from = (const word *)x + (first + r) * stride + at;
                for (int i = 0; at + depth == stride && i < ROWS; i++)  // each row's output lies on a page of its own
                    __builtin_prefetch((char *)out + ((first + r + i) * outputs + panel * width) * size, 1, 2);
                int fewer = count - r <= (tiles - tile) * FEWER_ROWS;  // 32 rows are 4 x 6 + 2 x 4, and none is wasted
                if (WIDE && r == 0) multiply(band, from, count, stride, block, depth, ahead, pace, 1, ROWS), fewer = 0;
                else if (fewer) multiply(band + r, from, count - r, stride, block, depth, ahead, pace, 0, FEWER_ROWS);
                else multiply(band + r, from, count - r, stride, block, depth, ahead, pace, 0, ROWS);
                r += fewer ? FEWER_ROWS : ROWS;
            }
        }
        for (int64_t r = 0; r < count; r++) {
            float *sum = band[r];
            int64_t to = (first + r) * outputs + panel * width, filled = least(width, outputs - panel * width);
            if (gated) {
                VECTORISED for (int i = 0; i < PANEL / 2; i++) sum[i] *= sum[i + PANEL / 2] / (1 + exponential(-sum[i]));
            }
            if (unrounded) {
                VECTORISED for (int64_t i = 0; i < filled; i++) ((float *)out)[to + i] = sum[i];
            } else {
                VECTORISED for (int64_t i = 0; i < filled; i++) ((real *)out)[to + i] = narrow(sum[i]);
            }
        }
    }
}
