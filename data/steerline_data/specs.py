"""What each call asks for, less its prompts: the SDK's arguments, the request's fields and the manifest's `request`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any

from steerline_data.cases import Cases
from steerline_data.errors import SteerlineError, error_context
from steerline_data.generating import Monitor, Sampling
from steerline_data.layers import LayerSpec, model_layers, parse_layers
from steerline_data.positions import Positions, Spans, parse_positions
from steerline_data.prompt import check_choices, check_steers, check_values, json_copy, listed
from steerline_data.sae import Sae
from steerline_data.sites import DEFAULT_SITE, STREAM, HeadSpec, check_heads, check_site, described_site, space_of
from steerline_data.steer import Steer

TemplateOptions = Mapping[str, Any] | None
_AXES = ("layer", "head", "position")
_MOST_LENS_TOKENS = 100


@dataclass(frozen=True, kw_only=True)
class Spec:
    template_options: TemplateOptions = field(default=None, hash=False)
    bos: bool = False  # each text is led by the model's start token

    def __post_init__(self) -> None:
        if not isinstance(self.template_options, Mapping | None):
            raise SteerlineError(f"template_options must be a dict, not {self.template_options!r:.60}")
        with error_context("template_options"):
            options = json_copy(self.template_options or {})
            try:
                json.dumps(options, allow_nan=False, ensure_ascii=False).encode()
            except ValueError as error:
                raise SteerlineError(f"it is not valid JSON ({error})") from None
        self._set(template_options=options, bos=bool(self.bos))

    def describe(self, layers: int) -> dict[str, Any]:
        """The fields, fit to store as JSON, with their defaults spelled out for a model of so many layers."""
        described: dict[str, Any] = {"template_options": self.template_options}
        if self.bos:
            described["bos"] = True
        return described

    def _set(self, **checked: object) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class TokenizeSpec(Spec):
    choices: Sequence[str] = ()
    window: int | None = None
    pieces: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(choices=check_choices(self.choices))

    def describe(self, layers: int) -> dict[str, Any]:
        return dict(vars(self))


@dataclass(frozen=True, kw_only=True)
class ScoreSpec(Spec):
    choices: Sequence[str] = ()
    values: Sequence[float] = ()
    steers: Sequence[Steer] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            choices=check_choices(self.choices), values=check_values(self.values), steers=check_steers(self.steers)
        )

    def describe(self, layers: int) -> dict[str, Any]:
        steers = [steer.describe(layers) for steer in self.steers]
        return {"choices": self.choices, "values": self.values, "steers": steers} | super().describe(layers)


@dataclass(frozen=True)
class CaptureSpec(ScoreSpec):
    """Which states to read, and as what. With choices, the same pass is scored too."""

    layers: LayerSpec = "all"
    positions: str | None = None
    pool: str | None = None
    project: Sequence[str] = ()
    window: int | None = None
    _: KW_ONLY
    site: str = DEFAULT_SITE
    heads: HeadSpec = ()
    lens: int | None = None
    encode: "Sae | str | None" = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(layers=parse_layers(self.layers), project=listed(self.project, str, "project", "vectors' names"))
        self._set(heads=check_heads(self.heads, check_site(self.site)))
        _check_window(self.window, self.parsed_positions(), self.steers)
        if self.pool not in (None, "mean"):
            raise SteerlineError(f"pool {self.pool!r} is unknown; use mean")
        if bool(self.project) + (self.lens is not None) + (self.encode is not None) > 1:
            raise SteerlineError("give only one of project, lens and encode")
        if self.lens is not None:
            self._set(lens=check_lens(self.lens))
            if self.pool and self.window:
                raise SteerlineError(
                    "the lens cannot read a mean over several windows; leave the pool or the window out"
                )
            if space_of(self.site) != STREAM:
                raise SteerlineError(f"the lens reads the residual stream, and {self.site!r} is not in it")
        if not isinstance(self.encode, Sae | str | None) or self.encode == "":
            raise SteerlineError(f"encode must be an SAE or its name, not {self.encode!r:.40}")
        if self.encode and (self.layers, self.site) != ("all", DEFAULT_SITE):
            raise SteerlineError("an SAE has its own site and layer; leave layers and site out")

    @property
    def where(self) -> str:
        """The positions, with their default filled in."""
        return ("all" if self.pool else "last") if self.positions is None else self.positions

    @property
    def sae_name(self) -> str | None:
        return self.encode.name if isinstance(self.encode, Sae) else self.encode

    def parsed_positions(self) -> Positions:
        return parse_positions(self.where, skip_sink=bool(self.pool))

    def describe(self, layers: int) -> dict[str, Any]:
        read = {"lens": self.lens, "encode": self.sae_name}
        return (
            {"layers": () if self.encode else model_layers(self.layers, layers), "positions": self.where}
            | {"pool": self.pool, "project": self.project, "window": self.window}
            | described_site(self.site, check_heads(self.heads, self.site))
            | {name: value for name, value in read.items() if value}
            | super().describe(layers)
        )


@dataclass(frozen=True)
class CasesSpec(Spec):
    cases: Cases

    @property
    def steers(self) -> list[Steer]:
        return self.cases.steers

    def describe(self, layers: int) -> dict[str, Any]:
        return self.cases.describe(layers) | super().describe(layers)


@dataclass(frozen=True, kw_only=True)
class SweepSpec(CasesSpec):
    choices: Sequence[str] = ()
    values: Sequence[float] = ()
    logprobs: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(choices=check_choices(self.choices), values=check_values(self.values), logprobs=bool(self.logprobs))
        if not self.cases.is_grid and not self.cases.named:
            raise SteerlineError("a sweep needs at least one vector and one alpha, or else cases")

    def describe(self, layers: int) -> dict[str, Any]:
        return {"choices": self.choices, "values": self.values, "logprobs": self.logprobs} | super().describe(layers)


@dataclass(frozen=True, kw_only=True)
class LossSpec(CasesSpec):
    on: str = "1:"
    per_token: bool = False
    window: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        positions = parse_positions(self.on)
        _check_window(self.window, positions, self.steers)
        if self.window:
            with error_context(f"on counts in each window of {self.window} tokens"):
                positions.check(self.window)
        self._set(per_token=bool(self.per_token))

    def predicted(self, length: int, spans: Spans) -> list[int]:
        """The positions whose tokens count. Nothing predicts the first, so a short text may have none."""
        positions = parse_positions(self.on)
        chosen = set().union(*positions.bound(spans).ranges(length))
        # A span that happens to be one text's first word is no mistake in `on`.
        if chosen == {0} and length > 1 and not positions.spans:
            raise SteerlineError(f"on={self.on!r} selects only the first token, which nothing predicts")
        return sorted(chosen - {0})

    def describe(self, layers: int) -> dict[str, Any]:
        described: dict[str, Any] = {"on": self.on, "per_token": self.per_token}
        if self.window:
            described["window"] = self.window
        return described | super().describe(layers)


@dataclass(frozen=True, kw_only=True)
class PatchSpec(Spec):
    choices: Sequence[str] = ()
    values: Sequence[float] = ()
    site: str = DEFAULT_SITE
    by: str | Sequence[str] = ("layer", "position")
    layers: LayerSpec = "all"
    heads: HeadSpec = ()
    positions: str | None = None
    steers: Sequence[Steer] = ()  # act on every run, the source's too

    def __post_init__(self) -> None:
        super().__post_init__()
        by = [axis.strip() for axis in self.by.split(",") if axis] if isinstance(self.by, str) else self.by
        if unknown := [axis for axis in listed(by, str, "by", "names") if axis not in _AXES]:
            raise SteerlineError(f"by takes any of {', '.join(_AXES)}; not {unknown[0]!r:.40}")
        if "head" in by and self.site != "heads":
            raise SteerlineError(f"by 'head' goes with the site 'heads', not {self.site!r}")
        if self.positions is not None:
            parse_positions(self.positions)
        self._set(
            choices=check_choices(self.choices),
            values=check_values(self.values),
            by=tuple(axis for axis in _AXES if axis in by),
            layers=parse_layers(self.layers),
            heads=check_heads(self.heads, check_site(self.site)),
            steers=check_steers(self.steers),
        )

    def describe(self, layers: int) -> dict[str, Any]:
        steers = [steer.describe(layers) for steer in self.steers]
        own = {name: getattr(self, name) for name in ("choices", "values", "site", "by", "heads", "positions")}
        return own | {"layers": model_layers(self.layers, layers), "steers": steers} | super().describe(layers)


@dataclass(frozen=True)
class GenerateSpec(Spec):
    """Over several prompts, each row has a seed of its own, which its cases share."""

    sampling: Sampling
    steers: Sequence[Steer] = ()
    monitors: Sequence[Monitor] = ()
    cases: Cases | None = None  # with these, the table has a row and the columns for each

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            steers=check_steers(self.steers), monitors=listed(self.monitors, Monitor, "monitors", "Monitor objects")
        )
        if self.steers and self.cases and self.cases.steers:
            raise SteerlineError("give either steers, or cases or a grid; a steer for every case is their background")

    def seed(self, row: int) -> int | None:
        return self.sampling.seed_of("row", row)

    def describe(self, layers: int) -> dict[str, Any]:
        return (
            self.sampling.describe()
            | {"steers": [steer.describe(layers) for steer in self.steers]}
            | {"monitors": [monitor.describe() for monitor in self.monitors]}
            | (self.cases.describe(layers) if self.cases else {})
            | super().describe(layers)
        )


RunSpec = ScoreSpec | CaptureSpec | SweepSpec | LossSpec | PatchSpec | GenerateSpec  # those that run the model


def choices_of(spec: Spec) -> Sequence[str]:
    return spec.choices if isinstance(spec, ScoreSpec | SweepSpec | PatchSpec | TokenizeSpec) else ()


def steers_of(spec: Spec) -> list[Steer]:
    """As in `Cases.steers`."""
    of_cases = spec.cases.steers if isinstance(spec, GenerateSpec) and spec.cases else []
    return [*spec.steers, *of_cases] if isinstance(spec, RunSpec) else []


def window_of(spec: Spec) -> int | None:
    return spec.window if isinstance(spec, CaptureSpec | LossSpec | TokenizeSpec) else None


def _check_window(window: int | None, read: Positions, steers: Sequence[Steer]) -> None:
    if window is None:
        return
    if not 2 <= window < 2**31:
        raise SteerlineError(f"window must be 2 or more tokens, not {window}")
    if read.spans or any(steer.parsed_positions().spans for steer in steers):
        raise SteerlineError("positions count in each window, so they cannot name a span; leave the window out")


def check_acts_before(positions: Positions, length: int, end: int) -> None:
    """For a loss, whose last token that counts is at `end`."""
    if positions.resolve(length)[0] >= end:
        raise SteerlineError(
            f"a steer at positions {positions.text!r} would change nothing: no token whose prediction counts comes "
            "after it; steer earlier tokens"
        )


def check_lens(count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= _MOST_LENS_TOKENS:
        raise SteerlineError(f"lens is a number of tokens from 1 to {_MOST_LENS_TOKENS}, not {count!r:.40}")
    return int(count)
