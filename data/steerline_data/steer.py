"""A steer: the same object in gRPC, Python and the command line."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, cast

from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import LayerSpec, model_layers, parse_layers
from steerline_data.positions import Positions, parse_positions
from steerline_data.sites import DEFAULT_SITE, HeadSpec, check_heads, check_site, described_site

if TYPE_CHECKING:
    from steerline_data.sae import Sae

OPS = ("add", "project_out", "clamp", "replace", "zero")
SCALES = ("absolute", "relative")
_FLOAT32_MAX = 3.4e38
_ALWAYS_DESCRIBED = ("op", "alpha", "scale", "keep_norm", "positions", "from_layer", "when")


@dataclass(frozen=True)
class Steer:
    """A change to a site's states. docs/steering.md defines each field."""

    vector: str | Sequence[str] | None = None
    layers: LayerSpec | None = None
    _: KW_ONLY
    op: str = "add"
    alpha: float = 1.0
    scale: str = "absolute"
    keep_norm: bool = False
    positions: str = "all"
    from_layer: int | None = None
    when: Mapping[str, Any] | None = field(default=None, hash=False)  # {"vector": NAME, "above" or "below": NUMBER}
    site: str = DEFAULT_SITE
    heads: HeadSpec = ()
    sae: "Sae | str | None" = None
    feature: int | None = None

    def __post_init__(self) -> None:
        if self.op not in OPS:
            raise SteerlineError(f"op {self.op!r} is unknown; use one of {', '.join(OPS)}")
        if self.scale not in SCALES:
            raise SteerlineError(f"scale {self.scale!r} is unknown; use one of {', '.join(SCALES)}")
        if self.op in ("project_out", "zero") and self.scale == "relative":
            raise SteerlineError(f"scale 'relative' has no meaning for op {self.op!r}; leave scale out")
        if not isinstance(self.keep_norm, bool):
            raise SteerlineError(f"keep_norm must be true or false, not {self.keep_norm!r}")
        parse_positions(self.positions)
        if self.from_layer is not None:
            with error_context("from_layer"):
                self._set(from_layer=parse_layers([self.from_layer])[0])
        self._set(alpha=check_number(self.alpha, "alpha"), heads=check_heads(self.heads, check_site(self.site)))
        if self.when is not None:
            self._set(when=_checked_gate(self.when))
        if self.sae is None and self.feature is None:
            self._check_vector()
        else:
            self._check_feature()

    @property
    def sae_name(self) -> str | None:
        return self.sae if isinstance(self.sae, str | None) else self.sae.name

    @property
    def encoder(self) -> str | None:
        """The name of the SAE whose encoder it runs, if any. Adding a feature takes only its decoder row."""
        return self.sae_name if self.op == "clamp" else None

    def parsed_positions(self) -> Positions:
        return parse_positions(self.positions, skip_sink=self.scale == "relative" or self.encoder is not None)

    def describe(self, layers: int) -> dict[str, Any]:
        """The proto's fields, with `all` spelled out for a model of so many layers."""
        described = {name: getattr(self, name) for name in _ALWAYS_DESCRIBED}
        if self.layers is None:
            return {"sae": self.sae_name, "feature": self.feature} | described
        along = {"subspace" if isinstance(self.vector, tuple) else "vector": self.vector}
        site = described_site(self.site, cast(tuple[int, ...], self.heads))
        return along | {"layers": model_layers(self.layers, layers)} | described | site

    @classmethod
    def from_json(cls, text: str) -> "Steer":
        try:
            given = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SteerlineError(f"a steer must be JSON: {error}") from None
        return steer_from_fields(given)

    def _check_vector(self) -> None:
        if self.op == "zero":
            if self.vector is not None or self.from_layer is not None or self.alpha != 1 or self.keep_norm:
                raise SteerlineError("op 'zero' takes no vector, alpha, from_layer or keep_norm; leave them out")
        elif isinstance(self.vector, list | tuple) and self.vector and all(isinstance(n, str) for n in self.vector):
            if self.op != "project_out":
                raise SteerlineError(
                    f"several vectors go with op 'project_out'; for {self.op!r}, give a steer for each"
                )
            self._set(vector=tuple(self.vector))
        elif not isinstance(self.vector, str) or not self.vector:
            raise SteerlineError(f"vector must be a vector's name, not {self.vector!r:.40}")
        self._set(layers=parse_layers(() if self.layers is None else self.layers))

    def _check_feature(self) -> None:
        from steerline_data.sae import Sae  # here, so that the command starts without NumPy

        if not isinstance(self.sae, Sae | str) or not self.sae_name:
            raise SteerlineError(f"sae must be an SAE or its name, not {self.sae!r:.40}")
        if isinstance(self.feature, bool) or not isinstance(self.feature, Integral) or not 0 <= self.feature < 2**31:
            raise SteerlineError(f"feature must be a whole number counted from 0, not {self.feature!r:.40}")
        if self.op not in ("add", "clamp") or (self.op, self.scale) == ("clamp", "relative"):
            raise SteerlineError("a feature takes op 'add', or op 'clamp' with an absolute alpha")
        if (self.vector, self.layers, self.from_layer, self.site) != (None, None, None, DEFAULT_SITE):
            raise SteerlineError("an SAE has its own site and layer; leave vector, layers, from_layer and site out")
        self._set(feature=int(self.feature))

    def _set(self, **checked: object) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def steer_from_fields(given: object) -> Steer:
    known = [one.name for one in fields(Steer)]
    if isinstance(given, dict) and (unknown := sorted(given.keys() - known)):
        raise SteerlineError(f"a steer has no field {unknown[0]!r}; its fields are {', '.join(known)}")
    if not isinstance(given, dict) or not (
        "sae" in given or ("layers" in given and ("vector" in given or given.get("op") == "zero"))
    ):
        raise SteerlineError(
            'a steer is an object with at least {"vector": NAME, "layers": [N]}, or {"sae": NAME, "feature": N}'
        )
    return Steer(**given)


def saes_of(steers: Iterable[Steer]) -> list["Sae"]:
    """Those that the steers hold, and do not just name."""
    return [steer.sae for steer in steers if not isinstance(steer.sae, str | None)]


def check_number(given: object, name: str) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not abs(cast(float, given)) <= _FLOAT32_MAX:
        raise SteerlineError(f"{name} must be a finite number that fits float32, not {given!r:.40}")
    return float(given)


def _checked_gate(when: object) -> dict[str, Any]:
    for side in ("above", "below"):
        if isinstance(when, Mapping) and when.keys() == {"vector", side} and isinstance(when["vector"], str):
            return {"vector": when["vector"], side: check_number(when[side], f"when.{side}")}
    raise SteerlineError(
        f'when must be {{"vector": NAME, "above": NUMBER}}, or the same with "below"; not {when!r:.80}'
    )
