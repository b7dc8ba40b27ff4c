// What both of attention.c's ways have in common: finding a row's keys, the rotary embedding, and the soft cap.

#pragma once

#include <float.h>
#include <string.h>

#include "attention.h"

enum { BLOCK = 64 };  // keys. With their values, those of one head stay in the first cache.

// `top` before any score. With -INFINITY, a block whose keys are all masked would give a NaN.
#define NO_SCORE (-FLT_MAX)

// A run of one kv head's queries. Query number r * groups + g is that of the chunk's row r, in the g-th of the query
// heads that share the kv head.
typedef struct {
    int32_t first_query;
    int32_t query_count;
    int32_t is_tile;
    int32_t shared;  // unless it is a tile: how many leading slots the cached prefixes of all its rows have in common
} query_run;

// ---- Finding the keys

// A walk over keys, backwards: through every row from a last to `first_row`, then through that row's ancestors, and
// then through its cached prefix. Before `first_row`, it stops at the position `horizon`.
typedef struct {
    int32_t next_row;  // NONE once the rows are done
    int32_t first_row;
    int32_t next_position;  // one less than that of the key taken last
    int32_t horizon;        // the last position that the sliding window hides
    const int32_t *prefix_slots;
} key_walk;

// Some keys of one kv head. Row q sees key k if first_viewer[k] <= q < viewers_end[k], and its window allows.
typedef struct {
    const real *key[BLOCK];  // each [dim]; its value lies kv_heads * dim further on
    int32_t first_viewer[BLOCK];
    int32_t viewers_end[BLOCK];
    int32_t position[BLOCK];
    int count;
} key_block;

INLINE key_walk start_walk(const layer_view *layer, int32_t first_row, int32_t last_row, int32_t horizon) {
    return (key_walk){
        .next_row = last_row,
        .first_row = first_row,
        .horizon = horizon,
        .prefix_slots = layer->prefix_slots + layer->prefix_start[first_row],  // never read if there is no prefix
    };
}

// Fills the block with the walk's next keys. Returns how many there are, which is 0 at the walk's end.
static int next_block(key_block *block, key_walk *walk, const layer_view *layer, int64_t kv_head) {
    int64_t entry_width = 2 * layer->kv_heads * layer->dim;
    int64_t head_start = kv_head * layer->dim;
    int n = 0;
    for (; n < BLOCK && walk->next_row >= 0; n++) {
        int32_t row = walk->next_row;
        int32_t position = layer->position[row];
        block->key[n] = layer->buffer + row * entry_width + head_start;
        block->first_viewer[n] = row;
        block->viewers_end[n] = layer->subtree_end[row];
        block->position[n] = position;
        walk->next_position = position - 1;
        if (row > walk->first_row) {
            walk->next_row = row - 1;
        } else if (walk->next_position > walk->horizon) {
            walk->next_row = layer->parent[row];
        } else {
            walk->next_row = NONE;
        }
    }
    // If the block still has room, the rows are done. What lies before a root is its cached prefix, which all see.
    for (; n < BLOCK && walk->next_position >= 0 && walk->next_position > walk->horizon; n++) {
        int32_t slot = walk->prefix_slots[walk->next_position];
        block->key[n] = layer->pool + slot * entry_width + head_start;
        block->first_viewer[n] = 0;
        block->viewers_end[n] = INT32_MAX;
        block->position[n] = walk->next_position;
        walk->next_position--;
    }
    block->count = n;
    return n;
}

// ---- The rotary embedding and the soft cap

// Returns the row's cosines and then its sines, [2, dim]; or NULL if the layer rotates nothing.
INLINE const float *angles_of(const layer_view *layer, int32_t row) {
    return layer->angles ? layer->angles + layer->position[row] * 2 * layer->dim : NULL;
}

// Copies one head, [dim]. If there are `angles`, it turns each pair (x[i], x[i + dim / 2]) by its own.
INLINE void rotate(real *out, const real *x, const float *angles, int64_t dim) {
    if (!angles) {
        memcpy(out, x, dim * sizeof(real));
        return;
    }
    const float *cos = angles;
    const float *sin = angles + dim;
    int64_t half = dim / 2;
    VECTORISED for (int64_t i = 0; i < half; i++) {
        float a = widen(x[i]);
        float b = widen(x[i + half]);
        out[i] = narrow(a * cos[i] - b * sin[i]);
        out[i + half] = narrow(b * cos[i + half] + a * sin[i + half]);
    }
}

// Returns cap * tanh(score / cap), by tanh(x) = 1 - 2 / (e^2x + 1).
INLINE float capped(float score, float cap) { return cap * (1 - 2 / (exponential(2 * score / cap) + 1)); }
