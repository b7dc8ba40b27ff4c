"""The `positions` string: which tokens a steer acts on, or a capture reads."""

import re
from dataclasses import dataclass

from steerline_data.errors import SteerlineError

_PART = re.compile(r"\s*(-?[0-9]{1,9})?\s*(:)?\s*(-?[0-9]{1,9})?\s*")
# name -> (indices and slices of the prompt, whether the tokens after the prompt count)
_NAMED = {"all": (":", True), "prompt": (":", False), "last": ("-1", False), "answer": ("-1", True)}


@dataclass(frozen=True)
class Positions:
    text: str
    indices: tuple[int, ...]
    slices: tuple[tuple[int | None, int | None], ...]
    after_prompt: bool

    def resolve(self, length: int, pooled: bool = False) -> list[int]:
        """The chosen positions of a prompt of `length` tokens: ascending, and at least one."""
        chosen = set()
        for index in self.indices:
            if not -length <= index < length:
                raise SteerlineError(f"position {index} is out of range for a prompt of {length} tokens")
            chosen.add(index % length)
        for start, stop in self.slices:
            # Position 0 has about 100 times the norm of the others, and would be the whole mean.
            chosen.update(at for at in range(length)[start:stop] if at or start == 0 or not pooled)
        if not chosen:
            hint = "; a mean leaves out position 0 unless it is named, as in '0:'" if pooled else ""
            raise SteerlineError(f"positions {self.text!r} select nothing in a prompt of {length} tokens{hint}")
        return sorted(chosen)


def parse_positions(text: str) -> Positions:
    if not isinstance(text, str):
        raise SteerlineError(f'positions must be a string such as "last" or "-2", not {text!r}')
    parts, after_prompt = _NAMED.get(text, (text, False))
    indices, slices = [], []
    for part in parts.split(","):
        match = _PART.fullmatch(part)
        start, colon, stop = match.groups() if match else (None, None, None)
        if colon:
            slices.append((int(start) if start else None, int(stop) if stop else None))
        elif start and not stop:
            indices.append(int(start))
        else:
            raise SteerlineError(
                f"positions {text!r} is not understood; use all, prompt, last, answer, "
                "or indices and slices such as -2, 1: or 0,5:8"
            )
    return Positions(text, tuple(indices), tuple(slices), after_prompt)
