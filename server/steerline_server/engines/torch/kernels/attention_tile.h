// Attention for a tile: many queries that follow the same cached prefix, one to a vector lane. All that a tile can see
// is the rows from its first to its last, and the tokens before its first.
//
// Its queries, its sums and one block's scores stay in the first cache, and a few keys' or dimensions' sums in registers.

#pragma once

#include "attention_keys.h"

enum {
    VECTORS = 3,
    TILE = VECTORS * LANES,  // queries
    STEP = REGISTERS / 4,    // a tile's sums for so many keys, or dimensions, take three quarters of the registers
};

// One float, or one word, for each query of a tile.
typedef union {
    float lane[TILE];
    floats vectors[VECTORS];
    uint32_t lane_word[TILE];
    words word_vectors[VECTORS];
} __attribute__((aligned(4 * LANES))) per_query;

// scores[k] = each query . the block's key k
//   scores:   [BLOCK], which is filled up to a multiple of STEP by repeating the last key
//   queries:  [dim / REALS_PER_WORD] words
static void score_keys(per_query *scores, const per_query *queries, const key_block *block, int64_t dim) {
    for (int first = 0; first < block->count; first += STEP) {
        floats sums[STEP][VECTORS];
        const word *key[STEP];
        UNROLLED for (int k = 0; k < STEP; k++) {
            key[k] = (const word *)block->key[least(first + k, block->count - 1)];
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[k][v] = (floats){0};
        }
        for (int64_t i = 0; i < dim / REALS_PER_WORD; i++) {
            UNROLLED for (int k = 0; k < STEP; k++) {
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    sums[k][v] = add_dot(sums[k][v], queries[i].word_vectors[v], key[k][i]);
                }
            }
        }
        UNROLLED for (int k = 0; k < STEP; k++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) scores[first + k].vectors[v] = sums[k][v];
        }
    }
}

// mixed[i] = mixed[i] * decay + the sum over k of weights[k] * values[k][i]
//   mixed:    [dim]
//   weights:  [count]
//   values:   [count, dim]
static void mix_values(per_query *mixed, const per_query *decay, const per_query *weights, const float *values,
                       int count, int64_t dim) {
    for (int64_t first = 0; first < dim; first += STEP) {
        floats sums[STEP][VECTORS];
        UNROLLED for (int i = 0; i < STEP; i++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] = mixed[first + i].vectors[v] * decay->vectors[v];
        }
        for (int k = 0; k < count; k++) {
            const float *value = values + k * dim + first;
            UNROLLED for (int i = 0; i < STEP; i++) {
                UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] += weights[k].vectors[v] * value[i];
            }
        }
        UNROLLED for (int i = 0; i < STEP; i++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) mixed[first + i].vectors[v] = sums[i][v];
        }
    }
}

// Runs the softmax for a tile of queries of one kv head.
//   mixed:    [dim], which gets the output
//   queries:  [dim / REALS_PER_WORD] words
//   row:      [TILE], each lane's, ascending
//   top:      each lane's sink, or NO_SCORE
static void attend_tile(per_query *mixed, const per_query *queries, const int32_t *row, per_query top,
                        const layer_view *layer, int64_t kv_head) {
    int64_t dim = layer->dim;
    float scale = layer->scale;
    float cap = layer->cap;

    per_query total;
    int32_t horizon[TILE];  // a lane sees only the positions after its horizon
    int32_t earliest_horizon = INT32_MAX;
    for (int l = 0; l < TILE; l++) {
        total.lane[l] = top.lane[l] == NO_SCORE ? 0 : 1;  // a sink's e^(score - top)
        horizon[l] = layer->position[row[l]] - layer->window;
        earliest_horizon = least(earliest_horizon, horizon[l]);
    }
    for (int64_t i = 0; i < dim; i++) mixed[i] = (per_query){0};

    key_walk walk = start_walk(layer, row[0], row[TILE - 1], earliest_horizon);
    key_block block;
    per_query scores[BLOCK];
    float values[BLOCK * dim];
    while (next_block(&block, &walk, layer, kv_head)) {
        score_keys(scores, queries, &block, dim);

        // For each key: widen its value; then cap, scale and mask its scores, and raise the top to them.
        per_query new_top = top;
        for (int k = 0; k < block.count; k++) {
            const real *value = block.key[k] + layer->kv_heads * dim;
            VECTORISED for (int64_t i = 0; i < dim; i++) values[k * dim + i] = widen(value[i]);
            if (cap) {  // The cap is on the scaled score. The scale is taken out again, since the next loop applies it.
                VECTORISED for (int l = 0; l < TILE; l++) {
                    scores[k].lane[l] = capped(scores[k].lane[l] * scale, cap) / scale;
                }
            }
            int32_t first_viewer = block.first_viewer[k];
            int32_t viewers_end = block.viewers_end[k];
            int32_t position = block.position[k];
            VECTORISED for (int l = 0; l < TILE; l++) {
                // `&&` would be a branch, which does not vectorise.
                int visible = (first_viewer <= row[l]) & (row[l] < viewers_end) & (position > horizon[l]);
                float scaled = scores[k].lane[l] * scale;
                float score = visible ? scaled : -INFINITY;
                float top_so_far = new_top.lane[l];
                scores[k].lane[l] = score;
                new_top.lane[l] = score > top_so_far ? score : top_so_far;
            }
        }

        per_query decay;
        VECTORISED for (int l = 0; l < TILE; l++) {
            decay.lane[l] = exponential(top.lane[l] - new_top.lane[l]);
            total.lane[l] *= decay.lane[l];
        }
        top = new_top;

        per_query *weights = scores;  // each takes its score's place
        for (int k = 0; k < block.count; k++) {
            VECTORISED for (int l = 0; l < TILE; l++) {
                float weight = exponential(scores[k].lane[l] - top.lane[l]);
                weights[k].lane[l] = weight;
                total.lane[l] += weight;
            }
        }
        mix_values(mixed, &decay, weights, values, block.count, dim);
    }
    for (int64_t i = 0; i < dim; i++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) mixed[i].vectors[v] /= total.vectors[v];
    }
}

// Rotates a tile's queries and puts each in a lane, attends, and writes each lane's output to its row.
INLINE void run_tile(query_run run, const chunk_view *chunk, const layer_view *layer, int64_t kv_head) {
    int64_t groups = layer->groups;
    int64_t dim = layer->dim;

    per_query queries[dim / REALS_PER_WORD];
    per_query sinks;
    int32_t row[TILE];
    real *out[TILE];  // each [dim]
    real rotated[dim];
    for (int l = 0; l < TILE; l++) {
        int64_t query = run.first_query + least(l, run.query_count - 1);  // spare lanes repeat the last query
        int64_t r = query / groups;
        int64_t query_head = kv_head * groups + query % groups;
        row[l] = chunk->rows[r];
        out[l] = chunk->out + (r * layer->kv_heads * groups + query_head) * dim;
        sinks.lane[l] = layer->sinks ? layer->sinks[query_head] : NO_SCORE;
        rotate(rotated, chunk->q + r * chunk->q_stride + query_head * dim, angles_of(layer, row[l]), dim);
        for (int64_t i = 0; i < dim / REALS_PER_WORD; i++) queries[i].lane_word[l] = ((word *)rotated)[i];
    }

    per_query mixed[dim];
    attend_tile(mixed, queries, row, sinks, layer, kv_head);
    for (int l = 0; l < run.query_count; l++) {
        VECTORISED for (int64_t i = 0; i < dim; i++) out[l][i] = narrow(mixed[i].lane[l]);
    }
}
