"""Our matrix kernel beside oneDNN with packed weights, on each of a model's gated layers in turn, as in a pass."""

import statistics

import torch

from steerline_server.engines.torch.kernels import modules, onednn
from steerline_server.engines.torch.kernels.library import find_kernels
from steerline_server.engines.torch.kernels.panels import LinearWeights
from timing import timed

_ROWS = (1, 8, 32, 128, 768)
_TRIES = 4  # of which the first warms up


def products(contenders):
    """Returns our rate over oneDNN's, by the rows in a product."""
    mlps = [block.mlp for block in contenders.hooks.blocks]
    weight = mlps[0].gate_proj.weight.detach()  # [outputs, inputs]
    kernels = find_kernels(weight.dtype, weight.device)
    if not kernels or not onednn.supports(weight.dtype, weight.device):
        return "not measured: our kernel or oneDNN's is missing for this dtype on this device"
    our_layers = [modules.Linear(kernels, *_gate_and_up(mlp)) for mlp in mlps]
    onednn_layers = [onednn.GatedLinear(*_gate_and_up(mlp)) for mlp in mlps]

    medians = {}
    for rows in _ROWS:
        x = torch.randn(rows, weight.shape[1]).to(weight)
        ratios = []
        for _ in range(_TRIES):
            onednn_seconds = timed(_run_each, onednn_layers, x).seconds
            our_seconds = timed(_run_each, our_layers, x).seconds
            ratios.append(onednn_seconds / our_seconds)
        medians[f"{rows} rows"] = round(statistics.median(ratios[1:]), 2)
    return medians


def _gate_and_up(mlp):
    return [LinearWeights(layer.weight.detach(), None) for layer in (mlp.gate_proj, mlp.up_proj)]


def _run_each(layers, x):
    for layer in layers:
        layer(x)
