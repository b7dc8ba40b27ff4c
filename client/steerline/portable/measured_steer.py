"""The live steer, measured and turned into fixed edits: the work that `export` and `bake` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from steerline.client import Client
from steerline.portable.doses import AbsoluteEdits, StateNorm, with_absolute_doses
from steerline.portable.measuring import LiveEffect, Logprobs
from steerline.portable.replies import generate_replies
from steerline.portable.request import Request
from steerline.portable.result import Portable
from steerline.portable.site_steers import SiteSteer
from steerline.records import Info
from steerline_data.layers import format_layers
from steerline_data.vectors import combined_hash


@dataclass(frozen=True)
class MeasuredSteer:
    request: Request
    info: Info
    effect: LiveEffect
    absolute: AbsoluteEdits

    @classmethod
    def measure(cls, client: Client, request: Request, site_steers: Sequence[SiteSteer]) -> "MeasuredSteer":
        replies = generate_replies(client, request)
        effect = LiveEffect.measure(client, request, replies)
        absolute = with_absolute_doses(client, request, site_steers, replies)
        return cls(request, client.info(), effect, absolute)

    def compared_with(self, logprobs: Logprobs, path: Path, own_differences: Sequence[str]) -> Portable:
        """Returns the result whose replies have these logprobs, or refuses it if it keeps too little."""
        kept = self.effect.kept_by(logprobs)
        result = Portable(
            path=path,
            kept=kept.share,
            kept_low=kept.low,
            kept_high=kept.high,
            effect=self.effect.size,
            replies=len(self.effect.replies),
            dtype=self.info.dtype,
            differences=[*self._differences(), *own_differences],
        )
        result.check_keeps(self.request.min_kept)
        return result

    def record(self, result: Portable) -> dict[str, object]:
        """Returns what a file says of how it was made."""
        state_norms: list[JsonValue] = [
            {"layer": site.layer, "site": site.component, "heads": list(site.heads), "norm": norm}
            for site, norm in self.absolute.state_norms
        ]
        return {
            "model": self.info.model,
            "revision": self.info.revision,
            "steers": [steer.describe(self.info.layers) for steer in self.request.steers],
            "vectors_hash": combined_hash(*(vectors.hash for vectors in self.request.sets)),
            "state_norms": state_norms,
            "differences": result.differences,
            "kept": result.kept,
            "kept_interval": [result.kept_low, result.kept_high],
            "effect": result.effect,
            "replies": result.replies,
            "measured_in": result.dtype,
        }

    def _differences(self) -> list[str]:
        steers = self.request.steers
        differences = []
        narrower = sorted({repr(steer.positions) for steer in steers if steer.positions != "all"})
        if narrower:
            differences.append(f"It acts at every position, and the live steer at {' and '.join(narrower)}.")
        if self.absolute.state_norms:
            differences.append(_absolute_dose_in_words(self.absolute.state_norms))
        if any(steer.keep_norm for steer in steers):
            differences.append("It does not keep the states' norms.")
        return differences


def _absolute_dose_in_words(state_norms: Sequence[StateNorm]) -> str:
    layers = sorted({state_norm.site.layer for state_norm in state_norms})
    where = f"layer {layers[0]}" if len(layers) == 1 else f"layers {format_layers(layers)}"
    norms = sorted(state_norm.norm for state_norm in state_norms)
    how_large = f"{norms[0]:.4g}" if len(norms) == 1 else f"{norms[0]:.4g} to {norms[-1]:.4g}"
    return f"Its dose is absolute: the relative one times the states' median norm, {how_large} at {where}."
