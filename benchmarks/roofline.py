"""The roofline: the matrix products that a job cannot avoid, over the best rate that this device gives."""

import time
from functools import partial

import torch

from steerline_server.engines.torch.kernels import modules, onednn
from steerline_server.engines.torch.kernels.library import find_kernels
from steerline_server.engines.torch.kernels.panels import LinearWeights

_CPU_ROWS = (256, 512, 2048)  # the sizes of product that are tried
_GPU_ROWS = (4096, 16384)
_TRIES = 8  # of each size


def best_rate(block):
    """Returns the most FLOP/s that any implementation reaches on a block's widest layer, in many tries."""
    weight = max(block.parameters(), key=torch.numel).detach()
    if weight.shape[0] < weight.shape[1]:
        weight = weight.T
    weight = weight.contiguous()  # [outputs, inputs]
    products = _implementations(weight)
    sizes = _CPU_ROWS if weight.device.type == "cpu" else _GPU_ROWS

    best = 0
    for rows in sizes * _TRIES:
        x = torch.randn(rows, weight.shape[1]).to(weight)
        for product in products:
            began = time.perf_counter()
            product(x)[0, 0].item()  # reading a value waits for a GPU
            seconds = time.perf_counter() - began
            best = max(best, 2 * rows * weight.numel() / seconds)
    return best


def _implementations(weight):
    """Returns PyTorch's product with this weight, and oneDNN's and our own where they have its dtype and device."""
    products = [partial(torch.nn.functional.linear, weight=weight)]
    if onednn.supports(weight.dtype, weight.device):
        products.append(onednn.Linear(LinearWeights(weight, None)))
    if kernels := find_kernels(weight.dtype, weight.device):
        products.append(modules.Linear(kernels, LinearWeights(weight, None)))
    return products


def distinct_tokens(prompt_ids):
    """Counts the prompts' tokens. Those with the same history count once."""
    return len({tuple(ids[: position + 1]) for ids in prompt_ids for position in range(len(ids))})


def flop(block, passes):
    """Returns the FLOP of so many passes of one token through one layer, without attention's own arithmetic."""
    return 2 * passes * sum(weight.numel() for weight in block.parameters())


def add_rooflines(rounds):
    """Adds a roofline to each round that counted its FLOP.

    All get the best product rate of any round, since one round's may have been measured in a slow spell.
    """
    best = max((round_.product_rate for round_ in rounds), default=0)
    for round_ in rounds:
        if round_.flop_each:
            round_.rates["roofline"] = best / round_.flop_each
