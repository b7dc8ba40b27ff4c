"""The cases of an experiment: named lists of steers, or a grid that is shorthand for them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, field, replace
from typing import Annotated, NamedTuple, Self, TypedDict

from pydantic import AfterValidator, BeforeValidator, InstanceOf, PlainValidator, Strict, model_validator

from steerline_data.errors import SteerlineError, error_context
from steerline_data.field_types import (
    NOT_A_VECTOR,
    FeatureIndex,
    Float32,
    HeadList,
    Name,
    PositionsText,
    SaeOrName,
    SiteName,
    not_a_float32,
)
from steerline_data.generating import Monitor
from steerline_data.layers import GridLayerSpec, LayerSpec, model_layers, parse_grid_layers, parse_layers
from steerline_data.sae import feature_name, name_of
from steerline_data.sites import DEFAULT_SITE, SiteWidths, check_heads, described_site
from steerline_data.steer import OpName, ScaleName, Steer, SteerList
from steerline_data.validation import checked_as, list_of, listed, record, refusal, such_that, tuple_of

MOST_PROMPTED_RUNS = 1 << 16  # in one call: its prompts times its cases that have a system prompt


class CaseFields(TypedDict, total=False):
    """A case that is more than its steers."""

    system: str | None  # takes the place of each chat's own system message, or goes first
    steers: Sequence[Steer]


NamedCases = Mapping[str, Sequence[Steer] | CaseFields]
LayersOf = Callable[[str | None], Sequence[int]]  # from a vector's name, if the op takes one, to a grid's layers

_VectorNames = Annotated[
    Sequence[str],
    list_of(str, "names, or a Vectors"),
    such_that(lambda names: "" not in names),
    refusal(NOT_A_VECTOR.format(given="")),
]
_Alpha = Annotated[Float32, refusal(not_a_float32("alpha"))]
_CaseName = Annotated[Name, refusal("a case's name must be a string that is not empty, not {given!r:.40}")]
_CaseSteers = Annotated[
    Sequence[Steer],
    tuple_of(InstanceOf[Steer]),
    BeforeValidator(lambda given: [given] if isinstance(given, Steer) else given),
]


@record(kw_only=True)
class _Case:
    system: Annotated[str | None, refusal("system must be a string, not {given!r:.60}")] = None
    steers: Annotated[_CaseSteers, refusal("steers must be a list of Steer objects, not {given!r:.60}")] = ()


def _checked_cases(given: Mapping[str, object]) -> NamedCases:
    """Returns each case as its steers or, if it has a system prompt, as both of its fields."""
    checked: dict[str, Sequence[Steer] | CaseFields] = {}
    for name, case in given.items():
        fields = case if isinstance(case, Mapping) else {"steers": case}
        with error_context(f"case {name!r}"):
            if not fields or not fields.keys() <= CaseFields.__annotations__.keys():
                raise SteerlineError(
                    f"steers must be a list of Steer objects, or a dict of system and steers; not {case!r:.60}"
                )
            valid = _Case(**fields)
        checked[name] = valid.steers if valid.system is None else {"system": valid.system, "steers": valid.steers}
    return checked


_NamedCases = Annotated[
    NamedCases,
    checked_as(Annotated[dict[_CaseName, object], Strict(False)]),  # not strict: any mapping will do
    such_that(len),
    refusal("cases must map one or more names to lists of steers, not {given!r:.60}"),
    AfterValidator(_checked_cases),
]


class NamedCase(NamedTuple):
    name: str | None  # None for the baseline
    steers: Sequence[Steer]  # without the background
    system: str | None = None
    grid_feature: str | None = None  # in a grid of features, its feature's name, which the column `vector` holds

    def columns(self) -> dict[str, object]:
        """Returns the case's name, and each of the grid's columns on which its steers agree."""
        agreed: dict[str, object] = {"case": self.name}
        if self.steers:
            first, *others = [_grid_columns(steer) for steer in self.steers]
            for column, value in first.items():
                if all(other[column] == value for other in others):
                    agreed[column] = value
        if self.grid_feature:
            agreed["vector"] = self.grid_feature
        return agreed

    def describe(self, layers: int) -> dict[str, object]:
        """Returns the proto's fields."""
        described: dict[str, object] = {"name": self.name, "steers": [steer.describe(layers) for steer in self.steers]}
        if self.system is not None:
            described["system"] = self.system
        return described


class PromptedCase(NamedTuple):
    """A case that has a system prompt."""

    place: int  # among the cases, where the baseline is 0
    name: str
    system: str
    steers: Sequence[Steer]  # without the background


class Preset(NamedTuple):
    """A case that a server offers over HTTP, as a model's name."""

    steers: Sequence[Steer] = ()
    monitors: Sequence[Monitor] = ()


@record()
class Cases:
    """Either `named` cases, or a grid of `vectors` x `layers` x `alphas`, whose steers have the other fields.

    In a grid, `layers="all"` means the layers at which each vector has a row. A string in a list of layers is a
    band: `["10-14", 16]` gives two cases for each alpha.

    A grid may instead be of `features` x `alphas`, at the site and layer of their `sae`.
    """

    vectors: _VectorNames = ()
    alphas: Annotated[Sequence[float], list_of(_Alpha, "numbers")] = ()
    _: KW_ONLY
    layers: Annotated[GridLayerSpec, PlainValidator(parse_grid_layers)] = "all"
    op: OpName = "add"
    scale: ScaleName = "absolute"
    positions: PositionsText = "all"
    site: SiteName = DEFAULT_SITE
    heads: HeadList = ()
    sae: SaeOrName | None = None
    features: Annotated[Sequence[int], list_of(FeatureIndex, "whole numbers")] = ()
    named: _NamedCases | None = field(default=None, hash=False)
    background: SteerList = ()  # acts in every case and in the baseline, before a case's own steers

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        check_heads(self.heads, self.site)
        if not self._sets_a_field_of_the_grid():
            return self
        if self.named is not None:
            raise SteerlineError(
                "give either cases or a grid; in a case, each steer has its own alpha, layers, op, positions and site"
            )
        if self.sae or self.features:
            self._check_grid_of_features()
        elif self.op != "zero" and (not self.vectors or not self.alphas):
            raise SteerlineError("a grid needs at least one vector and one alpha")
        # A steer refuses fields that do not go together. The alphas may be far too many to make one for each.
        for alpha in (min(self._grid_alphas()), max(self._grid_alphas())):
            self._first_steer(alpha)
        for name, members in (("vectors", self.vectors), ("features", self.features), ("alphas", self.alphas)):
            if len(set(members)) < len(members):
                raise SteerlineError(f"{name} must list each once, not {list(members)}")
        return self

    def _check_grid_of_features(self) -> None:
        if not self.sae or not self.features or not self.alphas:
            raise SteerlineError("a grid of features needs their sae, at least one feature and at least one alpha")
        if self.vectors:
            raise SteerlineError("a grid is of vectors or of features; to compare the two, give each as a case")
        if self.layers != "all" or self.site != DEFAULT_SITE:
            raise SteerlineError("an SAE has its own site and layer; leave layers and site out")

    def _sets_a_field_of_the_grid(self) -> bool:
        if self.sae or self.features:
            return True
        grid = (self.vectors, self.alphas, self.layers, self.op, self.scale, self.positions, self.site)
        return grid != ((), (), "all", "add", "absolute", "all", DEFAULT_SITE)

    @property
    def is_grid(self) -> bool:
        return bool(self.alphas) or self.op == "zero"

    @property
    def sae_name(self) -> str | None:
        return name_of(self.sae)

    @property
    def prompted(self) -> list[PromptedCase]:
        """Lists the cases that have a system prompt."""
        return [
            PromptedCase(place, case.name, case.system, case.steers)
            for place, case in enumerate(self._named_cases(), 1)
            if case.name and case.system is not None
        ]

    @property
    def unprompted_steers(self) -> list[Steer]:
        """Lists the background, and the steers of the named cases that have no system prompt."""
        own = [steer for case in self._named_cases() if case.system is None for steer in case.steers]
        return [*own, *self.background]

    @property
    def change_anything(self) -> bool:
        """Tells whether there is any steer or system prompt."""
        return bool(self.steers or self.prompted)

    @property
    def steers(self) -> list[Steer]:
        """Lists every steer, the background's last. A grid's first case stands for the others."""
        steers = []
        if self.is_grid:
            steers = [self._first_steer(self._grid_alphas()[0])]
        elif self.named:
            steers = [steer for case in self._named_cases() for steer in case.steers]
        return [*steers, *self.background]

    def with_steers(self, steers: Sequence[Steer]) -> "Cases":
        """Returns cases in which the steers, if there are any, are the one case."""
        steers = listed(steers, Steer, "steers", "Steer objects")
        if not steers:
            return self
        if self.is_grid or self.named:
            raise SteerlineError("give either steers, or cases or a grid; a steer for every case is their background")
        return replace(self, named={"steered": steers})

    def meaning_of_all(self, widths: SiteWidths, layers: int, rows_of: Callable[[str], Sequence[int]]) -> LayersOf:
        """Returns what "all" means in a model of so many layers: those that have the site, and a row of the vector."""

        def layers_of(vector: str | None) -> Sequence[int]:
            with_a_row = rows_of(vector) if vector else range(layers)
            return widths.layers_with(self.site, with_a_row) or with_a_row  # if none has the site, a steer says so

        return layers_of

    def count(self, layers: int, layers_of: LayersOf | None = None) -> int:
        """Counts the cases, less the baseline. Without `layers_of`, returns the most that there can be."""
        if not self.is_grid:
            return len(self.named or ())
        if self.features:
            return len(self.features) * len(self.alphas)
        vector_layers = sum(len(self._grid_layers(vector, layers, layers_of)) for vector in self._grid_vectors())
        return vector_layers * len(self._grid_alphas())

    def expanded(self, layers: int, layers_of: LayersOf) -> Iterator[NamedCase]:
        """Yields the baseline and then the cases. A grid's come by vector or feature, then layer, then alpha."""
        yield NamedCase(None, ())
        if self.features:
            yield from self._feature_cases()
        elif self.is_grid:
            yield from self._grid_cases(layers, layers_of)
        else:
            yield from self._named_cases()

    def describe(self, layers: int) -> dict[str, object]:
        """Returns the proto's fields. Its grid has no bands, so a grid that has some goes as named cases."""
        described: dict[str, object] = {}
        if self.named:
            described["cases"] = [case.describe(layers) for case in self._named_cases()]
        elif any(isinstance(member, str) for member in self._listed_layers()):
            described["cases"] = [case.describe(layers) for case in self._grid_cases(layers, layers_of=None)]
        elif self.is_grid:
            described = {
                "vectors": self.vectors,
                "alphas": self.alphas,
                "op": self.op,
                "scale": self.scale,
                "positions": self.positions,
                "layers": () if self.layers == "all" else self._grid_layers(None, layers, layers_of=None),
                **described_site(self.site, self.heads),
            }
        if self.features:
            described |= {"sae": self.sae_name, "features": self.features}
        if self.background:
            described["background"] = [steer.describe(layers) for steer in self.background]
        return described

    def _named_cases(self) -> Iterator[NamedCase]:
        for name, case in (self.named or {}).items():
            if isinstance(case, Mapping):
                yield NamedCase(name, case["steers"], case["system"])
            else:
                yield NamedCase(name, case)

    def _grid_cases(self, layers: int, layers_of: LayersOf | None) -> Iterator[NamedCase]:
        for vector in self._grid_vectors():
            for layer in self._grid_layers(vector, layers, layers_of):
                for alpha in self._grid_alphas():
                    name = f"{vector} layer={layer} alpha={alpha!r}" if vector else f"zero layer={layer}"
                    yield NamedCase(name, (self._grid_steer(vector, layer, alpha),))

    def _feature_cases(self) -> Iterator[NamedCase]:
        assert self.sae_name
        for feature in self.features:
            name = feature_name(self.sae_name, feature)
            for alpha in self.alphas:
                yield NamedCase(f"{name} alpha={alpha!r}", (self._feature_steer(feature, alpha),), grid_feature=name)

    def _listed_layers(self) -> Sequence[int | str]:
        """Lists the grid's layers and bands. For "all" there are none."""
        return self.layers if isinstance(self.layers, tuple) else ()

    def _steered_layers(self) -> LayerSpec:
        """Returns every layer that some case of the grid steers."""
        listed_layers = [parse_layers(member) for member in self._listed_layers()]
        return tuple(dict.fromkeys(layer for band in listed_layers if band != "all" for layer in band)) or "all"

    def _grid_vectors(self) -> Sequence[str | None]:
        return self.vectors or [None]  # op "zero" takes none

    def _grid_alphas(self) -> Sequence[float]:
        return self.alphas or [1.0]  # op "zero" takes none

    def _grid_layers(self, vector: str | None, layers: int, layers_of: LayersOf | None) -> Sequence[int | str]:
        in_the_model = model_layers(self._steered_layers(), layers)  # which refuses a layer that is out of range
        if self.layers != "all":
            return self._listed_layers()
        chosen = layers_of(vector) if layers_of else in_the_model
        if not chosen:
            raise SteerlineError(f"vector {vector!r} is zero at every layer")
        return chosen

    def _first_steer(self, alpha: float) -> Steer:
        """Returns a steer along the first feature, or along the first vector at all of the grid's layers."""
        if self.features:
            return self._feature_steer(self.features[0], alpha)
        return self._grid_steer(self._grid_vectors()[0], self._steered_layers(), alpha)

    def _feature_steer(self, feature: int, alpha: float) -> Steer:
        return Steer(
            sae=self.sae,
            feature=feature,
            op=self.op,
            alpha=alpha,
            scale=self.scale,
            positions=self.positions,
            heads=self.heads,
        )

    def _grid_steer(self, vector: str | None, layers: LayerSpec, alpha: float) -> Steer:
        return Steer(
            vector,
            layers,
            op=self.op,
            alpha=alpha,
            scale=self.scale,
            positions=self.positions,
            site=self.site,
            heads=self.heads,
        )


def _grid_columns(steer: Steer) -> dict[str, object]:
    """Returns what a table says of one steer. A column is None where the steer has no single value for it."""
    layers = steer.layers if isinstance(steer.layers, tuple) else ()
    return {
        "vector": steer.vector if isinstance(steer.vector, str) else None,
        "layer": layers[0] if len(layers) == 1 else None,
        "op": steer.op,
        "scale": steer.scale,
        "alpha": None if steer.op == "zero" else steer.alpha,
        "site": None if steer.sae else steer.site,
    }
