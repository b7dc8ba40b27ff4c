"""Times one layer's attention on the Triton kernel beside the tiles, in the shape of Llama-3.1-8B.

On a CPU it is a small rehearsal, of the tiles alone.
"""

import argparse
import statistics

import numpy as np
import torch

from steerline_server.engines.planner.indices import NO_ENTRY, NO_ROW
from steerline_server.engines.torch.attention.in_triton import TritonAttention
from steerline_server.engines.torch.attention.interface import AttentionContext, Forest, Scoring
from steerline_server.engines.torch.attention.tiled import TiledAttention
from timing import timed

_KV_HEADS = 8
_GROUPS = 4
_DIM = 128
_ALL_ROWS = 1 << 30
_TRIES = 6  # of which the first warms up
_REHEARSAL_DIVISOR = 16


def step(streams, tokens):
    """Returns a row for each generation. Their slots lie as those of generations that have grown side by side."""
    rows = np.arange(streams)
    prefixes = [np.arange(tokens) * streams + row for row in rows]
    return Forest(rows + 1, np.full(streams, NO_ROW), np.full(streams, tokens), prefix=rows, prefixes=prefixes)


def prompts(count, tokens):
    rows = np.arange(count * tokens)
    position = rows % tokens
    parent = np.where(position == 0, NO_ROW, rows - 1)
    return Forest(rows - position + tokens, parent, position, np.full(len(rows), NO_ENTRY), prefixes=[])


def milliseconds(backend, forest, dtype, device):
    """Returns the medians: of the host's laying out, which a batch does a few times, and of one layer's attention."""
    rows = np.arange(forest.row_count)
    slots = sum(map(len, forest.prefixes))
    pool = torch.randn(slots, 2 * _KV_HEADS * _DIM, dtype=dtype, device=device)
    q = torch.randn(len(rows), _KV_HEADS * _GROUPS, _DIM, dtype=dtype, device=device)
    k, v = torch.randn(2, len(rows), _KV_HEADS, _DIM, dtype=dtype, device=device)
    buffer = torch.empty(len(rows), 2, _KV_HEADS, _DIM, dtype=dtype, device=device)
    layouts = [timed(backend.lay_out, forest, rows[:0], rows) for _ in range(_TRIES)]
    [chunk] = layouts[-1].result.attending

    def attend():
        backend.attend(q, k, v, AttentionContext(backend, chunk, buffer, pool, None), Scoring(_DIM**-0.5))
        if device.type == "cuda":
            torch.cuda.synchronize()

    layers = [timed(attend) for _ in range(_TRIES)]
    return [1000 * statistics.median(one.seconds for one in tries[1:]) for tries in (layouts, layers)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = torch.device(parser.parse_args().device)
    backends = [TiledAttention(_ALL_ROWS, device)]
    if device.type == "cuda":
        backends.append(TritonAttention(_GROUPS, device))
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    divisor = 1 if device.type == "cuda" else _REHEARSAL_DIVISOR

    for make_forest, count, tokens in [(step, 1, 2000), (step, 256, 2000), (prompts, 128, 96), (prompts, 2, 8192)]:
        count = max(count // divisor, 1)
        tokens //= divisor
        for backend in backends:
            laying_out, layer = milliseconds(backend, make_forest(count, tokens), dtype, device)
            work = f"{make_forest.__name__}, {count} x {tokens} tokens"
            print(f"{work:30}{backend.name:18}{layer:8.2f} ms a layer, and {laying_out:.2f} ms to lay out")


if __name__ == "__main__":
    main()
