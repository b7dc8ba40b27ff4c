// Attention over a forest of rows in depth-first order, whose trees may follow cached prefixes in the KV pool.
// attention/interface.py explains the forest, and attention.py is the caller.
//
// Keys and values are read where they lie, a block of them at a time, into a running softmax. For each query it keeps
//
//   top    the largest score so far
//   total  the sum of e^(score - top)
//   mixed  the sum of e^(score - top) * value
//
// When a block raises `top`, both sums shrink by decay = e^(old top - new top). The output is mixed / total. A sink is
// one more score, without a value, so it only gives `top` and `total` their first values.
//
// Many queries that follow the same cached prefix go in tiles, one query to a vector lane (`attend_tile`). All that a
// tile can see is the rows from its first to its last, and the tokens before its first. A row with few such
// neighbours, as in generation, goes alone, with a head's width along the lanes (`attend_row`).

#include <float.h>
#include <stddef.h>
#include <string.h>

#include "arithmetic.h"

enum {
    NONE = -1,
    VECTORS = 3,
    TILE = VECTORS * LANES,  // queries
    STEP = REGISTERS / 4,    // a tile's sums for so many keys, or dimensions, take three quarters of the registers
    BLOCK = 64,              // keys
};

// `top` before any score. With -INFINITY, a block whose keys are all masked would give a NaN.
#define NO_SCORE (-FLT_MAX)

// One float, or one word, for each query of a tile.
typedef union {
    float lane[TILE];
    floats vectors[VECTORS];
    uint32_t lane_word[TILE];
    words word_vectors[VECTORS];
} __attribute__((aligned(4 * LANES))) per_query;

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

// ---- A tile of queries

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

// ---- A row alone

// Asks for the block's keys and values. The pool's slots lie anywhere, so the CPU would not foresee them.
INLINE void prefetch_block(const key_block *block, int64_t key_to_value, int64_t dim) {
    for (int k = 0; k < block->count; k++) {
        for (int64_t i = 0; i < dim; i += CACHE_LINE / sizeof(real)) {
            __builtin_prefetch(block->key[k] + i);
            __builtin_prefetch(block->key[k] + key_to_value + i);
        }
    }
}

// Runs the softmax for one row's queries of one kv head. The walk meets only keys that the row sees, so none is masked.
//   out, queries:  [groups, dim]
INLINE void attend_row(real *out, const real *queries, int32_t row, const layer_view *layer, int64_t kv_head,
                       int64_t dim) {
    int64_t groups = layer->groups;
    int64_t key_to_value = layer->kv_heads * dim;
    float cap = layer->cap;

    float scaled_query[groups][dim];
    float top[groups], total[groups], mixed[groups][dim];
    for (int64_t g = 0; g < groups; g++) {
        top[g] = layer->sinks ? layer->sinks[kv_head * groups + g] : NO_SCORE;
        total[g] = layer->sinks ? 1 : 0;  // a sink's e^(score - top)
        VECTORISED for (int64_t i = 0; i < dim; i++) {
            scaled_query[g][i] = widen(queries[g * dim + i]) * layer->scale;
            mixed[g][i] = 0;
        }
    }

    key_walk walk = start_walk(layer, row, row, layer->position[row] - layer->window);
    key_block block;
    while (next_block(&block, &walk, layer, kv_head)) {
        prefetch_block(&block, key_to_value, dim);
        for (int64_t g = 0; g < groups; g++) {
            float scores[BLOCK];
            float new_top = top[g];
            for (int k = 0; k < block.count; k++) {
                const real *key = block.key[k];
                float dot = 0;
#pragma omp simd simdlen(16) reduction(+ : dot)
                for (int64_t i = 0; i < dim; i++) dot += scaled_query[g][i] * widen(key[i]);
                scores[k] = cap ? capped(dot, cap) : dot;
                new_top = scores[k] > new_top ? scores[k] : new_top;
            }

            float *weights = scores;  // each takes its score's place
            float block_total = 0;
#pragma omp simd simdlen(16) reduction(+ : block_total)
            for (int k = 0; k < block.count; k++) {
                float weight = exponential(scores[k] - new_top);
                weights[k] = weight;
                block_total += weight;
            }
            float decay = exponential(top[g] - new_top);
            top[g] = new_top;
            total[g] = total[g] * decay + block_total;

            float sums[dim];  // a copy of mixed[g] that can stay in registers
            VECTORISED for (int64_t i = 0; i < dim; i++) sums[i] = mixed[g][i] * decay;
            for (int k = 0; k < block.count; k++) {
                const real *value = block.key[k] + key_to_value;
                VECTORISED for (int64_t i = 0; i < dim; i++) sums[i] += weights[k] * widen(value[i]);
            }
            memcpy(mixed[g], sums, dim * sizeof(float));
        }
    }
    for (int64_t g = 0; g < groups; g++) {
        VECTORISED for (int64_t i = 0; i < dim; i++) out[g * dim + i] = narrow(mixed[g][i] / total[g]);
    }
}

// ---- A chunk

// A run of one kv head's queries: a tile, or those of one row alone. Query number r * groups + g is that of the chunk's
// row r, in the g-th of the query heads that share the kv head.
typedef struct {
    int32_t first_query;
    int32_t query_count;
    int32_t is_tile;
} query_run;

// Cuts the chunk's queries into runs, none of which spans two cached prefixes. Returns how many runs there are.
static int64_t cut_into_runs(query_run *runs, const chunk_view *chunk, const layer_view *layer) {
    int64_t run_count = 0;
    int64_t first = 0;
    while (first < chunk->count) {
        // The chunk's rows from `first` to before `stop` have the same prefix.
        int32_t prefix = layer->prefix_start[chunk->rows[first]];
        int64_t stop = first + 1;
        while (stop < chunk->count && layer->prefix_start[chunk->rows[stop]] == prefix) stop++;

        int64_t row_count = stop - first;
        int use_tiles = row_count > 1 && row_count * layer->groups > LANES;  // else most lanes would be idle
        int64_t size = use_tiles ? TILE : layer->groups;
        int64_t query_stop = stop * layer->groups;
        for (int64_t query = first * layer->groups; query < query_stop; query += size) {
            runs[run_count] = (query_run){query, least(size, query_stop - query), use_tiles};
            run_count++;
        }
        first = stop;
    }
    return run_count;
}

// Writes the key, rotated, and the value of the chunk's row r to the layer's buffer.
INLINE void store_row(const chunk_view *chunk, const layer_view *layer, int64_t r) {
    int64_t dim = layer->dim;
    int64_t width = layer->kv_heads * dim;
    real *entry = layer->buffer + chunk->rows[r] * 2 * width;
    const real *key = chunk->k + r * chunk->k_stride;
    const float *angles = angles_of(layer, chunk->rows[r]);
    for (int64_t head = 0; head < layer->kv_heads; head++) rotate(entry + head * dim, key + head * dim, angles, dim);
    memcpy(entry + width, chunk->v + r * chunk->v_stride, width * sizeof(real));
}

// Rotates the queries of a row that goes alone, attends, and writes their outputs.
INLINE void run_row(query_run run, const chunk_view *chunk, const layer_view *layer, int64_t kv_head) {
    int64_t groups = layer->groups;
    int64_t dim = layer->dim;
    int64_t r = run.first_query / groups;
    int32_t row = chunk->rows[r];
    const real *q = chunk->q + r * chunk->q_stride + kv_head * groups * dim;
    real *out = chunk->out + (r * layer->kv_heads + kv_head) * groups * dim;

    real queries[groups * dim];
    const float *angles = angles_of(layer, row);
    for (int64_t g = 0; g < groups; g++) rotate(queries + g * dim, q + g * dim, angles, dim);
    // The usual widths are spelled out as constants, so that the compiler keeps a head in registers.
    if (dim == 64) {
        attend_row(out, queries, row, layer, kv_head, 64);
    } else if (dim == 128) {
        attend_row(out, queries, row, layer, kv_head, 128);
    } else {
        attend_row(out, queries, row, layer, kv_head, dim);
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

// Stores the keys and values of a chunk's rows in `buffer`. Unless `out` is NULL, the rows then attend, and the buffer
// must already hold their ancestors from other chunks.
//
// `links` is [4, layer_rows]: subtree_end, position, parent and prefix_start. The other arguments are as in
// `layer_view` and `chunk_view`.
void attend(real *out, const real *q, const real *k, const real *v, real *buffer, const real *pool, const float *angles,
            const float *sinks, const int32_t *links, const int32_t *prefix_slots, const int32_t *rows, int64_t count,
            int64_t layer_rows, int64_t q_stride, int64_t k_stride, int64_t v_stride, int64_t kv_heads, int64_t groups,
            int64_t dim, int64_t window, double scale, double cap) {
    layer_view layer = {
        .subtree_end = links,
        .position = links + layer_rows,
        .parent = links + 2 * layer_rows,
        .prefix_start = links + 3 * layer_rows,
        .prefix_slots = prefix_slots,
        .buffer = buffer,
        .pool = pool,
        .angles = angles,
        .sinks = sinks,
        .kv_heads = kv_heads,
        .groups = groups,
        .dim = dim,
        .window = window,
        .scale = scale,
        .cap = cap,
    };
    chunk_view chunk = {
        .rows = rows,
        .count = count,
        .q = q,
        .k = k,
        .v = v,
        .q_stride = q_stride,
        .k_stride = k_stride,
        .v_stride = v_stride,
        .out = out,
    };
    int64_t most_runs_per_row = groups / TILE + 2;
    query_run runs[out ? count * most_runs_per_row : 1];
    int64_t run_count = out ? cut_into_runs(runs, &chunk, &layer) : 0;

#pragma omp parallel firstprivate(layer, chunk)
    {
        // The threads wait for one another at the end of this loop, so every key is stored before any is read.
#pragma omp for
        for (int64_t r = 0; r < count; r++) store_row(&chunk, &layer, r);

#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < kv_heads * run_count; task++) {
            int64_t kv_head = task / run_count;
            query_run run = runs[task % run_count];
            if (run.is_tile) {
                run_tile(run, &chunk, &layer, kv_head);
            } else {
                run_row(run, &chunk, &layer, kv_head);
            }
        }
    }
}
