"""A model's sites, and the hooks at them. `site_trial.py` finds out which sites it has."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from steerline_data.sites import QKV, Component, SiteWidths
from steerline_server.engines.edits.arithmetic import rounded
from steerline_server.engines.torch.models.block_sites import BlockSites
from steerline_server.engines.torch.models.own_pass import StatesFirst
from steerline_server.engines.torch.models.qkv import Projection, QkvLayout

# Is called with a site's states, [tokens, width], and may change them in place. Autograd follows that change.
StatesCallback = Callable[[torch.Tensor], None]

_INPUT_SITES = ("resid_pre", "heads", "resid_mid", "neurons")  # their modules' inputs; the other sites are outputs


class ModelSites(NamedTuple):
    block: BlockSites
    widths: dict[Component, int]  # of the sites that the model has, each at the first layer that has it
    heads: int  # how many attention heads there are, or 0
    multiplier: float = 1.0  # by which a block scales what attention and the MLP return, as it adds that to the stream
    qkv: QkvLayout | None = None  # if the model has the sites q, k and v
    attention_layers: tuple[int, ...] = ()  # whose attention weights can be read. That depends on the model's path.
    layer_widths: Mapping[Component, tuple[int, ...]] = {}  # for the sites that differ by layer; 0 where one is lacking

    @property
    def kv_heads(self) -> int:
        return self.qkv.kv_heads if self.qkv else 0

    @property
    def by_layer(self) -> SiteWidths:
        return SiteWidths(self.widths, self.layer_widths, self.heads)

    def projection(self, block: torch.nn.Module, component: Component) -> Projection:
        """Returns the linear module that now makes the block's `q`, `k` or `v`, and where that is in its outputs."""
        assert self.qkv is not None
        return self.qkv.projection(block, component)

    @contextmanager
    def hooks(self, block: torch.nn.Module, callbacks: Mapping[Component, StatesCallback]) -> Iterator[None]:
        """Has the block call each callback with its site's states, until the context ends."""
        with ExitStack() as hooks:
            for component, callback in callbacks.items():
                hooks.enter_context(self._attach(block, component, callback))
            yield

    def _attach(self, block: torch.nn.Module, component: Component, callback: StatesCallback) -> RemovableHandle:
        if component in QKV:
            assert self.qkv is not None
            return self.qkv.attach(block, component, callback)
        module = self.block.module_in(block, component)
        assert module is not None
        if component in _INPUT_SITES:
            hook = partial(_on_input, callback, component)
            # It goes before the hook that rounds a module's input, so that it edits the stream itself.
            return module.register_forward_pre_hook(hook, prepend=True)
        if component != "resid_post" and self.multiplier != 1:
            callback = partial(_as_added_to_the_stream, callback, self.multiplier)
        return module.register_forward_hook(partial(_on_output, callback))


def _on_input(callback: StatesCallback, component: Component, module: object, args: StatesFirst) -> StatesFirst:
    states, *other_args = args
    if component == "resid_pre":  # also the output of the block before, which an edit here must leave as it is
        states = states.to(torch.float32, copy=True)
    elif component != "resid_mid":
        states = _free_to_change(states)
    return _called_on_rows(callback, states), *other_args


def _on_output(
    callback: StatesCallback, module: object, args: object, output: torch.Tensor | StatesFirst
) -> torch.Tensor | StatesFirst:
    if isinstance(output, torch.Tensor):
        return _called_on_rows(callback, _free_to_change(output))
    states, *other_outputs = output
    return _called_on_rows(callback, _free_to_change(states)), *other_outputs


def _free_to_change(states: torch.Tensor) -> torch.Tensor:
    """Returns a copy under autograd, which needs ReLU's output as it was, and lets no custom function's view change."""
    return states.clone() if states.requires_grad else states


def _called_on_rows(callback: StatesCallback, states: torch.Tensor) -> torch.Tensor:
    """Calls the callback with the states as [tokens, width], and returns them, as it left them, in their own shape."""
    # This is a view wherever it can be. At `resid_mid` it must be: the block adds its MLP's output to this very tensor.
    rows = states.reshape(-1, states.shape[-1])
    callback(rows)
    return rows.view(states.shape)


def _as_added_to_the_stream(callback: StatesCallback, multiplier: float, output: torch.Tensor) -> None:
    """Calls the callback with `output * multiplier`, and changes `output` so that the block adds the edited states."""
    added = output.float() * multiplier
    edited = added.clone()
    callback(edited)
    if edited.requires_grad:  # the choice below would pass no gradient to an edit that is as yet zero
        output.copy_(edited / multiplier)
        return
    # What was not edited keeps its bits, which multiplying and dividing could change.
    output.copy_(torch.where(edited == added, output, rounded(edited / multiplier, output.dtype)))
