"""Leaving a forward pass at one of its modules, with the states that it has reached."""

from collections.abc import Callable
from contextlib import suppress

import torch

from steerline_server.engines.torch.models.own_pass import StatesFirst, stream_of


class _Reached(Exception):
    """Leaves the forward pass."""


def states_at(module: torch.nn.Module, forward: Callable[[], object], *, its_input: bool = False) -> torch.Tensor:
    """Runs `forward` only as far as the module. Returns its output, or its input, after any hooks that it has."""
    reached = []

    def stop(states: torch.Tensor | StatesFirst) -> None:
        reached.append(stream_of(states))
        raise _Reached

    if its_input:
        hook = module.register_forward_pre_hook(lambda _module, args: stop(args))
    else:
        hook = module.register_forward_hook(lambda _module, _args, output: stop(output))
    with suppress(_Reached), hook:
        forward()
    return reached.pop()
