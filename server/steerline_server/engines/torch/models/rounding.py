"""Rounds merged weights to half precision without losing a small update.

A base weight is already a number of that precision. So rounding to the nearest would take it back to where it was
whenever its update is under half the gap to the next number, which in bfloat16 is 0.2 to 0.4% of the weight. Most of a
fine-tune's updates are that small. Stochastic rounding keeps them on average, and a product sums over many.

`arithmetic.rounded` does the like for steered states. It draws nothing, since it runs inside compiled graphs.
"""

import torch

from steerline_server.engines.edits.arithmetic import DROPPED_BITS

# Drawing is slow, so the draws are repeated. A prime number of them does not line up in a weight's columns.
_DRAWS = 262_147


def round_stochastically(values: torch.Tensor, dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Returns each finite float32 value as one of its two neighbours in `dtype`, with chances that make the mean exact.

    1.001 lies between bfloat16's 1 and 1.0078, so it goes up 13% of the time. A value that `dtype` holds is kept.
    The draws depend on `seed` alone, and so are the same at every start and on every device.
    """
    step = 1 << DROPPED_BITS[dtype]  # from one neighbour's bits to the other's
    bits = values.clone(memory_format=torch.contiguous_format).view(torch.int32)
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randint(step, [min(bits.numel(), _DRAWS)], generator=generator, dtype=torch.int32).to(bits.device)
    # A draw carries into the bits that stay, and so rounds away from zero, as often as the dropped bits are large.
    for chunk in bits.flatten().split(_DRAWS):
        chunk += draws[: len(chunk)]
    bits &= -step
    return bits.view(torch.float32).to(dtype)
