"""What one request, and all of them together, may ask of a server. The proto's Limits describes each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from steerline_data.errors import SteerlineError
from steerline_server.host_memory import host_memory

# The limits that are int64 in the proto. The others are int32.
_INT64_LIMITS = {"vector_bytes", "capture_bytes", "dump_prompts", "result_bytes", "patch_bytes"}
_INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1
_VLLM_DEFAULTS = {"steers_per_layer": 4}  # a CUDA graph of its runs that many steers on every token, wanted or not


class OverLimit(SteerlineError):
    """The request is past one of the server's stated limits, or past its memory."""


class Busy(OverLimit):
    """The same request may succeed later."""


def _room_for_vectors() -> int:
    """Returns a quarter of the memory. An SAE of a 7B model takes 1 to 5 GB, and twice that during its upload."""
    return max(host_memory() // 4, 1 << 30)


@dataclass(frozen=True)
class Limits:
    prompt_tokens: int = _INT32_MAX  # lowered to the model's own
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
        """Returns the limits that are given, as texts, and the engine's defaults for the others."""
        names = [limit.name for limit in fields(cls)]
        for name, value in given.items():
            if name not in names:
                raise SteerlineError(f"there is no limit {name!r}; they are {', '.join(names)}")
            most = _INT64_MAX if name in _INT64_LIMITS else _INT32_MAX
            if not value.isdecimal() or not 1 <= int(value) <= most:
                raise SteerlineError(f"the limit {name} must be a whole number from 1 to {most}, not {value!r}")
        defaults = _VLLM_DEFAULTS if engine == "vllm" else {}
        chosen = {name: int(value) for name, value in given.items()}
        return cls(**(defaults | chosen))

    def check(self, name: str, amount: int, what: str, remedy: str) -> None:
        """Refuses an amount over the limit `name`. In the message, `what` follows it, as in "70000 prompts"."""
        limit = getattr(self, name)
        if amount > limit:
            raise OverLimit(f"{amount} {what} are over the limit of {limit}; {remedy}, or serve with --limit {name}=N")
