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


class LayerHook:
    """Steers one layer's output, and keeps the states that are to be read. `effects` and `kept_at` say how."""

    def __init__(
        self,
        effects: torch.Tensor,
        directions: torch.Tensor,
        terms: torch.Tensor,
        kept_at: torch.Tensor,
        states: torch.Tensor,
    ) -> None:
        max_steers = effects.shape[1]
        self.effects = effects  # [tokens, max_steers]: the rows of the table that act on each token, in order
        # The table of effects, as `effect_tables` lays it out. Its row 0 changes nothing.
        self.directions = directions  # [1 + max_effects, 2, hidden]
        self.terms = terms  # [1 + max_effects, TERMS]
        self.kept_at = kept_at  # [tokens]: each token's row of `states` and `acted`; row 0 takes those nobody reads
        self.states = states  # [1 + max_read_tokens, hidden], after steering
        self.acted = effects.new_zeros(len(states), max_steers, dtype=torch.bool)  # whether each effect's gate was open
        # Only in eager mode do these two change from step to step.
        self.steer_count = max_steers  # the columns of `effects` that are in use
        self.keeps_states = len(states) > 1

    def apply(self, stream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the stream [tokens, hidden] after steering, and whether each token's state changed [tokens, 1]."""
        tokens = stream.shape[0]
        states = stream
        acted_columns = []
        for column in range(self.steer_count):
            effects = self.effects[:tokens, column]
            states, gate_is_open = steer(states, self.directions[effects], self.terms[effects])
            acted_columns.append(gate_is_open)
        if self.steer_count:
            states = rounded(states.float(), stream.dtype)
        idle_column = torch.zeros(tokens, dtype=torch.bool, device=states.device)
        acted_columns += [idle_column] * (self.effects.shape[1] - self.steer_count)
        acted = torch.stack(acted_columns, dim=1)  # [tokens, max_steers]
        if self.keeps_states:
            kept_at = self.kept_at[:tokens]
            self.states.index_put_((kept_at,), states)
            self.acted.index_put_((kept_at,), acted)
        return states, acted.any(dim=1, keepdim=True)


def decoder_layers(model: torch.nn.Module, count: int) -> dict[int, torch.nn.Module]:
    """Returns the text model's layers that this worker holds, by their numbers among all `count`."""
    on_transformers = model.__module__.startswith("vllm.model_executor.models.transformers")
    text_model: Any = model  # torch types no attribute of a module
    if on_transformers:
        text_model = text_model.model.get_decoder()
    for stack in text_model.modules():
        if isinstance(stack, torch.nn.ModuleList) and len(stack) == count:
            layers = {index: layer for index, layer in enumerate(stack) if not isinstance(layer, PPMissingLayer)}
            if on_transformers or all(type(layer).__name__ in _SUMMED for layer in layers.values()):
                return layers
    raise SteerlineError(
        f"Steerline does not know where vLLM's {type(model).__name__} keeps its residual stream; "
        "run it on transformers' code, with --model-impl transformers"
    )


def attach(layer: Any, hook: LayerHook) -> None:
    """Replaces the layer's forward pass with one that runs the hook after it."""
    if "forward" in vars(layer):
        raise SteerlineError(f"something else has replaced the forward pass of {type(layer).__name__}; switch it off")
    is_vllms_own = type(layer).__module__.startswith("vllm.")
    forward = _forward_in_halves if is_vllms_own else _forward_whole
    # Not a forward hook: a cached graph would look that up by a number that differs between runs.
    layer.steerline = hook
    layer.forward = MethodType(forward, layer)


def _forward_in_halves(layer: Any, *args: object, **named: object) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs one of vLLM's own layers, which returns two tensors [tokens, hidden] whose sum is the stream."""
    hidden, residual = type(layer).forward(layer, *args, **named)
    hook: LayerHook = layer.steerline
    if not (hook.steer_count or hook.keeps_states):
        return hidden, residual
    stream, changed = hook.apply(hidden + residual)
    # Other rows keep both halves, and so the very rounding that they have without us.
    return torch.where(changed, 0, hidden), torch.where(changed, stream, residual)


def _forward_whole(layer: Any, *args: object, **named: object) -> torch.Tensor:
    """Runs one of transformers' layers, which returns the stream [1, tokens, hidden]."""
    stream = type(layer).forward(layer, *args, **named)
    hook: LayerHook = layer.steerline
    if not isinstance(stream, torch.Tensor) or stream.ndim != 3 or stream.shape[2] != hook.directions.shape[-1]:
        raise SteerlineError(f"{type(layer).__name__} does not return one residual stream")
    if not (hook.steer_count or hook.keeps_states):
        return stream
    steered, _ = hook.apply(stream[0])
    return steered[None]
