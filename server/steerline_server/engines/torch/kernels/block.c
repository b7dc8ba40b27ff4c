// A whole block of Llama's kind, in one call:
//
//   states += out(attention(qkv(norm(states))))
//   states += down(silu(gate(x)) * up(x)),  where x = norm(states)
//
// It calls the kernels that the block's modules would, and so gives the same bits. What it saves is the Python between
// them. That is slow when each product has just pushed the interpreter out of the caches, and the other threads idle.

#include <stddef.h>

#include "attention.h"
#include "gemm.h"
#include "norm.h"

// block.py has each of these three with the same fields, in the same order.
typedef struct {
    const void *panels;
    const float *bias;
    int64_t inputs, outputs;
} linear;

typedef struct {
    const float *weight;  // NULL for a norm that the block lacks
    double epsilon;
} rms_norm;

typedef struct {
    rms_norm attention_norm, q_norm, k_norm, mlp_norm;
    linear qkv, out, gate_up, down;
} llama_block;

INLINE void multiply(real *out, const real *x, linear layer, int64_t rows, int gated) {
    gemm(out, x, layer.panels, layer.bias, rows, layer.inputs, layer.outputs, gated, /* unrounded */ 0);
}

// For each row, adds `term` to its state unless that is NULL, and then norms the state into `normed` unless that is.
// A state stays in the first cache from the one to the other. Each array is [rows, width].
static void add_and_norm(real *normed, float *states, const real *term, rms_norm norm, int64_t rows, int64_t width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        float *state = states + row * width;
        if (term) {
            VECTORISED for (int64_t i = 0; i < width; i++) state[i] += widen(term[row * width + i]);
        }
        if (normed) normalise(normed + row * width, state, norm.weight, width, norm.epsilon);
    }
}

// Norms each head of the queries and of the keys, in place.
static void norm_heads(real *qkv, const llama_block *block, const layer_view *layer, int64_t rows) {
    int64_t query_heads = layer->kv_heads * layer->groups;
#pragma omp parallel for if (rows * block->qkv.outputs > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t head = 0; head < query_heads + layer->kv_heads; head++) {
            rms_norm norm = head < query_heads ? block->q_norm : block->k_norm;
            real *x = qkv + row * block->qkv.outputs + head * layer->dim;
            normalise_reals(x, x, norm.weight, layer->dim, norm.epsilon);
        }
    }
}

// Runs a chunk through the block, in place. Unless it `attends`, it only stores its keys and values.
//   states:        [count, hidden]
//   rows:          [count], as in `chunk_view`
//   narrow_room:   [count, the larger of hidden and the query heads' width]
//   wide_room:     [count, the largest of the products' outputs]
void run_block(float *states, const llama_block *block, const layer_view *layer, const int32_t *rows,
               real *narrow_room, real *wide_room, int64_t count, int64_t attends) {
    int64_t hidden = block->qkv.inputs;
    int64_t kv_width = layer->kv_heads * layer->dim;
    int64_t q_width = kv_width * layer->groups;

    // Each step reads one of the two rooms, and writes the other.
    real *normed = narrow_room;
    add_and_norm(normed, states, NULL, block->attention_norm, count, hidden);
    real *qkv = wide_room;
    multiply(qkv, normed, block->qkv, count, /* gated */ 0);
    if (block->q_norm.weight) norm_heads(qkv, block, layer, count);
    real *attended = narrow_room;
    chunk_view chunk = {
        .rows = rows,
        .count = count,
        .q = qkv,
        .k = qkv + q_width,
        .v = qkv + q_width + kv_width,
        .q_stride = block->qkv.outputs,
        .k_stride = block->qkv.outputs,
        .v_stride = block->qkv.outputs,
        .out = attends ? attended : NULL,
    };
    attend(layer, &chunk);
    if (!attends) return;
    real *attention_output = wide_room;
    multiply(attention_output, attended, block->out, count, /* gated */ 0);

    add_and_norm(normed, states, attention_output, block->mlp_norm, count, hidden);
    real *neurons = wide_room;
    multiply(neurons, normed, block->gate_up, count, /* gated */ 1);
    real *mlp_output = narrow_room;
    multiply(mlp_output, neurons, block->down, count, /* gated */ 0);
    add_and_norm(NULL, states, mlp_output, (rms_norm){0}, count, hidden);
}
