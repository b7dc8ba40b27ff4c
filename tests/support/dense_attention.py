"""Forests of rows, and attention on them in float64 under one dense mask, which every back end is held to."""

from typing import NamedTuple

import numpy as np
import torch

from steerline_server.engines.planner.indices import NO_ENTRY, NO_ROW
from steerline_server.engines.torch.attention.interface import AttentionContext, Forest, Scoring

POOL_SLOTS = 200
KV_HEADS = 2
ALL_ROWS = 1 << 30  # a chunk that holds any forest


def forest_of(sequences_after):
    """Makes a forest from {a cached prefix's slots: the sequences of tokens that follow it}."""
    subtree_end, parent, position, prefix = [], [], [], []
    prefixes = [slots for slots in sequences_after if slots]

    def add_rows(trie, parent_row, slots, depth):
        for subtrie in trie.values():
            row = len(parent)
            parent.append(parent_row)
            position.append(len(slots) + depth)
            prefix.append(prefixes.index(slots) if slots else NO_ENTRY)
            subtree_end.append(None)
            add_rows(subtrie, row, slots, depth + 1)
            subtree_end[row] = len(parent)

    for slots, sequences in sequences_after.items():
        trie = {}
        for tokens in sequences:
            node = trie
            for token in tokens:
                node = node.setdefault(token, {})
        add_rows(trie, NO_ROW, slots, depth=0)
    return Forest(*map(np.array, (subtree_end, parent, position, prefix)), [np.array(slots) for slots in prefixes])


def mixed_forest():
    """Has prompts that share nothing, a little or a lot, and many that differ only in their last token.

    After cached prefixes it has one row alone, a few, and many.
    """
    prompts = [(*range(shared), *range(100 * rest, 101 * rest)) for shared in (0, 1, 45) for rest in (3, 37, 70)]
    prompts += [(*prompts[-1], last) for last in range(40)]
    slots = tuple(np.random.default_rng(0).permutation(POOL_SLOTS).tolist())
    after_prefixes = {
        slots[0:1]: [range(1)],
        slots[1:131]: [range(1)],
        slots[1:71]: [range(2), range(100, 160)],
        slots[140:149]: [range(3)],
        slots[150:200]: [range(1)],
    }
    by_last_slot = sorted(after_prefixes, key=lambda prefix: prefix[-1], reverse=True)
    return forest_of({prefix: after_prefixes[prefix] for prefix in by_last_slot} | {(): prompts})


def step_of_generations():
    """Has a row for each of some generations, of which most have prefixes that start alike, for more or less long."""
    slots = np.random.default_rng(0).permutation(POOL_SLOTS).tolist()
    shared_lengths = [150, 150, 140, 66, 150, 150, 10, 0, 130, 130, 130, 130]
    return forest_of(
        {(*slots[:shared], *slots[160 + n : 163 + 2 * n]): [range(1)] for n, shared in enumerate(shared_lengths)}
    )


def long_prompts():
    """Has long runs of rows without a branch: from the start, after a prefix, and off the middle of another."""
    text = list(range(300))
    return forest_of({(): [text, [*text[:100], *range(500, 770)], [*text, 7], [*text, 8]], (3, 1, 4): [text, [9]]})


def random_forest(rng):
    """Has a few cached prefixes, which may share slots, and after each some sequences that branch off one another."""
    sequences_after = {}
    for _ in range(rng.integers(1, 5)):
        prefix_length = rng.choice([0, 1, rng.integers(2, POOL_SLOTS)])
        slots = tuple(rng.permutation(POOL_SLOTS)[:prefix_length].tolist())
        sequences = [[]]
        for _ in range(rng.integers(1, 8)):
            earlier = sequences[rng.integers(len(sequences))]
            shared = earlier[: rng.integers(len(earlier) + 1)]
            added = rng.integers(1000, size=rng.choice([1, 3, 40])).tolist()
            sequences.append(shared + added)
        sequences_after[slots] = sequences
    return forest_of(sequences_after)


def history(forest, row):
    """Lists what a row sees, by position. A slot of the pool is numbered after all the rows."""
    path = [row]
    while forest.parent[path[0]] != NO_ROW:
        path.insert(0, forest.parent[path[0]])
    if forest.prefix[row] == NO_ENTRY:
        return path
    return [forest.row_count + slot for slot in forest.prefixes[forest.prefix[row]]] + path


def dense_attention(forest, q, k, v, pool, window, scoring):
    """Attends in float64, under a mask of every row against every row and every slot."""
    row_count, query_heads, _ = q.shape
    visible = np.zeros((row_count, row_count + POOL_SLOTS), bool)
    for row in range(row_count):
        seen = history(forest, row)
        visible[row, seen[-window:] if window else seen] = True
    groups = query_heads // KV_HEADS
    keys = torch.cat([k, pool[:, 0]]).double().repeat_interleave(groups, 1)
    values = torch.cat([v, pool[:, 1]]).double().repeat_interleave(groups, 1)
    scores = torch.einsum("qhd,khd->hqk", q.double(), keys) * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores.masked_fill(~torch.from_numpy(visible), -torch.inf)
    sinks = torch.full([query_heads], -torch.inf) if scoring.sinks is None else scoring.sinks
    with_sinks = torch.cat([scores, sinks[:, None, None].expand(-1, row_count, 1)], 2)
    return torch.einsum("hqk,khd->qhd", with_sinks.softmax(-1)[..., :-1], values)


def run_layer(backend, forest, attends, q, k, v, pool, window, scoring):
    """Runs every chunk as the decoder does, and returns the attending rows' outputs."""
    kv_only, attending = np.flatnonzero(~attends), np.flatnonzero(attends)
    layout = backend.lay_out(forest, kv_only, attending)
    buffer = torch.full((forest.row_count, *pool.shape[1:]), torch.nan, dtype=pool.dtype, device=pool.device)
    waiting = np.concatenate([kv_only, attending])
    outputs = []
    for chunk in layout.kv_only + layout.attending:
        rows, waiting = np.split(waiting, [chunk.count])
        context = AttentionContext(backend, chunk, buffer, pool.flatten(1), window)
        output = backend.attend(q[rows], k[rows], v[rows], context, scoring)
        if chunk.attends:
            outputs.append(output)
    return torch.cat(outputs)


class LayerKind(NamedTuple):
    groups: int  # query heads for each kv head
    dim: int
    window: int | None = None
    bias: float = 0  # the first two numbers of every query and key
    cap: float | None = None
    has_sinks: bool = False


LAYER_KINDS = {
    "grouped": LayerKind(groups=3, dim=24),
    "window": LayerKind(groups=1, dim=64, window=8),
    "wide": LayerKind(groups=7, dim=128, window=70),
    "more queries to a key than a tile holds": LayerKind(groups=50, dim=8),
    "scores in the hundreds, as Qwen2 has": LayerKind(groups=3, dim=24, bias=30),
    "soft cap": LayerKind(groups=2, dim=24, window=20, cap=1.5),
    "a width that fills no whole number of vectors": LayerKind(groups=2, dim=88, cap=1.5, has_sinks=True),
    "sinks": LayerKind(groups=2, dim=24, window=20, has_sinks=True),
}


def check_attention(make_backend, dtype, kind, forest, attends_by_chunk_rows, device="cpu"):
    query_heads = KV_HEADS * kind.groups
    q, k, v = (torch.randn(forest.row_count, heads, kind.dim).to(dtype) for heads in (query_heads, KV_HEADS, KV_HEADS))
    pool = torch.randn(POOL_SLOTS, 2, KV_HEADS, kind.dim).to(dtype)
    for vectors in (q, k, pool[:, 0]):
        vectors[..., :2] = kind.bias
    sinks = torch.randn(query_heads) * 3 if kind.has_sinks else None
    scoring = Scoring(0.3 * (24 / kind.dim) ** 0.5, kind.cap, sinks)
    dense = dense_attention(forest, q, k, v, pool, kind.window, scoring)
    tolerance = {torch.float32: 2e-4, torch.float16: 0.005, torch.bfloat16: 0.04}[dtype]
    q, k, v, pool = (tensor.to(device) for tensor in (q, k, v, pool))
    scoring = Scoring(scoring.scale, scoring.cap, None if sinks is None else sinks.to(device))
    for chunk_rows, attends in attends_by_chunk_rows.items():
        ours = run_layer(make_backend(chunk_rows), forest, attends, q, k, v, pool, kind.window, scoring)
        torch.testing.assert_close(ours.double().cpu(), dense[attends], atol=tolerance, rtol=0)


def check_on_the_mixed_forest(make_backend, dtype, kind):
    forest = mixed_forest()
    every_row = np.ones(forest.row_count, bool)
    two_in_seven = np.arange(forest.row_count) % 7 < 2
    check_attention(make_backend, dtype, kind, forest, {32: every_row, 101: two_in_seven, ALL_ROWS: every_row})
    step = step_of_generations()
    check_attention(make_backend, dtype, kind, step, {ALL_ROWS: np.ones(step.row_count, bool)})


def random_layer(seed):
    """Returns a kind of layer, a forest, and which of its rows attend."""
    rng = np.random.default_rng(seed)
    forest = random_forest(rng)
    kind = LayerKind(
        groups=int(rng.integers(1, 4)),
        dim=8,
        window=[None, 1, 5, 50][seed % 4],
        cap=[None, 1.5][rng.integers(2)],
        has_sinks=rng.random() < 0.5,
    )
    attends = rng.random(forest.row_count) < rng.choice([0.1, 0.6, 1])
    attends[-1] = True
    return kind, forest, attends


def check_on_random_forests(make_backend, dtype):
    for seed in range(12):
        kind, forest, attends = random_layer(seed)
        check_attention(make_backend, dtype, kind, forest, {1 + 7 * seed: attends, ALL_ROWS: attends})
