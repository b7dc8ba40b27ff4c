"""How each head of one block reads the residual stream and writes to it."""

from functools import cached_property
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from steerline_data.sites import Component
from steerline_server.engines.torch.attribution.linear_parts import HeldNorm, OpenLinear
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.sites import ModelSites


class Written(NamedTuple):
    """What attention adds to the stream, in parts that sum to `attn_out`."""

    heads: torch.Tensor  # [heads, rows, hidden]
    bias: torch.Tensor  # [rows or 1, hidden]


class OpenBlock:
    """All is float32. It holds copies of the attention's weights once they are used, so make one for each visit."""

    def __init__(self, block: torch.nn.Module, sites: ModelSites, dtype: torch.dtype, device: torch.device) -> None:
        self._block = block
        self._sites = sites
        self._dtype = dtype
        self._device = device
        self._opened: dict[torch.nn.Module, OpenLinear] = {}  # q, k and v may come from one module

    @cached_property
    def attention_norm(self) -> torch.nn.Module:
        """The module between the stream and the projections to q, k and v."""
        path = self._sites.block.attention_norm
        return torch.nn.Identity() if path is None else self._block.get_submodule(path)

    @cached_property
    def mlp_norm(self) -> torch.nn.Module:
        path = self._sites.block.mlp_norm
        if path is None:
            return torch.nn.Identity()
        own_norm: torch.nn.Module | None = getattr(self._block, path)  # None where StableLM's blocks are parallel
        return own_norm or self.attention_norm

    def reading_weights(self, component: Component) -> torch.Tensor:
        """Returns the weights of `q`, `k` or `v`, as [its heads, hidden, head width]."""
        projection = self._sites.projection(self._block, component)
        weight = self._open(projection.module, self._sites.widths["resid_pre"]).weight
        by_head: torch.Tensor = projection.heads_of(weight.T)
        return by_head.transpose(0, 1)

    def written(self, heads: torch.Tensor) -> Written:
        """Takes the states of the site `heads`. A norm after attention is held at its scale for all heads together."""
        sites = self._sites
        output = self._open(self._block.get_submodule(sites.block.module("heads")), sites.widths["heads"])
        weights = output.weight.T.unflatten(0, (sites.heads, -1))  # [heads, head width, hidden]
        by_head = heads.float().unflatten(1, (sites.heads, -1)).transpose(0, 1)  # [heads, rows, head width]
        parts = torch.bmm(by_head, weights)
        bias = output.bias[None]
        if sites.block.norms_outputs:
            norm = HeldNorm.at(self._block.get_submodule(sites.block.module("attn_out")), parts.sum(0) + bias)
            parts = norm.scale(parts)
            bias = norm.scale(bias) + norm.shift
        if sites.multiplier != 1:
            return Written(parts * sites.multiplier, bias * sites.multiplier)
        return Written(parts, bias)

    def written_change(self, own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """Returns how much more each head writes in another run, [heads, rows, hidden], from both runs' `heads`."""
        if not self._sites.block.norms_outputs:  # so what a head writes is linear in its state
            return self.written(other.float() - own.float()).heads
        before = self.written(own)
        after = self.written(other)
        # The norm scales the bias too. Each head takes an equal share of that change, so that no change is left out.
        return after.heads - before.heads + (after.bias - before.bias) / self._sites.heads

    def _open(self, module: torch.nn.Module, inputs: int) -> OpenLinear:
        if module not in self._opened:
            self._opened[module] = OpenLinear.of(module, inputs, self._dtype, self._device)
        return self._opened[module]


class OpenBlocks:
    """`blocks[layer]` opens that block anew."""

    def __init__(self, model: PreTrainedModel, sites: ModelSites) -> None:
        self._blocks = decoder_blocks(model)
        self._sites = sites
        self._dtype = model.dtype
        self._device = model.device

    def __getitem__(self, layer: int) -> OpenBlock:
        return OpenBlock(self._blocks[layer], self._sites, self._dtype, self._device)
