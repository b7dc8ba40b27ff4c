"""Keeps the residual stream of a half-precision model in float32, while its products stay in half precision.

Rounded after every layer, the stream would lose most of a small steer, and gain more noise than the products add.
A block only adds to its input, so a float32 input stays float32. What is left to do is to give each of the block's
modules the dtype that it computes in: float32 for a norm, and half precision for the others.
"""

import copy
from typing import TypeVar

import torch
from transformers import PreTrainedModel

from steerline_server.engines.torch.models.architectures import decoder_blocks

Module = TypeVar("Module", bound=torch.nn.Module)
_INPUT_DTYPE = "steerline_input_dtype"  # an attribute of each module whose input is cast


def keep_stream_in_float32(model: PreTrainedModel) -> None:
    """Hooks the model's modules, so that each casts its input to the dtype that it computes in."""
    half = model.dtype
    blocks = decoder_blocks(model)
    inside_blocks = set(blocks.modules())
    for module in model.modules():  # such as the final norm and the head
        weight = getattr(module, "weight", None)
        if module not in inside_blocks and isinstance(weight, torch.Tensor):
            _cast_input(module, torch.float32 if weight.dtype == torch.float32 else half)
    for block in blocks:
        _cast_input(block, torch.float32)
        cast_inputs_of_parts(block, half)


def cast_inputs_of_parts(block: torch.nn.Module, half: torch.dtype) -> None:
    """Makes the block's norms float32, and its other modules round their input. Call it again after swapping any."""
    for part in block.children():
        if "Norm" in type(part).__name__:
            _cast_input(part.float(), torch.float32)
        elif not isinstance(part, torch.nn.Dropout | torch.nn.Identity):
            _cast_input(part, half)


def in_dtype(module: Module, dtype: torch.dtype) -> Module:
    """Returns a copy of the module that computes in `dtype` throughout."""
    copied = copy.deepcopy(module).to(dtype)
    for part in copied.modules():
        if hasattr(part, _INPUT_DTYPE):
            setattr(part, _INPUT_DTYPE, dtype)
    return copied


def _cast_input(module: torch.nn.Module, dtype: torch.dtype) -> None:
    if not hasattr(module, _INPUT_DTYPE):
        module.register_forward_pre_hook(_cast, with_kwargs=True)
    setattr(module, _INPUT_DTYPE, dtype)


def _cast(
    module: torch.nn.Module, args: tuple[object, ...], named: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Casts the module's states, and no other argument. Bloom also hands its modules the stream, for them to add to."""
    dtype = getattr(module, _INPUT_DTYPE)
    states = named.get("hidden_states")
    if isinstance(states, torch.Tensor):
        return args, named | {"hidden_states": states.to(dtype)}
    states = args[0] if args else None
    if isinstance(states, torch.Tensor) and states.is_floating_point():  # an embedding's input is tokens
        return (states.to(dtype), *args[1:]), named
    return args, named
