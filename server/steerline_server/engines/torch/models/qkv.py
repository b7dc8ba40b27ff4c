"""Where the sites `q`, `k` and `v` lie among the outputs of attention's linear modules.

With four query heads and two key-value heads, the outputs are in one of four orders:

    separate    q0 q1 q2 q3 | k0 k1 | v0 v1      a module for each, as in Llama
    gated       q0 g0 q1 g1 ... | k0 k1 | v0 v1  the same, with a gate after each query head, as in Qwen3.5
    in turn     q0 q1 q2 q3 k0 k1 v0 v1          one module, as in GPT-2, Phi-3 and our own FusedAttention
    by group    q0 q1 k0 v0 q2 q3 k1 v1          one module, as in GPT-NeoX, Falcon and Bloom
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from steerline_data.sites import QKV, Component

Order = Literal["separate", "gated", "in turn", "by group"]
OUR_FUSED_NAME = "qkv_proj"  # of the module with which FusedAttention replaces three separate ones


class Projection(NamedTuple):
    module: torch.nn.Module  # the linear module that makes a site
    # From any tensor [..., that module's outputs] to the site's part of it, [..., its heads, a head's width].
    heads_of: Callable[[torch.Tensor], torch.Tensor]


class QkvLayout(NamedTuple):
    attention: str  # the path of the attention module in a block
    fused_name: str  # of its one linear module, or "" if each site has its own
    order: Order
    query_heads: int
    kv_heads: int  # in the first layer that has them. Only where each site has its own module may others differ.

    def heads_at(self, component: Component) -> int:
        return self.query_heads if component == "q" else self.kv_heads

    def projection(self, block: torch.nn.Module, component: Component) -> Projection:
        layout = self._as_it_is_in(block)

        def heads_of(outputs: torch.Tensor) -> torch.Tensor:
            side_by_side = layout._part(component, outputs).flatten(-2)
            heads: torch.Tensor = side_by_side.unflatten(-1, (self.heads_at(component), -1))
            return heads

        return Projection(layout._module(block, component), heads_of)

    def attach(
        self, block: torch.nn.Module, component: Component, callback: Callable[[torch.Tensor], None]
    ) -> RemovableHandle:
        """Has the block call `callback` with the site's states, [tokens, width], which it may change in place."""
        layout = self._as_it_is_in(block)
        return layout._module(block, component).register_forward_hook(partial(layout._on_output, component, callback))

    def _as_it_is_in(self, block: torch.nn.Module) -> "QkvLayout":
        """Returns the block's layout now, which is another once the kernels have joined its three modules."""
        if self.order == "separate" and hasattr(block.get_submodule(self.attention), OUR_FUSED_NAME):
            return self._replace(fused_name=OUR_FUSED_NAME, order="in turn")
        return self

    def _module(self, block: torch.nn.Module, component: Component) -> torch.nn.Module:
        name = self.fused_name or f"{component}_proj"
        return block.get_submodule(f"{self.attention}.{name}")

    def _part(self, component: Component, outputs: torch.Tensor) -> torch.Tensor:
        """Returns a view of the site's part of [..., outputs], as [..., runs of its columns, a run's length]."""
        if self.order == "gated" and component == "q":
            with_gates: torch.Tensor = outputs.unflatten(-1, (self.query_heads, 2, -1))
            return with_gates.select(-2, 0)
        if not self.fused_name:
            return outputs.unsqueeze(-2)
        groups = self.kv_heads if self.order == "by group" else 1
        head_width = outputs.shape[-1] // (self.query_heads + 2 * self.kv_heads)
        widths = [self.heads_at(each) // groups * head_width for each in QKV]  # within a group
        place = QKV.index(component)
        by_group: torch.Tensor = outputs.unflatten(-1, (groups, -1))
        return by_group.narrow(-1, start=sum(widths[:place]), length=widths[place])

    def _on_output(
        self,
        component: Component,
        callback: Callable[[torch.Tensor], None],
        module: object,
        args: object,
        output: torch.Tensor,
    ) -> torch.Tensor:
        if output.requires_grad:  # autograd forbids changing it if it is a view that a frozen product made
            output = output.clone()
        part = self._part(component, output)
        states = part.clone(memory_format=torch.contiguous_format)
        callback(states.view(-1, states.shape[-2:].numel()))
        part.copy_(states)
        return output
