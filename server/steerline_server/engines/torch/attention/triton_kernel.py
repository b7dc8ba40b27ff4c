# mypy: ignore-errors
"""The twin of `kernels/attention.c` for a GPU, in Triton, whose language has no types that mypy could check.

One program runs a *tile* of queries in one kv head, with the running softmax that attention.c describes. Its queries
and its sums stay in registers, while one block of keys and values at a time passes through shared memory. It reads the
layer's rows from the KV buffer, backwards, and then its cached prefix from the pool, by a table of slots.
"""

import torch
import triton
import triton.language as tl

from steerline_server.engines.torch.attention.interface import NO_WINDOW, AttentionContext, Scoring

_NO_SCORE = tl.constexpr(-3e38)  # `top` before any score. With minus infinity, a block that is all masked gives a NaN.
_LEAST_SIDE = 16  # of a matrix in `tl.dot`
_BLOCK_BYTES = 16 << 10  # of one block's keys. A few such blocks, and the queries, must fit in shared memory.
_LARGEST_BLOCK = 64  # keys
OPTIONS = {"num_warps": 4, "num_stages": 2}


@triton.jit
def _take_block(
    softmax,
    queries,  # [LANES, PADDED_DIM]
    keys_start,  # [BLOCK] pointers. A key's value lies KV_WIDTH further on.
    is_read,  # [BLOCK]: the others count as zeros
    visible,  # [LANES, BLOCK]
    scale,
    cap,
    KV_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    """Returns the running softmax after one more block of keys and values."""
    top, total, mixed = softmax  # [LANES], [LANES] and [LANES, PADDED_DIM]
    dims = tl.arange(0, PADDED_DIM)
    elements = keys_start[:, None] + dims[None, :]
    is_loaded = is_read[:, None] & (dims < DIM)[None, :]
    keys = tl.load(elements, is_loaded, other=0.0)
    values = tl.load(elements + KV_WIDTH, is_loaded, other=0.0)

    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale  # by default, float32 would be TF32
    if cap > 0:  # cap * tanh(score / cap), by tanh(x) = 2 * sigmoid(2x) - 1
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
    scores = tl.where(visible, scores, -float("inf"))

    new_top = tl.maximum(top, tl.max(scores, 1))
    decay = tl.exp(top - new_top)
    weights = tl.exp(scores - new_top[:, None])
    total = total * decay + tl.sum(weights, 1)
    mixed = mixed * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
    return new_top, total, mixed


# Triton would compile again for some values and alignments of these, in forms that no check has run.
@triton.jit(
    do_not_specialize=["window", "has_sinks"],
    do_not_specialize_on_alignment=["sinks", "rows", "subtree_end", "position", "parent", "prefix_start"],
)
def attend(
    out,  # [the chunk's rows, KV_HEADS * GROUPS, DIM]
    q,  # the same
    buffer,  # [the layer's rows, 2, KV_HEADS, DIM]
    pool,  # [slots, 2, KV_HEADS, DIM]
    sinks,  # [KV_HEADS * GROUPS]
    tiles,  # these two as in `TritonChunk`
    rows,
    subtree_end,  # these five as in `Links`
    position,
    parent,
    prefix_start,
    prefix_slots,
    window,
    has_sinks,
    scale,
    cap,  # 0 for none
    KV_HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,  # a power of two
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tile = tiles + 3 * tl.program_id(0)
    first_query = tl.load(tile)
    queries_end = tl.load(tile + 1)
    prefix_length = tl.load(tile + 2)
    kv_head = tl.program_id(1)
    KV_WIDTH: tl.constexpr = KV_HEADS * DIM

    # Each of these is [LANES]. Spare lanes repeat the last query.
    lane_query = first_query + tl.arange(0, LANES)
    query = tl.minimum(lane_query, queries_end - 1)
    query_head = kv_head * GROUPS + query % GROUPS
    row = tl.load(rows + query // GROUPS).to(tl.int32)
    horizon = tl.load(position + row) - window  # a lane sees only the positions after it
    first_row = tl.min(row)
    earliest_horizon = tl.min(horizon)

    dims = tl.arange(0, PADDED_DIM)
    head_start = ((query // GROUPS).to(tl.int64) * (KV_HEADS * GROUPS) + query_head) * DIM
    elements = head_start[:, None] + dims[None, :]
    queries = tl.load(q + elements, (dims < DIM)[None, :], other=0.0)

    # A sink is a first score, without a value.
    has_sink = tl.full([LANES], has_sinks, tl.int32) > 0
    top = tl.where(has_sink, tl.load(sinks + query_head, has_sink, other=0.0).to(tl.float32), _NO_SCORE)
    softmax = (top, has_sink.to(tl.float32), tl.zeros([LANES, PADDED_DIM], tl.float32))

    # The tile's own rows, and then its first row's ancestors. Each block of rows ends just before `rows_end`.
    rows_end = tl.max(row) + 1
    while rows_end > 0:
        key_row = rows_end - BLOCK + tl.arange(0, BLOCK)
        viewers_end = tl.load(subtree_end + key_row, key_row >= 0, other=0)
        key_position = tl.load(position + key_row, key_row >= 0, other=0)
        reaches_the_tile = viewers_end > first_row
        is_read = reaches_the_tile & (key_position > earliest_horizon)
        is_in_subtree = (key_row[None, :] <= row[:, None]) & (row[:, None] < viewers_end[None, :])
        visible = is_in_subtree & (key_position[None, :] > horizon[:, None])
        keys_start = buffer + key_row.to(tl.int64) * (2 * KV_WIDTH) + kv_head * DIM
        softmax = _take_block(softmax, queries, keys_start, is_read, visible, scale, cap, KV_WIDTH, DIM, PADDED_DIM)

        rows_end -= BLOCK
        if rows_end <= first_row:  # other branches may lie between here and the next ancestor, and are passed over
            earliest = tl.min(tl.where(reaches_the_tile, key_row, first_row))
            window_goes_on = tl.load(position + earliest) - 1 > earliest_horizon
            rows_end = tl.where(window_goes_on, tl.load(parent + earliest) + 1, 0)  # a root's parent is -1

    slots = prefix_slots + tl.load(prefix_start + first_row)  # never read if there is no prefix
    for first_position in range(tl.maximum(earliest_horizon + 1, 0), prefix_length, BLOCK):
        key_position = first_position + tl.arange(0, BLOCK)
        is_read = key_position < prefix_length
        visible = is_read[None, :] & (key_position[None, :] > horizon[:, None])
        slot = tl.load(slots + key_position, is_read, other=0)
        keys_start = pool + slot.to(tl.int64) * (2 * KV_WIDTH) + kv_head * DIM
        softmax = _take_block(softmax, queries, keys_start, is_read, visible, scale, cap, KV_WIDTH, DIM, PADDED_DIM)

    _, total, mixed = softmax
    is_written = (lane_query < queries_end)[:, None] & (dims < DIM)[None, :]
    tl.store(out + elements, (mixed / total[:, None]).to(out.dtype.element_ty), is_written)


def constants(kv_heads: int, groups: int, dim: int, dtype: torch.dtype, lanes: int) -> dict[str, int]:
    """Returns the arguments of `attend` that it is compiled for."""
    padded_dim = max(triton.next_power_of_2(dim), _LEAST_SIDE)
    fitting_keys = _BLOCK_BYTES // (padded_dim * dtype.itemsize)
    return {
        "KV_HEADS": kv_heads,
        "GROUPS": groups,
        "DIM": dim,
        "PADDED_DIM": padded_dim,
        "LANES": lanes,
        "BLOCK": min(max(fitting_keys, _LEAST_SIDE), _LARGEST_BLOCK),
    }


def launch(out: torch.Tensor, q: torch.Tensor, context: AttentionContext, scoring: Scoring) -> None:
    """Queues the attention of a `TritonChunk`. `out` and `q` are contiguous, and the buffer has the chunk's keys."""
    chunk = context.chunk
    _, _, kv_heads, dim = context.buffer.shape
    # The check at the start has a stand-in for the pool, and an empty tensor has no address.
    pool = context.pool if context.pool.numel() else context.buffer
    attend[len(chunk.tiles), kv_heads](
        out,
        q,
        context.buffer,
        pool,
        q if scoring.sinks is None else scoring.sinks,  # any pointer of that type will do where it is not read
        chunk.tiles,
        chunk.rows,
        *chunk.links,
        min(context.window or NO_WINDOW, NO_WINDOW),
        int(scoring.sinks is not None),
        float(scoring.scale),
        float(scoring.cap or 0),
        **constants(kv_heads, q.shape[1] // kv_heads, dim, q.dtype, chunk.lanes),
        **OPTIONS,
    )
