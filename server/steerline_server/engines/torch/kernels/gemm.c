// A linear layer, out = x W^T + bias, whose weights were packed once by `Panels` in panels.py.
//
// The product is cut up so that each piece fits one level of the memory:
//
//   panel  the weights of PANEL outputs, as [words of the input, PANEL]; one word's weights fill VECTORS registers
//   band   up to BAND rows of x, which a thread keeps in its second cache while the panels pass by
//   block  BLOCK words of a panel, which stay in the first cache while the band passes by
//   tile   up to ROWS rows of a band, whose sums over one block stay in registers
//
// A thread's task is one band times one panel. The band's first tile brings each block into the first cache. Where the
// weights are in half precision (weights.h), it widens them in its registers, and leaves a float32 copy of the block
// there for the other tiles. So a lone row reads each weight once, from memory, and many rows widen it once.

#include <omp.h>

#include "gemm.h"
#include "weights.h"

enum {
    WIDE = LANES == 16,       // whether vectors have 512 bits, and a panel's word so fills several lines of the cache
    VECTORS = REGISTERS / 8,  // with ROWS, a tile's sums then take three quarters of the registers
    PANEL = VECTORS * LANES,
    WORD_BYTES = VECTORS * sizeof(stored_vector),  // of a panel's weights for one word of the input
    BLOCK = WIDE ? 96 : 256,
    ROWS = 6,
    BAND = (WIDE ? 16 : 12) * ROWS,
    LONG_ROW = 4096,  // words. With rows of x this long, only LONG_BAND of them fit the second cache.
    LONG_BAND = 8 * ROWS,
    COLD_LEAD = 4096,  // how many bytes ahead of a first tile its weights are asked into the first cache
    MOST_TASKS_AT_ONCE = 8,
};

// The second and third arguments of __builtin_prefetch.
enum { TO_READ = 0, TO_WRITE = 1, SECOND_CACHE = 2 };

// One call of `gemm`.
typedef struct {
    void *out;
    const word *x;
    const stored_vector *panels;
    const float *bias;
    int64_t row_words;      // the length of a row of x, and so of a panel
    int64_t outputs;        // the length of a row of `out`
    int64_t panel_outputs;  // how many of those one panel gives
    int64_t gated, unrounded;
} product;

// One tile of rows, and one block to multiply it with.
typedef struct {
    float (*sums)[PANEL];  // [the tile's height, PANEL]
    const word *x;         // [the tile's height, depth], with rows `stride` apart
    int64_t stride;
    const stored_vector *block;  // [depth, VECTORS]
    words *widened;              // [depth, VECTORS]: the block's float32 copy, where the weights are in half precision
    int64_t depth;
    const char *ahead;  // memory to ask into the second cache meanwhile, `pace` more bytes for each word
    int64_t pace;
} tile_product;

// Which of a band's tiles it is.
typedef enum { ONLY_TILE, FIRST_TILE, LATER_TILE } tile_place;

int panel_width(void) { return PANEL; }

INLINE int64_t ceil_div(int64_t whole, int64_t size) { return (whole + size - 1) / size; }

// Returns one register of the block's weights: number v of those for word i.
INLINE words weights_for(const tile_product *t, tile_place place, int64_t i, int v) {
    if (WIDENS && place == LATER_TILE) return t->widened[i * VECTORS + v];
    words weights = widen_vector(t->block[i * VECTORS + v]);
    if (WIDENS && place == FIRST_TILE) t->widened[i * VECTORS + v] = weights;
    return weights;
}

// sums[r][o] += the sum over i of x[r][i] * block[i][o]
// `height` and `place` must be constants, so that each call is compiled for its own.
INLINE void multiply_tile(tile_product t, int height, tile_place place) {
    // The block is summed from zero. Added one by one to a large bias or sum, its terms would be rounded coarsely.
    floats block_sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < height; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) block_sums[r][v] = (floats){0};
    }
#pragma GCC unroll 2
    for (int64_t i = 0; i < t.depth; i++) {
        if (place != ONLY_TILE) __builtin_prefetch(t.ahead + i * t.pace, TO_READ, SECOND_CACHE);
        if (place == ONLY_TILE || (WIDE && place == FIRST_TILE)) {
            const char *soon = (const char *)t.block + i * WORD_BYTES + COLD_LEAD;
            UNROLLED for (int byte = 0; byte < WORD_BYTES; byte += CACHE_LINE) __builtin_prefetch(soon + byte);
        }
        words weights[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) weights[v] = weights_for(&t, place, i, v);
        UNROLLED for (int r = 0; r < height; r++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                block_sums[r][v] = add_dot(block_sums[r][v], weights[v], t.x[r * t.stride + i]);
            }
        }
    }
    UNROLLED for (int r = 0; r < height; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) ((floats *)t.sums[r])[v] += block_sums[r][v];
    }
}

// Spells each height out as a constant, so that no row that is not there is multiplied.
INLINE void multiply_tile_of_height(tile_product t, int64_t height, tile_place place) {
    UNROLLED for (int constant = 1; constant <= ROWS; constant++) {
        if (height == constant) multiply_tile(t, constant, place);
    }
}

// Asks for the memory of a tile's outputs. Each row's lie on a page of their own, so the CPU would not foresee them.
INLINE void prefetch_outputs(const product *p, int64_t first_row, int64_t height, int64_t panel) {
    int64_t element_bytes = p->unrounded ? sizeof(float) : sizeof(real);
    for (int64_t row = first_row; row < first_row + height; row++) {
        int64_t element = row * p->outputs + panel * p->panel_outputs;
        __builtin_prefetch((char *)p->out + element * element_bytes, TO_WRITE, SECOND_CACHE);
    }
}

// Sets sums, [BAND, PANEL], to the panel's bias plus its product with `rows` rows of x from `first_row` on.
INLINE void multiply_band(float (*sums)[PANEL], const product *p, int64_t first_row, int64_t rows, int64_t panel) {
    int64_t stride = p->row_words;
    for (int64_t r = 0; r < rows; r++) {
        VECTORISED for (int i = 0; i < PANEL; i++) sums[r][i] = p->bias[panel * PANEL + i];
    }
    // The tiles are as equal as can be: 32 rows are 2 x 6 + 4 x 5.
    int64_t tiles = ceil_div(rows, ROWS);
    int64_t least_height = rows / tiles;
    int64_t taller_tiles = rows % tiles;
    // While the tiles multiply one block, each asks for its share of the next, which follows it in memory.
    int64_t pace = least(ceil_div(WORD_BYTES, tiles), CACHE_LINE);
    words widened[WIDENS ? BLOCK * VECTORS : 1] __attribute__((aligned(CACHE_LINE)));

    for (int64_t first_word = 0; first_word < stride; first_word += BLOCK) {
        int64_t depth = least(BLOCK, stride - first_word);
        int is_last_block = first_word + depth == stride;
        const stored_vector *block = p->panels + (panel * stride + first_word) * VECTORS;
        const char *next_block = (const char *)(block + depth * VECTORS);
        int64_t r = 0;  // the tile's first row in the band
        for (int64_t tile = 0; tile < tiles; tile++) {
            int64_t height = tile < taller_tiles ? least_height + 1 : least_height;
            tile_product t = {
                .sums = sums + r,
                .x = p->x + (first_row + r) * stride + first_word,
                .stride = stride,
                .block = block,
                .widened = widened,
                .depth = depth,
                .ahead = next_block + tile * depth * pace,
                .pace = pace,
            };
            if (is_last_block) prefetch_outputs(p, first_row + r, height, panel);
            if (tiles == 1) {
                multiply_tile_of_height(t, height, ONLY_TILE);
            } else if (tile == 0) {
                multiply_tile_of_height(t, height, FIRST_TILE);
            } else {
                multiply_tile_of_height(t, height, LATER_TILE);
            }
            r += height;
        }
    }
}

// Writes what `multiply_band` gave to the output, through the gate if there is one.
INLINE void write_band(float (*sums)[PANEL], const product *p, int64_t first_row, int64_t rows, int64_t panel) {
    int64_t first_output = panel * p->panel_outputs;
    int64_t count = least(p->panel_outputs, p->outputs - first_output);  // the last panel is padded
    for (int64_t r = 0; r < rows; r++) {
        float *results = sums[r];
        if (p->gated) {
            VECTORISED for (int i = 0; i < PANEL / 2; i++) {
                float gate = results[i];
                float value = results[i + PANEL / 2];
                results[i] = gate * (value / (1 + exponential(-gate)));  // silu(gate) = gate / (1 + e^-gate)
            }
        }
        int64_t start = (first_row + r) * p->outputs + first_output;
        if (p->unrounded) {
            float *out = (float *)p->out + start;
            VECTORISED for (int64_t i = 0; i < count; i++) out[i] = results[i];
        } else {
            real *out = (real *)p->out + start;
            VECTORISED for (int64_t i = 0; i < count; i++) out[i] = narrow(results[i]);
        }
    }
}

// Computes a linear layer or, when `gated`, silu(gate(x)) * value(x) of two. Each panel's first half then holds the
// weights of gates, and its second half those of their values.
//   out:     [rows, outputs], of float32 when `unrounded`, and otherwise of `real`
//   x:       [rows, inputs]
//   panels:  [panels, inputs / REALS_PER_WORD, VECTORS]
//   bias:    [panels, PANEL]
void gemm(void *out, const real *x, const void *panels, const float *bias, int64_t rows, int64_t inputs,
          int64_t outputs, int64_t gated, int64_t unrounded) {
    product p = {
        .out = out,
        .x = (const word *)x,
        .panels = panels,
        .bias = bias,
        .row_words = inputs / REALS_PER_WORD,
        .outputs = outputs,
        .panel_outputs = gated ? PANEL / 2 : PANEL,
        .gated = gated,
        .unrounded = unrounded,
    };
    int64_t band_count = ceil_div(rows, p.row_words < LONG_ROW ? BAND : LONG_BAND);
    int64_t panel_count = ceil_div(outputs, p.panel_outputs);
    int64_t tasks = band_count * panel_count;
    // A thread comes back for tasks about four times or more, since cores that are shared run at different speeds.
    int64_t tasks_at_once = least(tasks / (4 * omp_get_max_threads()) + 1, MOST_TASKS_AT_ONCE);

#pragma omp parallel for schedule(dynamic, tasks_at_once) firstprivate(p)
    for (int64_t task = 0; task < tasks; task++) {
        int64_t band = task / panel_count;
        int64_t panel = task % panel_count;
        // The bands are whole tiles, and as equal as that allows, since a short band would wait for its weights.
        int64_t band_height = ceil_div(rows, band_count * ROWS) * ROWS;
        int64_t first_row = band * band_height;
        int64_t band_rows = least(band_height, rows - first_row);
        float sums[BAND][PANEL] __attribute__((aligned(CACHE_LINE)));
        multiply_band(sums, &p, first_row, band_rows, panel);
        write_band(sums, &p, first_row, band_rows, panel);
    }
}

enum { SQUARES = PANEL / REALS_PER_WORD };  // across a panel; weights.h says what a square is

// Packs the transpose of some panels, so that `gemm` takes a gradient from their outputs back to their inputs.
//   transposed:  [ceil(inputs / PANEL), panel_count * SQUARES, SQUARES] squares
//   panels:      [panel_count, inputs / REALS_PER_WORD, SQUARES] squares
void transpose_panels(square *transposed, const square *panels, int64_t panel_count, int64_t inputs) {
    int64_t depth = inputs / REALS_PER_WORD;
#pragma omp parallel for if (panel_count * PANEL * inputs > WORTH_THREADS)
    for (int64_t panel = 0; panel < panel_count; panel++) {
        // PANEL inputs by PANEL outputs lie in one piece on both sides, and fit the first cache.
        for (int64_t first = 0; first < depth; first += SQUARES) {
            const square *restrict from = panels + (panel * depth + first) * SQUARES;
            square *restrict to = transposed + (first * panel_count + panel * SQUARES) * SQUARES;
            int64_t count = least(SQUARES, depth - first);
            for (int64_t i = 0; i < count; i++) {
                const square *row = from + i * SQUARES;
                UNROLLED for (int o = 0; o < SQUARES; o++) to[o * SQUARES + i] = transposed_square(row[o]);
            }
            for (int64_t i = count; i < SQUARES; i++) {
                for (int o = 0; o < SQUARES; o++) to[o * SQUARES + i] = 0;
            }
        }
    }
}
