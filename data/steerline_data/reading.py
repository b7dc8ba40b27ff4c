"""Which states a capture or a dump reads."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from steerline_data.errors import SteerlineError
from steerline_data.layers import LayerSpec, model_layers, parse_layers
from steerline_data.positions import parse_positions
from steerline_data.prompt import listed


@dataclass(frozen=True)
class Reading:
    layers: LayerSpec = "all"
    positions: str | None = None
    pool: str | None = None
    project: Sequence[str] = ()
    window: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", parse_layers(self.layers))
        object.__setattr__(self, "project", listed(self.project, str, "project", "vectors' names"))
        parse_positions(self.where)
        if self.pool not in (None, "mean"):
            raise SteerlineError(f"pool {self.pool!r} is unknown; use mean")
        if self.window is not None and not 2 <= self.window < 2**31:
            raise SteerlineError(f"window must be 2 or more tokens, not {self.window}")

    @property
    def where(self) -> str:
        """The positions, with their default filled in."""
        return ("all" if self.pool else "last") if self.positions is None else self.positions

    def describe(self, layers: int) -> dict[str, Any]:
        """The fields with their defaults spelled out, as a manifest records them."""
        return asdict(self) | {"layers": model_layers(self.layers, layers), "positions": self.where}
