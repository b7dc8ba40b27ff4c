"""Lets autograd pass through a product that it cannot see into, such as one with packed weights."""

from collections.abc import Callable
from typing import Protocol

import torch

Product = Callable[[torch.Tensor], torch.Tensor]


class _Context(Protocol):
    """What the forward pass leaves for the backward pass."""

    transposed: Product


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: _Context, x: torch.Tensor, product: Product, transposed: Product) -> torch.Tensor:
        context.transposed = transposed
        return product(x.detach())

    @staticmethod
    def backward(context: _Context, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.transposed(gradient), None, None


def frozen_product(x: torch.Tensor, product: Product, transposed: Product) -> torch.Tensor:
    """Returns `product(x)`, which is `x W^T + bias`, where `transposed(gradient)` is `gradient W`.

    The weights get no gradient, so the graph keeps neither `x` nor any copy of them.
    """
    output: torch.Tensor = _FrozenProduct.apply(x, product, transposed)  # type: ignore[no-untyped-call]
    return output
