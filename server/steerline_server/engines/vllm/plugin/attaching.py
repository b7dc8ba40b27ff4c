"""Puts a hook at the input or the output of one of the model's modules.

A hook changes states in place. Under torch.compile it is one opaque operation, which is not traced: so a site adds
next to nothing to the compilation, and no cached graph holds a copy of its arithmetic.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from vllm.utils.torch_utils import direct_register_custom_op

_hook_numbers = itertools.count()
_hooks: "WeakValueDictionary[int, Hook]" = WeakValueDictionary()


class Hook(ABC):
    def __init__(self, width: int, in_halves: bool) -> None:
        self.width = width  # of the states on this worker
        # Whether a second tensor of that width, if there is one, is the other half of the stream. Most of vLLM's
        # layers pass on the last sublayer's output and the residual, and leave their sum to the next norm.
        self.in_halves = in_halves
        number = next(_hook_numbers)
        _hooks[number] = self
        # To a graph, a tensor is an input. A plain number would be built in, and each layer compiled by itself.
        self.handle = torch.tensor([number], device="cpu")

    @abstractmethod
    def run(self, states: torch.Tensor, residual: torch.Tensor | None) -> None:
        """Reads or changes the states [tokens, width], to which the `residual` is still to be added."""

    def is_idle(self) -> bool:
        """Returns True only if it has nothing to do in this pass."""
        return False


class _Attached(NamedTuple):
    before: Hook | None
    forward: Callable[..., object]  # the module's own, which on transformers' code vLLM may have rewritten
    after: Hook | None


def attach(module: Any, before: Hook | None, after: Hook | None) -> None:
    """Has the module run one hook on its input, and one on its output."""
    # Not as torch's forward hooks: a cached graph would look those up by a number that differs between runs.
    module.steerline = _Attached(before, module.forward, after)
    module.forward = MethodType(_hooked_forward, module)


def detach(module: Any) -> None:
    module.forward = module.steerline.forward
    del module.steerline


def results_of(output: object, arguments: Sequence[object]) -> Sequence[object]:
    """Lists what a module has computed. One that returns nothing has written into its last argument."""
    if output is None:
        return arguments[-1:]
    return output if isinstance(output, tuple) else [output]


def _hooked_forward(module: Any, *args: object, **named: object) -> object:
    before, forward, after = module.steerline
    if _is_to_run(before):
        _call(before, [*args, *named.values()])
    output = forward(*args, **named)
    if _is_to_run(after):
        _call(after, results_of(output, [*args, *named.values()]))
    return output


def _is_to_run(hook: Hook | None) -> bool:
    """A compiled graph must have every hook, whatever the pass in which it is traced."""
    return hook is not None and (torch.compiler.is_compiling() or not hook.is_idle())


def _call(hook: Hook, values: Sequence[object]) -> None:
    """Runs the hook on the states among a module's arguments or results. Their names and order differ by family.

    So the first tensor of the right shape is taken for them, and the trial at the start proves that it is.
    """
    found = []
    for value in values:
        if isinstance(value, torch.Tensor) and _could_be_states(value, hook.width):
            found.append(value)
    if not found:  # which the trial at the start finds out, and then leaves this site alone
        return
    residual = found[1] if hook.in_halves and len(found) > 1 else None
    if torch.compiler.is_compiling():
        torch.ops.vllm.steerline_hook(found[0], residual, hook.handle)
    else:
        _run(hook, found[0], residual)


def _could_be_states(tensor: torch.Tensor, width: int) -> bool:
    return tensor.is_floating_point() and tensor.ndim > 1 and tensor.shape[-1] == width


def _run(hook: Hook, states: torch.Tensor, residual: torch.Tensor | None) -> None:
    if states.ndim == 3:  # transformers' code takes a step's tokens as a batch of one text
        states = states.squeeze(0)
        if residual is not None:
            residual = residual.squeeze(0)
    hook.run(states, residual)


def _run_by_handle(states: torch.Tensor, residual: torch.Tensor | None, handle: torch.Tensor) -> None:
    _run(_hooks[int(handle)], states, residual)


def _trace_nothing(states: torch.Tensor, residual: torch.Tensor | None, handle: torch.Tensor) -> None:
    """Stands for the operation while a graph is traced. Like it, it returns nothing."""


direct_register_custom_op(
    "steerline_hook", _run_by_handle, mutates_args=["states", "residual"], fake_impl=_trace_nothing
)
