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
// A chunk's queries are cut into runs, and a thread's task is one run in one kv head. Many queries that follow the same
// cached prefix go in tiles (attention_tile.h). Rows with few such neighbours go another way (attention_rows.h).

#include <omp.h>

#include "attention_rows.h"
#include "attention_tile.h"

enum { MOST_SHARING = 64 };  // queries that fetch the start of their prefixes together

// Counts the leading slots that the cached prefixes of two rows have in common. It counts none unless each row comes
// right after its prefix and sees all of it, as a generation's token does where no window cuts in.
static int32_t common_slots(const layer_view *layer, int32_t a, int32_t b) {
    int are_roots = layer->parent[a] == NONE && layer->parent[b] == NONE;
    int see_all = layer->position[a] < layer->window && layer->position[b] < layer->window;
    if (!are_roots || !see_all) return 0;
    const int32_t *slots_of_a = layer->prefix_slots + layer->prefix_start[a];
    const int32_t *slots_of_b = layer->prefix_slots + layer->prefix_start[b];
    int32_t length = least(layer->position[a], layer->position[b]);
    int32_t count = 0;
    while (count < length && slots_of_a[count] == slots_of_b[count]) count++;
    return count;
}

// Adds the chunk's row r to a run that ends just before it, if they share enough keys. Returns whether it did.
static int join_run(query_run *run, int64_t r, const chunk_view *chunk, const layer_view *layer) {
    int64_t tasks_per_thread = chunk->count * layer->kv_heads / omp_get_max_threads();  // if no row joins another
    int64_t row_count = run->query_count / layer->groups + 1;
    int keeps_threads_busy = 2 * row_count <= tasks_per_thread;
    if (run->is_tile || !keeps_threads_busy || row_count * layer->groups > MOST_SHARING) return 0;

    int32_t common = common_slots(layer, chunk->rows[run->first_query / layer->groups], chunk->rows[r]);
    int would_halve_the_sharing = common < run->shared / 2;  // of the rows that the run has already
    if (common < BLOCK || would_halve_the_sharing) return 0;
    run->shared = run->shared ? least(run->shared, common) : common;
    run->query_count += layer->groups;
    return 1;
}

// Cuts the chunk's queries into runs. Returns how many there are.
static int64_t cut_into_runs(query_run *runs, const chunk_view *chunk, const layer_view *layer) {
    int64_t groups = layer->groups;
    int64_t run_count = 0;
    int64_t first = 0;
    while (first < chunk->count) {
        // The chunk's rows from `first` to before `stop` have the same prefix.
        int32_t prefix = layer->prefix_start[chunk->rows[first]];
        int64_t stop = first + 1;
        while (stop < chunk->count && layer->prefix_start[chunk->rows[stop]] == prefix) stop++;

        int64_t row_count = stop - first;
        if (row_count > 1 && row_count * groups > LANES) {  // else most of a tile's lanes would be idle
            for (int64_t query = first * groups; query < stop * groups; query += TILE) {
                int32_t query_count = least(TILE, stop * groups - query);
                runs[run_count] = (query_run){.first_query = query, .query_count = query_count, .is_tile = 1};
                run_count++;
            }
        } else {
            for (int64_t r = first; r < stop; r++) {
                if (run_count && join_run(runs + run_count - 1, r, chunk, layer)) continue;
                runs[run_count] = (query_run){.first_query = r * groups, .query_count = groups};
                run_count++;
            }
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

void attend(const layer_view *layer, const chunk_view *chunk) {
    int64_t most_runs_per_row = layer->groups / TILE + 2;  // its whole tiles, and a part of one at either end
    query_run runs[chunk->out ? chunk->count * most_runs_per_row : 1];
    int64_t run_count = chunk->out ? cut_into_runs(runs, chunk, layer) : 0;

#pragma omp parallel
    {
        // The threads wait for one another at the end of this loop, so every key is stored before any is read.
#pragma omp for
        for (int64_t r = 0; r < chunk->count; r++) store_row(chunk, layer, r);

#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < layer->kv_heads * run_count; task++) {
            int64_t kv_head = task / run_count;
            query_run run = runs[task % run_count];
            if (run.is_tile) {
                run_tile(run, chunk, layer, kv_head);
            } else {
                run_rows(run, chunk, layer, kv_head);
            }
        }
    }
}
