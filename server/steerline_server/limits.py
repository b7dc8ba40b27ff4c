"""What one request, and all of them together, may ask of a server. The proto's Limits describes each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from steerline_data.errors import SteerlineError
from steerline_server.host_memory import host_memory

_WIDE = {"vector_bytes", "capture_bytes", "dump_prompts", "result_bytes", "patch_bytes"}  # int64 in the proto
_ON_VLLM = {"steers_per_layer": 4}  # its compiled graph runs that many steers on every token, wanted or not


class OverLimit(SteerlineError):
    """The request is past one of the server's stated limits, or past its memory."""


class Busy(OverLimit):
    """The same request may succeed later."""


def _room_for_vectors() -> int:
    """An SAE of a 7B model takes 1 to 5 GB, and twice that while it is being uploaded."""
    return max(host_memory() // 4, 1 << 30)


@dataclass(frozen=True)
class Limits:
    prompt_tokens: int = 2**31 - 1  # lowered to the model's own
    prompts: int = 1 << 16
    choices: int = 1 << 12
    steers_per_layer: int = 256
    sweep_grid: int = 1 << 18
    capture_bytes: int = 1 << 32
    dump_prompts: int = 10**8
    vector_bytes: int = field(default_factory=_room_for_vectors)
    queued_calls: int = 256
    result_bytes: int = 1 << 30
    streams: int = 1024
    stop_strings: int = 64
    patch_bytes: int = 1 << 28

    @classmethod
    def of(cls, given: Mapping[str, str], engine: str) -> "Limits":
        """The engine's defaults, but for those that are given."""
        names = [one.name for one in fields(cls)]
        for name, value in given.items():
            if name not in names:
                raise SteerlineError(f"there is no limit {name!r}; they are {', '.join(names)}")
            most = 2 ** (63 if name in _WIDE else 31) - 1
            if not value.isdecimal() or not 1 <= int(value) <= most:
                raise SteerlineError(f"the limit {name} must be a whole number from 1 to {most}, not {value!r}")
        defaults = _ON_VLLM if engine == "vllm" else {}
        return cls(**defaults | {name: int(value) for name, value in given.items()})

    def check(self, name: str, amount: int, what: str, remedy: str) -> None:
        """`what` follows the amount, as in "70000 prompts"."""
        if amount > (limit := getattr(self, name)):
            raise OverLimit(f"{amount} {what} are over the limit of {limit}; {remedy}, or serve with --limit {name}=N")
