// The rotary embedding, and attention over a tree of rows in depth-first order.
//
// A tile is a run of queries that share a key head, one to a vector lane. All that it can see is its own rows and the
// ancestors of its first. Keys are read where they lie, a block at a time, into a running softmax.

#include <float.h>

#include "arithmetic.h"

enum { VECTORS = 3, TILE = VECTORS * LANES, STEP = REGISTERS / 4, BLOCK = 64 };

typedef union { floats vectors[VECTORS]; words packed[VECTORS]; float at[TILE]; uint32_t word[TILE]; }
    __attribute__((aligned(4 * LANES))) lanes;

// For each of the layer's rows. Row k is in the history of row q when k <= q < end[k]. A root's parent is -1.
typedef struct { const int32_t *end, *position, *parent; } tree;

static void rotate(real *out, const real *x, const float *cos, const float *sin, int64_t dim) {
    int64_t half = dim / 2;
    VECTORISED for (int64_t i = 0; i < half; i++) {
        float a = widen(x[i]), b = widen(x[i + half]);
        out[i] = narrow(a * cos[i] - b * sin[i]);
        out[i + half] = narrow(b * cos[i + half] + a * sin[i + half]);
    }
}

// Fills `scores` up to a multiple of STEP.
static void score(lanes *scores, const lanes *queries, const real *keys, const int32_t *block, int count, int64_t dim) {
    for (int first = 0; first < count; first += STEP) {
        floats sums[STEP][VECTORS];
        const word *key[STEP];
        UNROLLED for (int k = 0; k < STEP; k++) {
            key[k] = (const word *)(keys + block[least(first + k, count - 1)] * dim);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[k][v] = (floats){0};
        }
        for (int64_t i = 0; i < dim / PER_WORD; i++)
            UNROLLED for (int k = 0; k < STEP; k++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sums[k][v] = add_dot(sums[k][v], queries[i].packed[v], key[k][i]);
        UNROLLED for (int k = 0; k < STEP; k++)
            UNROLLED for (int v = 0; v < VECTORS; v++) scores[first + k].vectors[v] = sums[k][v];
    }
}

// mixed = mixed * decay + the block's values by their weights
static void mix(lanes *mixed, const lanes *decay, const lanes *weights, const float *values, const int32_t *block,
                int count, int64_t dim) {
    for (int64_t first = 0; first < dim; first += STEP) {
        floats sums[STEP][VECTORS];
        UNROLLED for (int i = 0; i < STEP; i++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] = mixed[first + i].vectors[v] * decay->vectors[v];
        for (int k = 0; k < count; k++) {
            const float *value = values + block[k] * dim + first;
            UNROLLED for (int i = 0; i < STEP; i++)
                UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] += weights[k].vectors[v] * value[i];
        }
        UNROLLED for (int i = 0; i < STEP; i++)
            UNROLLED for (int v = 0; v < VECTORS; v++) mixed[first + i].vectors[v] = sums[i][v];
    }
}

// mixed and queries: [dim] and [its words]. `row` is each lane's, ascending.
static void attend_tile(lanes *mixed, const lanes *queries, const int32_t *row, const real *keys, const float *values,
                        tree rows, int64_t dim, float scale, int32_t window) {
    lanes scores[BLOCK], top, total = {0}, higher, decay;
    int32_t block[BLOCK], horizon[TILE], furthest = INT32_MAX;  // a lane sees only positions past its horizon
    for (int l = 0; l < TILE; l++) {
        top.at[l] = -FLT_MAX;
        horizon[l] = rows.position[row[l]] - window;
        furthest = least(furthest, horizon[l]);
    }
    for (int64_t i = 0; i < dim; i++) mixed[i] = (lanes){0};
    for (int32_t next = row[TILE - 1]; next >= 0;) {
        int count = 0;
        while (count < BLOCK && next >= 0) {
            block[count++] = next;
            next = next > row[0] ? next - 1 : rows.position[next] - 1 > furthest ? rows.parent[next] : -1;
        }
        score(scores, queries, keys, block, count, dim);
        higher = top;
        for (int k = 0; k < count; k++) {
            int32_t key = block[k], end = rows.end[key], position = rows.position[key];
            VECTORISED for (int l = 0; l < TILE; l++) {
                int visible = (key <= row[l]) & (row[l] < end) & (position > horizon[l]);
                float scaled = scores[k].at[l] * scale, masked = visible ? scaled : -INFINITY, before = higher.at[l];
                scores[k].at[l] = masked;
                higher.at[l] = masked > before ? masked : before;
            }
        }
        VECTORISED for (int l = 0; l < TILE; l++) total.at[l] *= decay.at[l] = exponential(top.at[l] - higher.at[l]);
        top = higher;
        for (int k = 0; k < count; k++) {
            VECTORISED for (int l = 0; l < TILE; l++)
                total.at[l] += scores[k].at[l] = exponential(scores[k].at[l] - top.at[l]);
        }
        mix(mixed, &decay, scores, values, block, count, dim);
    }
    for (int64_t i = 0; i < dim; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) mixed[i].vectors[v] /= total.vectors[v];
}

// The slab is `count` rows from `first`, among the layer's `all`.
//   out, q:        [count, heads * groups, dim]
//   k, v:          [count, heads, dim]
//   keys, values:  [heads, all, dim], filled up to the slab; this adds its own
//   angles:        [positions, 2, dim], cosines and sines
//   links:         [3, all], as in `tree`
void attend(real *out, const real *q, const real *k, const real *v, real *keys, float *values, const float *angles,
            const int32_t *links, int64_t first, int64_t count, int64_t all, int64_t heads, int64_t groups, int64_t dim,
            int64_t window, double scale) {
    tree rows = {links, links + all, links + 2 * all};
    int64_t each_head = count * groups, tiles = (each_head + TILE - 1) / TILE;
#pragma omp parallel
    {
#pragma omp for
        for (int64_t r = 0; r < count; r++)
            for (int64_t head = 0; head < heads; head++) {
                int64_t from = (r * heads + head) * dim, to = (head * all + first + r) * dim;
                const float *cos = angles + rows.position[first + r] * 2 * dim;
                rotate(keys + to, k + from, cos, cos + dim, dim);
                VECTORISED for (int64_t i = 0; i < dim; i++) values[to + i] = widen(v[from + i]);
            }
        lanes queries[dim / PER_WORD], mixed[dim];
        real one[dim];
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < heads * tiles; task++) {
            int64_t head = task / tiles, start = task % tiles * TILE, place[TILE];
            int32_t row[TILE];
            for (int l = 0; l < TILE; l++) {
                int64_t query = least(start + l, each_head - 1), r = query / groups;  // spare lanes repeat the last
                row[l] = first + r;
                place[l] = ((r * heads + head) * groups + query % groups) * dim;
                const float *cos = angles + rows.position[row[l]] * 2 * dim;
                rotate(one, q + place[l], cos, cos + dim, dim);
                for (int64_t i = 0; i < dim / PER_WORD; i++) queries[i].word[l] = ((word *)one)[i];
            }
            attend_tile(mixed, queries, row, keys + head * all * dim, values + head * all * dim, rows, dim, scale, window);
            for (int l = 0; l < TILE; l++) {
                VECTORISED for (int64_t i = 0; i < dim; i++) out[place[l] + i] = narrow(mixed[i].at[l]);
            }
        }
    }
}
