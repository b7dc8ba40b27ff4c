"""Leaving blocks out of a model's own forward pass, which then goes on from outputs that are given to it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from steerline_server.engines.torch.models.own_pass import StatesFirst

BlockOutput = torch.Tensor | StatesFirst


def with_stream(output: BlockOutput, stream: torch.Tensor) -> BlockOutput:
    return stream if isinstance(output, torch.Tensor) else (stream, *output[1:])


def only_stream(form: BlockOutput, stream: torch.Tensor) -> BlockOutput:
    """Returns the stream in the form of a block's output, with None for all else. A model that uses more then fails."""
    return stream if isinstance(form, torch.Tensor) else (stream, *[None] * (len(form) - 1))


@contextmanager
def returning(outputs: Mapping[torch.nn.Module, BlockOutput]) -> Iterator[None]:
    """Makes each block return its output at once, until the context ends. Its hooks still run."""

    def constant(output: BlockOutput) -> Callable[..., BlockOutput]:
        return lambda *args, **named: output

    forwards = {block: block.forward for block in outputs}
    for block, output in outputs.items():
        block.forward = constant(output)
    try:
        yield
    finally:
        for block, forward in forwards.items():
            block.forward = forward
