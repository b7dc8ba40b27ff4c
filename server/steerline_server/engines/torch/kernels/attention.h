// The arguments of attention.c. `LayerView` and `ChunkView` in attention.py have the same fields, in the same order.

#pragma once

#include "arithmetic.h"

enum { NONE = -1 };

// The layer that a chunk of rows belongs to.
typedef struct {
    // Each is [the layer's rows]. Row q sees row k when k <= q < subtree_end[k].
    const int32_t *subtree_end;
    const int32_t *position;
    const int32_t *parent;        // NONE for a root
    const int32_t *prefix_start;  // where the row's cached prefix starts in `prefix_slots`, or NONE
    const int32_t *prefix_slots;  // the pool's slots of each cached prefix, by position
    real *buffer;                 // [the layer's rows, 2, kv_heads, dim]: each row's key, and then its value
    const real *pool;             // [slots, 2, kv_heads, dim]
    const float *angles;          // [positions, 2, dim]: a rotary embedding's cosines and sines; or NULL
    const float *sinks;           // [kv_heads * groups], or NULL
    int64_t kv_heads;
    int64_t groups;  // how many query heads share a kv head
    int64_t dim;
    int32_t window;
    float scale;
    float cap;  // 0 for none
} layer_view;

// The rows of one call.
typedef struct {
    const int32_t *rows;  // [count]: their numbers in the layer, ascending
    int64_t count;
    const real *q;      // [count, kv_heads * groups, dim]
    const real *k, *v;  // [count, kv_heads, dim]
    int64_t q_stride, k_stride, v_stride;  // from one row to the next
    real *out;                             // [count, kv_heads * groups, dim]
} chunk_view;

// Stores the keys and values of the chunk's rows in the layer's buffer. Unless its `out` is NULL, the rows then attend,
// and the buffer must already hold their ancestors from other chunks.
void attend(const layer_view *layer, const chunk_view *chunk);
