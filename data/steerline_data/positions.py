"""The `positions` string: which tokens a steer acts on, or a capture reads."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from steerline_data.errors import SteerlineError

SPAN_NAME = r"\w[\w.-]{0,63}"
Spans = Mapping[str, range]  # a prompt's named spans, in tokens
_PART = re.compile(r"(-?[0-9]{1,9})?\s*(:)?\s*(-?[0-9]{1,9})?")
_SPAN = re.compile(rf"@({SPAN_NAME})(?:\[([-0-9: ]+)\])?")
# name -> (an index or a slice of the prompt, whether the tokens after the prompt count)
_NAMED = {"all": (":", True), "prompt": (":", False), "last": ("-1", False), "answer": ("-1", True)}


@dataclass(frozen=True)
class Positions:
    text: str
    indices: tuple[int, ...]
    slices: tuple[tuple[int | None, int | None], ...]
    after_prompt: bool
    # Position 0 is an attention sink, with about 100 times the others' norm. It would be the whole of a mean, and
    # most of the dose of a relative steer or an SAE's clamp. So those take it only by an index, a span, or a slice that
    # is written from 0.
    skip_sink: bool
    spans: tuple[str, ...] = ()  # the names of those that it refers to

    @property
    def counts_from_the_end(self) -> bool:
        """Whether the tokens that it chooses depend on where the prompt ends."""
        parts = {part.strip() for part in self.text.split(",")}
        open_ended = any(stop is None for _, stop in self.slices) and not self.after_prompt
        return "all" not in parts and (open_ended or "-" in self.text or bool(parts & {"last", "answer"}))

    @property
    def counts_from_the_start(self) -> bool:
        """Whether a token put before the prompt would move it to other words. `0:` and `1:` still take the rest."""
        numbers: list[int | None] = list(self.indices)
        for start, stop in self.slices:
            takes_the_rest = start in (0, 1) and stop is None
            if not takes_the_rest:
                numbers += [start, stop]
        return any(number is not None and number >= 0 for number in numbers)

    @property
    def names_position_0(self) -> bool:
        """Whether it takes position 0 of every prompt, by an index or by a slice that is written from 0."""
        return 0 in self.indices or any(start == 0 for start, _ in self.slices)

    def bound(self, spans: Spans) -> "Positions":
        """For one prompt: the same positions, with its spans written as slices."""
        if not self.spans:
            return self
        parts = [part.strip() for part in self.text.split(",")]
        return _parsed(",".join(_bound(part, spans) for part in parts), self.skip_sink)

    def ranges(self, length: int) -> list[range]:
        """The chosen positions of a prompt of `length` tokens, as ranges that may overlap. None is empty."""
        if self.spans:
            raise SteerlineError(f"positions {self.text!r} name a span, and there are no spans here; give indices")
        ranges = []
        for index in self.indices:
            if not -length <= index < length:
                raise SteerlineError(f"position {index} is out of range for a prompt of {length} tokens")
            ranges.append(range(index % length, index % length + 1))
        for start, stop in self.slices:
            chosen = range(length)[start:stop]
            ranges.append(range(max(chosen.start, int(self.skip_sink and start != 0)), chosen.stop))
        return [chosen for chosen in ranges if chosen]

    def resolve(self, length: int) -> list[int]:
        """The chosen positions of a prompt of `length` tokens: ascending, and at least one."""
        self.check(length)
        return sorted(set().union(*self.ranges(length)))

    def check(self, length: int, continued: bool = False) -> None:
        """Refuses positions that select nothing. With `continued`, tokens run through the model after the prompt."""
        if not self.ranges(length) and not (continued and self.after_prompt):
            hint = (
                f"; a mean, a relative steer and an SAE's clamp take position 0 only by name, as in '0,{self.text}', "
                "and bos=True (--bos) puts a start token there"
            )
            raise SteerlineError(
                f"positions {self.text!r} select nothing in a prompt of {length} tokens{hint * self.skip_sink}"
            )


def parse_positions(text: str, skip_sink: bool = False) -> Positions:
    if not isinstance(text, str):
        raise SteerlineError(f'positions must be a string such as "last" or "-2", not {text!r}')
    return _parsed(text, skip_sink)


def check_positions(text: str) -> str:
    """Returns the text as it is, if it can be parsed."""
    parse_positions(text)
    return text


@lru_cache(maxsize=4096)
def _parsed(text: str, skip_sink: bool) -> Positions:
    indices, slices, spans, after_prompt = [], [], [], False
    for written in text.split(","):
        part, continues = _NAMED.get(written.strip(), (written.strip(), False))
        after_prompt |= continues
        span = _SPAN.fullmatch(part)
        match = _PART.fullmatch((span[2] or ":").strip() if span else part)
        start, colon, stop = match.groups() if match else (None, None, None)
        if not colon and (not start or stop):
            raise SteerlineError(
                f"positions {text!r:.80} is not understood; use all, prompt, last, answer, a span such as @subject or "
                "@subject[-1], or indices and slices, alone or together, such as -2, 0,5:8 or 1:,answer"
            )
        if span:
            spans.append(span[1])
        elif colon:
            slices.append((int(start) if start else None, int(stop) if stop else None))
        else:
            indices.append(int(start or ""))
    return Positions(text, tuple(indices), tuple(slices), after_prompt, skip_sink, tuple(spans))


def _bound(part: str, spans: Spans) -> str:
    if not (match := _SPAN.fullmatch(part)):
        return part
    name, within = match[1], _parsed(match[2] or ":", False)
    if name not in spans and name != "prefill":
        known = ", ".join(f"@{one}" for one in {**spans, "prefill": None})
        raise SteerlineError(f"it has no span @{name}; its spans are {known}")
    if not (tokens := spans.get(name, range(0))):
        raise SteerlineError(f"its span @{name} has no tokens")
    if any(not -len(tokens) <= index < len(tokens) for index in within.indices) or not within.ranges(len(tokens)):
        raise SteerlineError(f"{part} selects nothing: the span has {len(tokens)} tokens")
    [chosen] = within.ranges(len(tokens))
    return f"{tokens.start + chosen.start}:{tokens.start + chosen.stop}"
