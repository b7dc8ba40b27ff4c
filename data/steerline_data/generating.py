"""How a generation samples, and what watches it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, Literal

from steerline_data.errors import SteerlineError
from steerline_data.layers import parse_layers
from steerline_data.prompt import listed
from steerline_data.sites import DEFAULT_SITE, HeadSpec, check_heads, check_site, described_site
from steerline_data.steer import check_number

MAX_LOGPROBS = 20
_OPTIONAL_BOUNDS = {
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


@dataclass(frozen=True)
class Monitor:
    """Reads each token's projection on a vector. With `above` or `below`, a reading past it stops the generation."""

    vector: str
    layer: int
    _: KW_ONLY
    above: float | None = None
    below: float | None = None
    site: str = DEFAULT_SITE
    heads: HeadSpec = ()

    def __post_init__(self) -> None:
        if not isinstance(self.vector, str) or not self.vector:
            raise SteerlineError(f"vector must be a vector's name, not {self.vector!r:.40}")
        object.__setattr__(self, "layer", parse_layers([self.layer])[0])
        object.__setattr__(self, "heads", check_heads(self.heads, check_site(self.site)))
        for side in ("above", "below"):
            if getattr(self, side) is not None:
                object.__setattr__(self, side, check_number(getattr(self, side), side))

    def describe(self) -> dict[str, Any]:
        """The proto's fields."""
        fields = {name: getattr(self, name) for name in ("vector", "layer", "above", "below")}
        return fields | described_site(self.site, check_heads(self.heads, self.site))

    def trips(self, reading: float) -> bool:
        return (self.above is not None and reading > self.above) or (self.below is not None and reading < self.below)

    @classmethod
    def from_json(cls, text: str) -> "Monitor":
        try:
            return cls(**json.loads(text))
        except (ValueError, TypeError) as error:
            shape = '{"vector": NAME, "layer": N}, and optionally "above", "below", "site" or "heads"'
            raise SteerlineError(f"a monitor is the JSON {shape} ({error})") from None


@dataclass(frozen=True)
class Sampling:
    """vLLM's names and defaults."""

    max_tokens: int = 16
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    logprobs: int | None = None
    ignore_eos: bool = False
    _: KW_ONLY
    n: int = 1
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        bounds = {
            "max_tokens": (1, 2**31 - 1),
            "n": (1, 2**31 - 1),
            "top_k": (-1, 2**31 - 1),
            "seed": (0, 2**63 - 1),
            "logprobs": (0, MAX_LOGPROBS),
        }
        for name, (least, most) in bounds.items():
            given = getattr(self, name)
            if given is None and name in ("seed", "logprobs"):
                continue
            if isinstance(given, bool) or not isinstance(given, Integral) or not least <= int(given) <= most:
                raise SteerlineError(f"{name} must be a whole number from {least} to {most}, not {given!r}")
            object.__setattr__(self, name, int(given))
        # vLLM would silently raise a smaller temperature to 0.01.
        if check_number(self.temperature, "temperature") != 0 and self.temperature < 0.01:
            raise SteerlineError(f"temperature must be 0, for greedy, or at least 0.01; not {self.temperature}")
        if not 0 < check_number(self.top_p, "top_p") <= 1:
            raise SteerlineError(f"top_p must be over 0 and at most 1, not {self.top_p}")
        for name, (lowest, highest) in _OPTIONAL_BOUNDS.items():
            if not lowest <= check_number(getattr(self, name), name) <= highest:
                raise SteerlineError(f"{name} must be from {lowest} to {highest}, not {getattr(self, name)}")
        stop = listed([self.stop] if isinstance(self.stop, str) else self.stop, str, "stop", "strings")
        if "" in stop:
            raise SteerlineError("stop cannot hold an empty string")
        object.__setattr__(self, "stop", stop)

    def describe(self) -> dict[str, Any]:
        """The proto's fields, as a manifest records them.

        `n`, `min_p` and the penalties are left out at their defaults, which is how a folder of format 2 has them.
        """
        described = dict(vars(self))
        for name in ("n", *_OPTIONAL_BOUNDS):
            if described[name] == getattr(Sampling, name):
                del described[name]
        return described

    def seed_of(self, unit: Literal["row", "sample"], number: int) -> int | None:
        """The seed of one of a job's rows, or of one of a prompt's `n` samples.

        The first has the seed itself. The others' are hashed from it, so that no two seeds share a stream.
        """
        if self.seed is None or number == 0:
            return self.seed
        digest = hashlib.sha256(f"{self.seed} {unit} {number}".encode()).digest()
        return int.from_bytes(digest[:8], "big") % 2**63


@dataclass(frozen=True, slots=True)
class Token:
    """One step of a generation. Its readings and steers are those of the position that produced the token."""

    token_id: int | None = None  # None when a monitor withheld the token
    text: str = ""  # whole characters; it lags the ids inside a character, or what may become a stop string
    readings: list[float] = field(default_factory=list)  # one for each monitor
    steers: list[int] = field(default_factory=list)  # the indices of those that acted
    logprob: float | None = None
    top_logprobs: dict[int, float] = field(default_factory=dict)
    finish_reason: str | None = None  # on the last: "stop", "length" or "monitor"
    monitor: int | None = None  # the index of the one that tripped
    sample: int = 0  # which of the prompt's `n` samples it belongs to
