"""Weights that stay in a checkpoint's half precision, in a model that computes in float32.

To the model's own code, such a weight is a float32 parameter. That matters: Gemma, for one, rounds its embedding's
scale to the dtype of its weight. The uses that take the time, a product and a look-up, widen only what they touch.
Any other use turns the weight into an ordinary parameter for good, so that it is right whatever the code then does.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import torch
from torch.nn.functional import embedding, linear

from steerline_server.engines.torch.kernels.frozen import frozen_product
from steerline_server.engines.torch.kernels.library import find_kernels
from steerline_server.engines.torch.kernels.panels import LinearWeights, Panels

Function = Callable[..., object]

_WIDENED_AT_ONCE = 1 << 18  # weights, which then stay in the second cache
# What may be asked of a weight without its values. A property comes as the `__get__` of its descriptor.
_PROPERTIES = ("device", "dtype", "grad", "grad_fn", "is_leaf", "is_meta", "ndim", "requires_grad", "shape")
_ABOUT_A_WEIGHT = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in ("__hash__", "__len__", "dim", "is_floating_point", "numel", "size")),
}


class HalfWeight(torch.nn.Parameter):
    """The tensor itself holds only a NaN, in the weight's shape. So code that got past this class would be noticed."""

    stored_dtype: torch.dtype

    def __new__(cls, stored: torch.Tensor, transposed: bool = False) -> Self:
        """Takes the arguments of a subclass's `__init__`, as Python passes them to both."""
        placeholder = torch.tensor(torch.nan, dtype=torch.float32).expand(stored.shape)
        weight = super().__new__(cls, placeholder, requires_grad=False)
        weight.stored_dtype = stored.dtype
        return weight

    def widened(self) -> torch.Tensor:
        """Returns all of it in float32."""
        raise NotImplementedError

    def pack(self) -> None:
        """Lays it out for `gemm.c`. Until then PyTorch multiplies it, which the checks at the start compare with."""
        raise NotImplementedError

    def shortcut(self, function: Function, args: Sequence[object]) -> torch.Tensor | None:
        """Returns `function(*args)`, where it is among the arguments; or None if that needs all of it in float32."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, function: Function, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if function not in _ABOUT_A_WEIGHT:
            weights = list(_half_weights_in([*args, *kwargs.values()]))
            # `embedding` passes its settings by name. Only `max_norm` changes what a frozen weight gives.
            has_settings = kwargs.get("max_norm") is not None if function is embedding else bool(kwargs)
            if len(weights) == 1 and not has_settings:
                result = weights[0].shortcut(function, args)
                if result is not None:
                    return result
            for weight in set(weights):  # one may be given twice
                weight._become_ordinary()
        return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.widened(), requires_grad=False)

    @torch.inference_mode(False)  # or no gradient could pass through it later
    def _become_ordinary(self) -> None:
        widened = self.widened()
        vars(self).clear()
        self.__class__ = torch.nn.Parameter  # type: ignore[assignment]
        self.data = widened


class HalfMatrix(HalfWeight):
    """An embedding, or a linear layer's weight: [outputs, inputs] or, if `transposed`, [inputs, outputs]."""

    def __init__(self, stored: torch.Tensor, transposed: bool = False) -> None:
        self.transposed = transposed
        self.held: torch.Tensor | Panels = stored.T if transposed else stored  # as [outputs, inputs]
        self._outputs, self._inputs = self.held.shape

    def widened(self) -> torch.Tensor:
        matrix = self._rows(torch.arange(self._outputs))
        return matrix.T.contiguous() if self.transposed else matrix

    def pack(self) -> None:
        if isinstance(self.held, torch.Tensor):
            kernels = find_kernels(torch.float32, self.held.device, self.stored_dtype)
            assert kernels is not None  # or it would not have been kept in half precision
            self.held = Panels(kernels, LinearWeights(self.held, None))

    def shortcut(self, function: Function, args: Sequence[object]) -> torch.Tensor | None:
        match args:
            case (torch.Tensor() as x, HalfMatrix()) if function is torch.Tensor.matmul and self.transposed:
                return self._product(x)
            case (torch.Tensor() as bias, torch.Tensor() as x, HalfMatrix()) if function is torch.addmm:
                return self._product(x) + bias if self.transposed else None
            case _ if self.transposed:
                return None
            case (torch.Tensor() as x, HalfMatrix()) | (torch.Tensor() as x, HalfMatrix(), None) if function is linear:
                return self._product(x)
            case (torch.Tensor() as x, HalfMatrix(), torch.Tensor() as bias) if function is linear:
                return self._product(x) + bias
            case (torch.Tensor() as tokens, HalfMatrix()) if function is embedding:
                return self._rows(tokens)
            case (HalfMatrix(), torch.Tensor(dtype=torch.int64) as tokens) if function is torch.Tensor.__getitem__:
                return self._rows(tokens)
        return None

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(self.held, Panels):
            return self.held.product(x)
        stored = self.held
        if x.requires_grad:  # autograd would keep all the widened weights
            return frozen_product(x, self._product, lambda gradient: gradient @ stored.float())
        runs = stored.split(max(_WIDENED_AT_ONCE // self._inputs, 1))
        return torch.cat([linear(x, run.float()) for run in runs], -1)

    def _rows(self, outputs: torch.Tensor) -> torch.Tensor:
        """Returns the weights of these outputs, or these tokens' embeddings: float32 [*outputs.shape, inputs]."""
        if isinstance(self.held, Panels):
            return self.held.rows(outputs).float()
        return embedding(outputs, self.held).float()


class HalfExperts(HalfWeight):
    """One matrix for each expert of a layer. The model's code takes them out by their numbers."""

    def __init__(self, stored: torch.Tensor, transposed: bool = False) -> None:
        self._experts = [HalfMatrix(matrix, transposed) for matrix in stored]

    def widened(self) -> torch.Tensor:
        # An expert that has become ordinary may have been changed since.
        return torch.stack([one.widened() if isinstance(one, HalfMatrix) else one for one in self._experts])

    def pack(self) -> None:
        for expert in self._experts:
            if isinstance(expert, HalfMatrix):
                expert.pack()

    def shortcut(self, function: Function, args: Sequence[object]) -> torch.Tensor | None:
        if function is not torch.Tensor.__getitem__:
            return None
        _, index = args
        if isinstance(index, torch.Tensor) and index.ndim == 0:
            index = index.item()
        return self._experts[index] if type(index) is int else None


def pack_half_weights(module: torch.nn.Module) -> None:
    """Packs the weights in it that products use. An embedding that is only looked up is better off as it is."""
    for part in module.modules():
        if not isinstance(part, torch.nn.Embedding):
            for weight in part.parameters(recurse=False):
                if isinstance(weight, HalfWeight):
                    weight.pack()


def _half_weights_in(arguments: Sequence[object]) -> Iterator[HalfWeight]:
    for argument in arguments:
        if isinstance(argument, HalfWeight):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from _half_weights_in(argument)
