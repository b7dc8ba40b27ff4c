// Attention for rows that have few neighbours on their cached prefix, as in generation. A head's width lies along the
// lanes, and the time goes into fetching keys. So each block of them is fetched once, and stays in the first cache
// while every query that sees it passes by, with its sums in registers.
//
// Generations from one prompt have different prefixes that start alike. They make one run, and fetch that start once.

#pragma once

#include "attention_keys.h"

// One query's running softmax.
typedef struct {
    float *query;  // [dim], rotated and scaled
    float *mixed;  // [dim]
    float top, total;
} running_softmax;

// Asks for the block's keys and values. The pool's slots lie anywhere, so the CPU would not foresee them.
INLINE void prefetch_block(const key_block *block, int64_t key_to_value, int64_t dim) {
    for (int k = 0; k < block->count; k++) {
        for (int64_t i = 0; i < dim; i += CACHE_LINE / sizeof(real)) {
            __builtin_prefetch(block->key[k] + i);
            __builtin_prefetch(block->key[k] + key_to_value + i);
        }
    }
}

// scores[k] = query . the block's key k
//
// To add up one register's lanes is slow. So each key first gets LANES partial sums, and then all of the block's are
// added in pairs, a whole register at a time, until one is left for each key.
INLINE void score_block(float *scores, const float *query, const key_block *block, int64_t dim) {
    float partial[BLOCK * LANES] __attribute__((aligned(CACHE_LINE)));
    int64_t whole_vectors = dim / LANES * LANES;
    for (int k = 0; k < block->count; k++) {
        const real *key = block->key[k];
        floats sums = {0};
        UNROLLED for (int64_t i = 0; i < whole_vectors; i += LANES) sums += *(floats *)(query + i) * widen_lanes(key + i);
        for (int64_t i = whole_vectors; i < dim; i++) sums[0] += query[i] * widen(key[i]);
        ((floats *)partial)[k] = sums;
    }
    UNROLLED for (int left = LANES / 2; left >= 1; left /= 2) {  // for each key, after this round
        float *sums = left == 1 ? scores : partial;
        VECTORISED for (int64_t i = 0; i < block->count * left; i++) sums[i] = partial[2 * i] + partial[2 * i + 1];
    }
}

// Takes one more block of keys and values into a query's softmax.
INLINE void take_block(running_softmax *softmax, const key_block *block, const layer_view *layer, int64_t dim) {
    int count = block->count;
    float scores[BLOCK];
    score_block(scores, softmax->query, block, dim);
    if (layer->cap) {
        VECTORISED for (int k = 0; k < count; k++) scores[k] = capped(scores[k], layer->cap);
    }

    // The block is filled up to whole vectors with scores that get no weight.
    int padded_count = (count + LANES - 1) / LANES * LANES;
    for (int k = count; k < padded_count; k++) scores[k] = -INFINITY;
    float top = softmax->top;
#pragma omp simd simdlen(LANES) reduction(max : top)
    for (int k = 0; k < padded_count; k++) top = scores[k] > top ? scores[k] : top;

    float *weights = scores;  // each takes its score's place
    float block_total = 0;
#pragma omp simd simdlen(LANES) reduction(+ : block_total)
    for (int k = 0; k < padded_count; k++) {
        weights[k] = exponential(scores[k] - top);
        block_total += weights[k];
    }
    float decay = exponential(softmax->top - top);
    softmax->top = top;
    softmax->total = softmax->total * decay + block_total;

    // A head's width is taken in stretches, whose sums stay in registers.
    enum { VECTORS_AT_ONCE = 4, STRETCH = VECTORS_AT_ONCE * LANES };
    int64_t key_to_value = layer->kv_heads * dim;
    int64_t first = 0;
    for (; first + STRETCH <= dim; first += STRETCH) {
        floats *mixed = (floats *)(softmax->mixed + first);
        floats sums[VECTORS_AT_ONCE];
        UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) sums[v] = mixed[v] * decay;
        for (int k = 0; k < count; k++) {
            const real *value = block->key[k] + key_to_value + first;
            UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) sums[v] += weights[k] * widen_lanes(value + v * LANES);
        }
        UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) mixed[v] = sums[v];
    }
    if (first == dim) return;
    // The rest of an unusual width is summed in the first cache.
    VECTORISED for (int64_t i = first; i < dim; i++) softmax->mixed[i] *= decay;
    for (int k = 0; k < count; k++) {
        const real *value = block->key[k] + key_to_value;
        VECTORISED for (int64_t i = first; i < dim; i++) softmax->mixed[i] += weights[k] * widen(value[i]);
    }
}

// Takes all of a walk's keys into the softmaxes of so many queries, each of which sees them all.
static void take_walk(running_softmax *softmaxes, int64_t count, key_walk walk, const layer_view *layer,
                      int64_t kv_head) {
    int64_t dim = layer->dim;
    key_block block;
    while (next_block(&block, &walk, layer, kv_head)) {
        prefetch_block(&block, layer->kv_heads * dim, dim);
        for (int64_t query = 0; query < count; query++) {
            // The usual widths are spelled out as constants, so that the compiler keeps a query in registers.
            if (dim == 64) {
                take_block(softmaxes + query, &block, layer, 64);
            } else if (dim == 128) {
                take_block(softmaxes + query, &block, layer, 128);
            } else {
                take_block(softmaxes + query, &block, layer, dim);
            }
        }
    }
}

// Attends for a run of whole rows: each row to its own keys, and then all of them to those that they share.
INLINE void run_rows(query_run run, const chunk_view *chunk, const layer_view *layer, int64_t kv_head) {
    int64_t groups = layer->groups;
    int64_t dim = layer->dim;
    int64_t first_r = run.first_query / groups;
    int64_t row_count = run.query_count / groups;

    float queries[run.query_count][dim] __attribute__((aligned(CACHE_LINE)));
    float mixed[run.query_count][dim] __attribute__((aligned(CACHE_LINE)));
    running_softmax softmaxes[run.query_count];
    for (int64_t query = 0; query < run.query_count; query++) {
        int64_t r = first_r + query / groups;
        int64_t query_head = kv_head * groups + query % groups;
        real rotated[dim];
        rotate(rotated, chunk->q + r * chunk->q_stride + query_head * dim, angles_of(layer, chunk->rows[r]), dim);
        VECTORISED for (int64_t i = 0; i < dim; i++) {
            queries[query][i] = widen(rotated[i]) * layer->scale;
            mixed[query][i] = 0;
        }
        softmaxes[query] = (running_softmax){
            .query = queries[query],
            .mixed = mixed[query],
            .top = layer->sinks ? layer->sinks[query_head] : NO_SCORE,
            .total = layer->sinks ? 1 : 0,  // a sink's e^(score - top)
        };
    }

    for (int64_t n = 0; n < row_count; n++) {
        int32_t row = chunk->rows[first_r + n];
        int32_t horizon = run.shared ? run.shared - 1 : layer->position[row] - layer->window;
        take_walk(softmaxes + n * groups, groups, start_walk(layer, row, row, horizon), layer, kv_head);
    }
    if (run.shared) {
        key_walk shared = {
            .next_row = NONE,
            .next_position = run.shared - 1,
            .horizon = -1,
            .prefix_slots = layer->prefix_slots + layer->prefix_start[chunk->rows[first_r]],
        };
        take_walk(softmaxes, run.query_count, shared, layer, kv_head);
    }

    for (int64_t query = 0; query < run.query_count; query++) {
        int64_t r = first_r + query / groups;
        real *out = chunk->out + ((r * layer->kv_heads + kv_head) * groups + query % groups) * dim;
        VECTORISED for (int64_t i = 0; i < dim; i++) out[i] = narrow(mixed[query][i] / softmaxes[query].total);
    }
}
