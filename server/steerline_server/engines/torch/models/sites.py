"""Hooks at the sites of a decoder block, and finding out which sites a model has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from steerline_data.errors import SteerlineError
from steerline_data.sites import COMPONENTS, Component
from steerline_server.engines.edits.arithmetic import rounded
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.block_sites import BlockSites

Visitor = Callable[[torch.Tensor], None]  # may change the states, [tokens, width], in place
_INPUTS = ("resid_pre", "heads", "resid_mid", "neurons")  # of their modules; the other sites are outputs
_TOKENS = 6


class ModelSites(NamedTuple):
    block: BlockSites
    widths: dict[Component, int]  # of those that the model has
    heads: int
    multiplier: float = 1.0

    @contextmanager
    def hooks(self, block: torch.nn.Module, visitors: Mapping[Component, Visitor]) -> Iterator[None]:
        with ExitStack() as hooks:
            for component, visitor in visitors.items():
                module = block.get_submodule(self.block.module(component))
                if component in _INPUTS:
                    hook = partial(_before, visitor, component == "resid_pre")
                    # It goes before the hook that rounds a module's input, so that it edits the stream itself.
                    hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))
                else:
                    scaled = component != "resid_post" and self.multiplier != 1
                    hook = partial(_after, partial(_scaled, visitor, self.multiplier) if scaled else visitor)
                    hooks.enter_context(module.register_forward_hook(hook))
            yield


@torch.inference_mode()
def find_sites(model: Any, candidates: Sequence[BlockSites]) -> ModelSites:
    """The sites of the first candidate whose two sums hold while every site is being edited.

    So a model never gets a site that is not what its name says, as `resid_mid` in a parallel block would not be.
    """
    config, blocks = model.config.get_text_config(), decoder_blocks(model)
    heads = getattr(config, "num_attention_heads", None)
    fitting = [one for one in candidates if all(_has(b, one.attn_out) and _has(b, one.mlp_out) for b in blocks)]
    attempts = [each for one in fitting for each in dict.fromkeys([one, replace(one, resid_mid=None)])]
    inner = [replace(one, attn_out=None, resid_mid=None, mlp_out=None) for one in fitting[:1]]
    for block in (*attempts, *inner, BlockSites()):
        multiplier = float(getattr(config, block.multiplier)) if block.multiplier else 1.0
        sites = ModelSites(block, {}, heads if isinstance(heads, int) else 0, multiplier)
        seen = _edited_pass(model, blocks, sites)
        if seen and (not block.attn_out or all(map(_sums_hold, seen))):
            widths = {c: {layer[c][0].shape[1] for layer in seen} for c in COMPONENTS if all(c in s for s in seen)}
            sites.widths.update({component: its.pop() for component, its in widths.items() if len(its) == 1})
            if "heads" in sites.widths and (not sites.heads or sites.widths["heads"] % sites.heads):
                del sites.widths["heads"]
            return sites
    return ModelSites(BlockSites(), {"resid_post": config.hidden_size}, 0)


_Seen = dict[Component, tuple[torch.Tensor, torch.Tensor]]  # a block's states, before and after their edits


def _edited_pass(model: Any, blocks: torch.nn.ModuleList, sites: ModelSites) -> list[_Seen] | None:
    seen: list[_Seen] = [{} for _ in blocks]

    def edit(layer: _Seen, component: Component, x: torch.Tensor) -> None:
        if len(x) != _TOKENS or component in layer:
            raise SteerlineError("it is not one state for each token")
        before = x.to(torch.float32, copy=True)
        layer[component] = before, x.mul_(1.25 if component == "resid_mid" else 0.8).to(torch.float32, copy=True)

    tokens = (torch.arange(_TOKENS, device=model.device) * 7 + 10) % model.get_input_embeddings().num_embeddings
    inner = [c for c in COMPONENTS[1:-1] if all(_has(block, sites.block.module_or_none(c)) for block in blocks)]
    try:
        with ExitStack() as hooks:
            for block, layer in zip(blocks, seen, strict=True):
                visitors = {c: partial(edit, layer, c) for c in (COMPONENTS[0], *inner, COMPONENTS[-1])}
                hooks.enter_context(sites.hooks(block, visitors))
            model(input_ids=tokens[None], use_cache=False)
    except (SteerlineError, AttributeError, TypeError, ValueError, IndexError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return None
    return seen


def _sums_hold(seen: _Seen) -> bool:
    sums: list[tuple[Component, ...]] = [("resid_mid", "resid_pre", "attn_out"), ("resid_post", "resid_mid", "mlp_out")]
    if "resid_mid" not in seen:
        sums = [("resid_post", "resid_pre", "attn_out", "mlp_out")]
    for total, *parts in sums:
        if not seen.keys() >= {*parts, total}:
            return False
        added = torch.stack([seen[part][1] for part in parts])
        # Rounding in half precision takes a third of this.
        if not bool(((added.sum(0) - seen[total][0]).norm(dim=-1) <= 0.02 * added.norm(dim=-1).sum(0)).all()):
            return False
    return True


def _has(block: torch.nn.Module, name: str | None) -> bool:
    return name in dict(block.named_modules())


def _visited(visitor: Visitor, x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])  # a view, where it can be: a block adds its MLP's output to this very tensor
    visitor(rows)
    return rows.view(x.shape)


def _before(visitor: Visitor, copy: bool, module: object, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _visited(visitor, args[0].to(torch.float32, copy=True) if copy else args[0]), *args[1:]


def _after(visitor: Visitor, module: object, args: object, output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return _visited(visitor, output)
    return _visited(visitor, output[0]), *output[1:]


def _scaled(visitor: Visitor, multiplier: float, x: torch.Tensor) -> None:
    added = x.float() * multiplier
    visitor(edited := added.clone())
    x.copy_(torch.where(edited == added, x, rounded(edited / multiplier, x.dtype)))
