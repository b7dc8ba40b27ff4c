"""An SAE's encoder, on the model's device and in float32."""

from weakref import WeakKeyDictionary

import torch

from steerline_data.sae import Sae
from steerline_server.engines.torch.allocator import in_parts


class Encoder:
    def __init__(self, sae: Sae, device: torch.device) -> None:
        self._settings = sae.settings
        weights = {name: torch.from_numpy(array).to(device) for name, array in sae.weights.items()}
        self._w_enc = weights["w_enc"]
        self._b_enc = weights["b_enc"]
        self._b_in = weights["b_in"]
        self._w_dec = weights["w_dec"]
        self._b_dec = weights["b_dec"]
        self._threshold = weights["threshold"].clamp_min(0)
        self._mean_state = self._b_dec if sae.mean_state is None else torch.from_numpy(sae.mean_state).to(device)

    def read(self, states: torch.Tensor) -> torch.Tensor:
        """From [rows, width] to [rows, features + 2]: each state's activations, and the distances of a `SaeReading`.

        The first is to its reconstruction, and the second to the model's mean state. Summed over states, their ratio
        is the share of variance that the SAE does not explain.
        """
        activations = self.encode(states)
        _, scale = self._input(states)
        x = self._centred(states.float())
        reconstruction = torch.addmm(self._b_dec, activations, self._w_dec) * scale
        error = (x - reconstruction).square().sum(1, keepdim=True)
        deviation = (x - self._centred(self._mean_state)).square().sum(1, keepdim=True)
        return torch.cat([activations, error, deviation], 1)

    def encode(self, states: torch.Tensor) -> torch.Tensor:
        """From [rows, width] to [rows, features]."""
        k, p = self._settings.k, torch.addmm(self._b_enc, self._input(states)[0], self._w_enc)
        p = p.masked_fill_(p <= self._threshold, 0)
        if k is None:
            return p
        groups = p.unflatten(1, (k, -1)) if self._settings.groupmax else p
        largest, places = groups.topk(1 if self._settings.groupmax else k)
        return torch.zeros_like(groups).scatter_(-1, places, largest).view(p.shape)

    def clamping_shift(self, states: torch.Tensor, features: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """What takes each row's feature to its value in the SAE's reconstruction."""
        x, scale = self._input(states)
        if self._settings.k:  # a feature competes with the others
            own = features[:, None]
            now = in_parts(lambda h, its: self.encode(h).gather(1, its)[:, 0], self.rows_at_once, states, own)
        else:
            p = torch.linalg.vecdot(x, self._w_enc.T[features]) + self._b_enc[features]
            now = p.masked_fill(p <= self._threshold[features], 0)
        return (values - now)[:, None] * self._w_dec[features] * scale

    @property
    def rows_at_once(self) -> int:
        return max((1 << 24) // len(self._b_enc), 1)

    def _centred(self, x: torch.Tensor) -> torch.Tensor:
        if self._settings.center or self._settings.normalize == "layer_norm":
            return x - x.mean(-1, keepdim=True)
        return x

    def _input(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """What the encoder reads, and the factor that undoes its normalisation."""
        x, normalize = self._centred(states.float()), self._settings.normalize
        if normalize == "layer_norm":
            scale = x.std(-1, keepdim=True)
            return x / (scale + 1e-5) - self._b_in, scale
        if normalize == "constant_norm_rescale":
            scale = x.square().mean(-1, keepdim=True).sqrt()
            scale = scale.masked_fill(scale == 0, 1)
            return x / scale - self._b_in, scale
        return x - self._b_in, 1.0


_ENCODERS: WeakKeyDictionary[Sae, Encoder] = WeakKeyDictionary()  # for as long as the server holds the SAE


def on_device(sae: Sae, device: torch.device) -> Encoder:
    if sae not in _ENCODERS:
        _ENCODERS[sae] = Encoder(sae, device)
    return _ENCODERS[sae]
