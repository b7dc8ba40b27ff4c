"""A model's norms and linear layers in the open, for taking sums apart that the model computes whole."""

from typing import NamedTuple

import torch

from steerline_server.engines.torch.kernels import modules, onednn, torch_ops
from steerline_server.engines.torch.kernels.half_weights import HalfMatrix
from steerline_server.engines.torch.kernels.parts import linear_weights


class HeldNorm(NamedTuple):
    """A norm whose scale is held at what it is for some states. It is then `gain * centred(x) + shift`, and linear."""

    gain: torch.Tensor  # [rows, hidden]
    shift: torch.Tensor  # [1, hidden]
    centres: bool  # whether it takes each state's mean away, as a LayerNorm does and an RMSNorm does not

    @classmethod
    def at(cls, norm: torch.nn.Module, states: torch.Tensor) -> "HeldNorm":
        """Holds a float32 norm at states [rows, hidden].

        Families keep their weights and epsilon in many ways, so they are found by calling the norm. It divides any
        state of the same spread by the same scale, and what it makes of such a one shows the gain.
        """
        hidden = states.shape[1]
        shift = norm(states.new_zeros(1, hidden))
        centres = bool(torch.allclose(norm(states.new_ones(1, hidden)), shift, atol=1e-3))
        spread = _root_mean_square(_centred(states) if centres else states)  # [rows, 1]
        pattern = _centred(torch.arange(hidden, device=states.device) % 2.0)  # of which no entry is 0
        alike = spread * pattern / _root_mean_square(pattern)
        gain = (norm(alike) - norm(-alike)) / (2 * alike)
        return cls(torch.where(spread > 0, gain, 0), shift, centres)

    def scale(self, parts: torch.Tensor) -> torch.Tensor:
        """Returns what each part of the states, [..., rows, hidden], adds to the norm's output."""
        return self.gain * (_centred(parts) if self.centres else parts)

    def pull_back(self, direction: torch.Tensor) -> torch.Tensor:
        """Returns the direction [rows, hidden] whose dot product with a part is `direction`'s with the scaled part."""
        pulled = self.gain * direction
        return _centred(pulled) if self.centres else pulled


def _centred(states: torch.Tensor) -> torch.Tensor:
    return states - states.mean(-1, keepdim=True)


def _root_mean_square(states: torch.Tensor) -> torch.Tensor:
    return states.square().mean(-1, keepdim=True).sqrt()


class OpenLinear(NamedTuple):
    """A linear layer, in float32. It may be a copy of the layer's weights, so keep only a few at a time."""

    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor  # [outputs]

    @classmethod
    def of(cls, module: torch.nn.Module, inputs: int, dtype: torch.dtype, device: torch.device) -> "OpenLinear":
        """Opens a layer of either path. It takes so many inputs, in this dtype."""
        zeros = torch.zeros(1, 1, inputs, dtype=dtype, device=device)
        bias = module.forward(zeros)[0, 0].float()  # which, unlike a call, runs none of the module's hooks
        weight = _stored_weight(module)
        if weight is None:  # such as a quantised layer, which shows each input's weights when it is given that alone
            one_by_one = torch.eye(inputs, dtype=dtype, device=device)[None]
            weight = (module.forward(one_by_one)[0] - bias).T
        return cls(weight.float(), bias)


def _stored_weight(module: torch.nn.Module) -> torch.Tensor | None:
    """Returns [outputs, inputs], if the module holds its weights as numbers of their own."""
    if isinstance(module, modules.Linear):
        return module.panels.unpacked()
    if isinstance(module, onednn.Linear):
        unpacked: torch.Tensor = module.packed.to_dense()
        return unpacked
    if isinstance(module, torch_ops.Linear):
        return module.weights.weight
    weight = getattr(module, "weight", None)
    if isinstance(weight, HalfMatrix):
        return weight.widened().T if weight.transposed else weight.widened()
    plain = linear_weights(module)
    return None if plain is None else plain.weight
