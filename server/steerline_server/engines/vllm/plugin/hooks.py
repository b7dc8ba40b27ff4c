"""The code that runs after each decoder layer, inside vLLM's compiled graph.

It reads and writes only tensors that were allocated once, so that a graph traced at start-up serves every batch.
"""

from types import MethodType
from typing import Any

import torch
from vllm.model_executor.models.utils import PPMissingLayer

from steerline_data.errors import SteerlineError
from steerline_server.engines.edits.arithmetic import rounded, steer

# vLLM's own layers return (hidden, residual), but only for some is the stream their sum: for Granite, it is `hidden`.
_SUMMED = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3")}


class Hook:
    def __init__(
        self,
        slots: torch.Tensor,
        directions: torch.Tensor,
        terms: torch.Tensor,
        places: torch.Tensor,
        states: torch.Tensor,
    ) -> None:
        self.slots = slots  # [tokens, turns]: rows of the next two, to apply in order; row 0 changes nothing
        self.directions = directions
        self.terms = terms
        self.places = places  # [tokens]: rows of the next two; row 0 takes those that nobody reads
        self.states = states
        self.acted = slots.new_zeros(len(states), slots.shape[1], dtype=torch.bool)
        # Only in eager mode do these two change from step to step.
        self.turns = slots.shape[1]
        self.keeps = len(states) > 1

    def apply(self, stream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Steers [tokens, hidden], and says [tokens, 1] which rows changed."""
        tokens = stream.shape[0]
        h, acted = stream, []
        for turn in range(self.turns):
            rows = self.slots[:tokens, turn]
            h, opened = steer(h, self.directions[rows], self.terms[rows])
            acted.append(opened)
        h = rounded(h.float(), stream.dtype) if self.turns else h
        idle = torch.zeros(tokens, dtype=torch.bool, device=h.device)
        turns = torch.stack(acted + [idle] * (self.slots.shape[1] - self.turns), dim=1)
        if self.keeps:
            places = self.places[:tokens]
            self.states.index_put_((places,), h)
            self.acted.index_put_((places,), turns)
        return h, turns.any(dim=1, keepdim=True)


def decoder_layers(model: torch.nn.Module, count: int) -> dict[int, torch.nn.Module]:
    """The text model's layers that this worker holds."""
    on_transformers = model.__module__.startswith("vllm.model_executor.models.transformers")
    root: Any = model
    for stack in (root.model.get_decoder() if on_transformers else root).modules():
        if isinstance(stack, torch.nn.ModuleList) and len(stack) == count:
            layers = {index: layer for index, layer in enumerate(stack) if not isinstance(layer, PPMissingLayer)}
            if on_transformers or all(type(layer).__name__ in _SUMMED for layer in layers.values()):
                return layers
    raise SteerlineError(
        f"Steerline does not know where vLLM's {type(model).__name__} keeps its residual stream; "
        "run it on transformers' code, with --model-impl transformers"
    )


def attach(layer: Any, hook: Hook) -> None:
    if "forward" in vars(layer):
        raise SteerlineError(f"something else has replaced the forward pass of {type(layer).__name__}; switch it off")
    # Not a forward hook: a cached graph would look that up by a number that differs between runs.
    layer.steerline = hook
    layer.forward = MethodType(_summed if type(layer).__module__.startswith("vllm.") else _whole, layer)


def _summed(layer: Any, *args: Any, **named: Any) -> tuple[torch.Tensor, torch.Tensor]:
    hidden, residual = type(layer).forward(layer, *args, **named)
    hook = layer.steerline
    if not (hook.turns or hook.keeps):
        return hidden, residual
    stream, changed = hook.apply(hidden + residual)
    # Other rows keep both halves, and so the very rounding that they have without us.
    return torch.where(changed, 0, hidden), torch.where(changed, stream, residual)


def _whole(layer: Any, *args: Any, **named: Any) -> torch.Tensor:
    stream = type(layer).forward(layer, *args, **named)
    hook = layer.steerline
    if not isinstance(stream, torch.Tensor) or stream.ndim != 3 or stream.shape[2] != hook.directions.shape[-1]:
        raise SteerlineError(f"{type(layer).__name__} does not return one residual stream")
    if not (hook.turns or hook.keeps):
        return stream
    steered: torch.Tensor = hook.apply(stream[0])[0]
    return steered[None]
