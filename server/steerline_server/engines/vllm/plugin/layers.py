"""Where a model of vLLM's has its decoder layers, and which of a layer's modules a site's hook goes on."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.models.utils import PPMissingLayer

from steerline_data.errors import SteerlineError
from steerline_data.sites import Component, Site
from steerline_server.engines.torch.models import block_sites
from steerline_server.engines.torch.models.block_sites import BlockSites
from steerline_server.engines.vllm.plugin.attaching import Hook, attach

_INPUT_SITES = ("resid_pre", "heads", "resid_mid")  # their modules' inputs; the other sites are outputs
STREAM_SITES: tuple[Component, ...] = ("resid_pre", "resid_post")  # the layer's own input and output
OUTPUT_SITES: tuple[Component, ...] = ("attn_out", "mlp_out")

# The ways in which layers name their modules. The trial takes the one that gives the most sites.
NAMINGS = (
    *block_sites.COMMON,
    *block_sites.ON_PLAIN_PATH.values(),
    block_sites.GLM4,
    block_sites.GPTJ,
    block_sites.PHI,
    replace(block_sites.LLAMA, mlp_out="block_sparse_moe"),  # Mixtral
    replace(block_sites.LLAMA, heads="attn.o_proj", attn_out="attn"),  # gpt-oss
)


@dataclass(frozen=True)
class Decoder:
    layers: dict[int, torch.nn.Module]  # those that this worker holds, by their numbers in the whole model
    owner: torch.nn.Module  # of the layers, and of the norm after them
    is_vllms_own: bool  # and not transformers' code


@dataclass(frozen=True)
class Wiring:
    """How the layers pass the stream on, and where they have their sites."""

    in_halves: bool  # whether a layer takes and returns two tensors, whose sum is the stream
    naming: BlockSites
    widths: dict[Site, int]  # of each site at this worker's layers, with the heads of all workers

    def in_halves_at(self, component: Component) -> bool:
        """The norm at `resid_mid` may add two halves even in a layer that passes on a whole stream."""
        if component in STREAM_SITES:
            return self.in_halves
        return component == "resid_mid"


def find_decoder(model: torch.nn.Module, layer_count: int) -> Decoder:
    is_vllms_own = not model.__module__.startswith("vllm.model_executor.models.transformers")
    text_model: Any = model  # torch types no attribute of a module
    if not is_vllms_own:
        text_model = text_model.model.get_decoder()
    elif hasattr(model, "get_language_model"):  # a vision tower may have as many layers
        text_model = text_model.get_language_model()
    for owner in text_model.modules():
        for stack in owner.children():
            if isinstance(stack, torch.nn.ModuleList) and len(stack) == layer_count:
                held = {number: layer for number, layer in enumerate(stack) if not isinstance(layer, PPMissingLayer)}
                return Decoder(held, owner, is_vllms_own)
    raise SteerlineError(f"Steerline finds no list of {layer_count} decoder layers in vLLM's {type(model).__name__}")


def local_width(site: Site, width: int) -> int:
    """Returns how much of a site's width one worker has. Tensor parallelism deals the heads out, in order."""
    if site.component == "heads":
        return int(width // get_tp_group().world_size)
    return width


def attach_hooks(decoder: Decoder, naming: BlockSites, hooks: Mapping[Site, Hook]) -> list[torch.nn.Module]:
    """Attaches each hook at its site, and returns the modules that now have one."""
    ends: dict[torch.nn.Module, dict[str, Hook]] = defaultdict(dict)
    for site, hook in hooks.items():
        module = naming.module_in(decoder.layers[site.layer], site.component)
        assert module is not None
        end = "before" if site.component in _INPUT_SITES else "after"
        ends[module][end] = hook
    for module, at_ends in ends.items():
        attach(module, at_ends.get("before"), at_ends.get("after"))
    return list(ends)
