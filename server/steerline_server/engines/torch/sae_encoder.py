"""An SAE's encoder, on the model's device and in float32.

For a state x, once it is centred if the SAE's settings say so:

    input          = x / scale - b_in, where `scale` is the state's own size if the SAE normalises, and otherwise 1
    activations    = input @ w_enc + b_enc, where that is over its threshold (and among the top k), and otherwise 0
    reconstruction = (activations @ w_dec + b_dec) * scale
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from steerline_data.sae import Sae
from steerline_server.engines.torch.allocator import in_parts

_ACTIVATIONS_AT_ONCE = 1 << 24
_LAYER_NORM_EPSILON = 1e-5


class _EncoderInput(NamedTuple):
    x: torch.Tensor  # [rows, width]
    scale: torch.Tensor | float  # [rows, 1]: the factor that undoes the normalisation


class Encoder:
    def __init__(self, sae: Sae, device: torch.device) -> None:
        self._settings = sae.settings
        weights = {name: torch.from_numpy(array).to(device) for name, array in sae.weights.items()}
        self._w_enc = weights["w_enc"]  # [width, features]
        self._b_enc = weights["b_enc"]
        self._b_in = weights["b_in"]
        self._w_dec = weights["w_dec"]  # [features, width]
        self._b_dec = weights["b_dec"]
        self._threshold = weights["threshold"].clamp_min(0)
        self._mean_state = self._b_dec if sae.mean_state is None else torch.from_numpy(sae.mean_state).to(device)

    def read(self, states: torch.Tensor) -> torch.Tensor:
        """Takes [rows, width], and returns [rows, features + 2]: the activations, and the distances of a `SaeReading`.

        The first squared distance is to the state's reconstruction, and the second to the model's mean state. Summed
        over states, their ratio is the share of variance that the SAE does not explain.
        """
        activations = self.encode(states)
        scale = self._input(states).scale
        x = self._centred(states.float())
        reconstruction = torch.addmm(self._b_dec, activations, self._w_dec) * scale
        error = (x - reconstruction).square().sum(1, keepdim=True)
        deviation = (x - self._centred(self._mean_state)).square().sum(1, keepdim=True)
        return torch.cat([activations, error, deviation], 1)

    def encode(self, states: torch.Tensor) -> torch.Tensor:
        """Takes [rows, width], and returns the activations, [rows, features]."""
        activations = torch.addmm(self._b_enc, self._input(states).x, self._w_enc)
        activations.masked_fill_(activations <= self._threshold, 0)
        k = self._settings.k
        if k is None:
            return activations
        if self._settings.groupmax:  # the features are k groups, each of which keeps its largest
            competing = activations.unflatten(1, (k, -1))
            largest, winners = competing.topk(1)
        else:
            competing = activations
            largest, winners = competing.topk(k)
        return torch.zeros_like(competing).scatter_(-1, winners, largest).view(activations.shape)

    def encode_only(self, states: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """Returns the columns `features` of `encode`, [rows, chosen features]."""
        if self._settings.k:  # a feature competes with the others, so all must be computed
            return in_parts(lambda part: self.encode(part)[:, features], self.rows_at_once, states)
        activations = torch.addmm(self._b_enc[features], self._input(states).x, self._w_enc[:, features])
        return activations.masked_fill_(activations <= self._threshold[features], 0)

    def clamping_shift(self, states: torch.Tensor, features: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Returns what to add to each state, [rows, width], for its reconstruction to have a feature at a value.

        `features` and `values` are [rows].
        """
        x, scale = self._input(states)
        if self._settings.k:  # a feature competes with the others, so all must be computed
            current = in_parts(self._activation_among_all, self.rows_at_once, states, features)
        else:
            current = torch.linalg.vecdot(x, self._w_enc.T[features]) + self._b_enc[features]
            current = current.masked_fill(current <= self._threshold[features], 0)
        return (values - current)[:, None] * self._w_dec[features] * scale

    @property
    def rows_at_once(self) -> int:
        """Says how many states may be encoded together, without their activations taking much memory."""
        return max(_ACTIVATIONS_AT_ONCE // len(self._b_enc), 1)

    def _activation_among_all(self, states: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """Encodes each state, and returns the activation of its own one of `features`, [rows]."""
        return self.encode(states).gather(1, features[:, None])[:, 0]

    def _centred(self, x: torch.Tensor) -> torch.Tensor:
        if self._settings.center or self._settings.normalize == "layer_norm":
            return x - x.mean(-1, keepdim=True)
        return x

    def _input(self, states: torch.Tensor) -> _EncoderInput:
        x = self._centred(states.float())
        if self._settings.normalize == "layer_norm":
            scale = x.std(-1, keepdim=True)
            return _EncoderInput(x / (scale + _LAYER_NORM_EPSILON) - self._b_in, scale)
        if self._settings.normalize == "constant_norm_rescale":
            scale = x.square().mean(-1, keepdim=True).sqrt()
            scale = scale.masked_fill(scale == 0, 1)
            return _EncoderInput(x / scale - self._b_in, scale)
        return _EncoderInput(x - self._b_in, scale=1.0)


_ENCODERS: WeakKeyDictionary[Sae, Encoder] = WeakKeyDictionary()  # for as long as the server holds the SAE


@torch.inference_mode(False)  # or no gradient could pass through a steer that uses it
def on_device(sae: Sae, device: torch.device) -> Encoder:
    """Returns the SAE's encoder, whose weights are copied to the device only once."""
    if sae not in _ENCODERS:
        _ENCODERS[sae] = Encoder(sae, device)
    return _ENCODERS[sae]
