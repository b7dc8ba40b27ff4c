"""A steer: the same object in gRPC, Python and the command line."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, field, fields
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, InstanceOf, model_validator
from typing_extensions import TypedDict  # pydantic cannot read typing's own before Python 3.12

from steerline_data.errors import SteerlineError
from steerline_data.field_types import (
    NOT_A_FEATURE,
    NOT_A_LAYER,
    NOT_A_VECTOR,
    FeatureIndex,
    Float32,
    HeadList,
    Index,
    LayerList,
    Name,
    Number,
    PositionsText,
    SaeOrName,
    SiteName,
    not_a_float32,
)
from steerline_data.layers import format_layers, model_layers
from steerline_data.positions import Positions, parse_positions
from steerline_data.sae import name_of
from steerline_data.sites import DEFAULT_SITE, check_heads, described_site
from steerline_data.validation import checked_as, given_fields, list_of, one_of, record, refusal, such_that

OPS = ("add", "project_out", "clamp", "replace", "zero")
SCALES = ("absolute", "relative")
OpName = Annotated[str, one_of(OPS)]
ScaleName = Annotated[str, one_of(SCALES)]

_Threshold = Annotated[Float32, refusal(not_a_float32("when.{field}"))]


class _GateAbove(TypedDict):
    vector: str
    above: _Threshold


class _GateBelow(TypedDict):
    vector: str
    below: _Threshold


_Gate = Annotated[
    Mapping[str, Any],  # the type of a value depends on its key
    checked_as(_GateAbove | _GateBelow),
    BeforeValidator(lambda given: dict(given) if isinstance(given, Mapping) else given),
    refusal('when must be {{"vector": NAME, "above": NUMBER}}, or the same with "below"; not {given!r:.80}'),
]
_Subspace = Annotated[list[str] | tuple[str, ...], such_that(len), AfterValidator(tuple)]
_VectorOrSubspace = Annotated[str | Sequence[str], checked_as(Name | _Subspace), refusal(NOT_A_VECTOR)]


@record()
class Steer:
    """A change to a site's states. docs/steering.md defines each field."""

    vector: _VectorOrSubspace | None = None
    layers: LayerList | None = None
    _: KW_ONLY
    op: OpName = "add"
    alpha: Number = 1.0
    scale: ScaleName = "absolute"
    keep_norm: Annotated[bool, refusal("keep_norm must be true or false, not {given!r}")] = False
    positions: PositionsText = "all"
    from_layer: Annotated[Index, refusal("from_layer: " + NOT_A_LAYER)] | None = None
    when: _Gate | None = field(default=None, hash=False)
    site: SiteName = DEFAULT_SITE
    heads: HeadList = ()
    sae: SaeOrName | None = None
    feature: FeatureIndex | None = None

    @model_validator(mode="after")
    def _check_fields_together(self) -> Self:
        if self.op in ("project_out", "zero") and self.scale == "relative":
            raise SteerlineError(f"scale 'relative' has no meaning for op {self.op!r}; leave scale out")
        if self.heads:
            check_heads(self.heads, self.site)
        if self.sae is None and self.feature is None:
            self._check_along_a_vector()
        else:
            self._check_along_a_feature()
        return self

    def _check_along_a_vector(self) -> None:
        if self.op == "zero":
            if self.vector is not None or self.from_layer is not None or self.alpha != 1 or self.keep_norm:
                raise SteerlineError("op 'zero' takes no vector, alpha, from_layer or keep_norm; leave them out")
        elif self.vector is None:
            raise SteerlineError(NOT_A_VECTOR.format(given=None))
        elif isinstance(self.vector, tuple) and self.op != "project_out":
            raise SteerlineError(f"several vectors go with op 'project_out'; for {self.op!r}, give a steer for each")
        if self.layers is None:
            raise SteerlineError("layers is empty; name at least one")

    def _check_along_a_feature(self) -> None:
        if not self.sae_name:
            raise SteerlineError(f"sae must be an SAE or its name, not {self.sae!r:.40}")
        if self.feature is None:
            raise SteerlineError(NOT_A_FEATURE.format(given=None))
        if self.op not in ("add", "clamp") or (self.op == "clamp" and self.scale == "relative"):
            raise SteerlineError("a feature takes op 'add', or op 'clamp' with an absolute alpha")
        if (self.vector, self.layers, self.from_layer) != (None, None, None) or self.site != DEFAULT_SITE:
            raise SteerlineError("an SAE has its own site and layer; leave vector, layers, from_layer and site out")

    @property
    def sae_name(self) -> str | None:
        return name_of(self.sae)

    @property
    def encoder(self) -> str | None:
        """Names the SAE whose encoder the steer runs, if any. Adding a feature takes only its decoder row."""
        return self.sae_name if self.op == "clamp" else None

    def parsed_positions(self) -> Positions:
        return parse_positions(self.positions, skip_sink=self.scale == "relative" or self.encoder is not None)

    def describe(self, layers: int) -> dict[str, object]:
        """Returns the proto's fields, with `all` spelled out for a model of so many layers."""
        action = {
            "op": self.op,
            "alpha": self.alpha,
            "scale": self.scale,
            "keep_norm": self.keep_norm,
            "positions": self.positions,
            "from_layer": self.from_layer,
            "when": self.when,
        }
        if self.layers is None:
            return {"sae": self.sae_name, "feature": self.feature, **action}
        direction = "subspace" if isinstance(self.vector, tuple) else "vector"
        return {
            direction: self.vector,
            "layers": model_layers(self.layers, layers),
            **action,
            **described_site(self.site, self.heads),
        }

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields that are not at their defaults, as `Steer(**fields)` and, in JSON, `--steer` take them.

        Layers are in their short form, such as "3,5-9", and an SAE goes by its name.
        """
        given = given_fields(self)
        if isinstance(self.layers, tuple):
            given["layers"] = format_layers(self.layers)
        if self.sae is not None:
            given["sae"] = self.sae_name
        return given

    @classmethod
    def from_json(cls, text: str) -> "Steer":
        try:
            given = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SteerlineError(f"a steer must be JSON: {error}") from None
        return steer_from_fields(given)


SteerList = Annotated[Sequence[Steer], list_of(InstanceOf[Steer], "Steer objects")]
_FIELD_NAMES = [steer_field.name for steer_field in fields(Steer)]


def steer_from_fields(given: object) -> Steer:
    """Makes a steer from a JSON object."""
    if isinstance(given, dict):
        if unknown := sorted(given.keys() - _FIELD_NAMES):
            raise SteerlineError(f"a steer has no field {unknown[0]!r}; its fields are {', '.join(_FIELD_NAMES)}")
        has_direction = "vector" in given or given.get("op") == "zero"
        if "sae" in given or (has_direction and "layers" in given):
            return Steer(**given)
    raise SteerlineError(
        'a steer is an object with at least {"vector": NAME, "layers": [N]}, or {"sae": NAME, "feature": N}'
    )
