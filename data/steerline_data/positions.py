"""The `positions` string: which tokens a steer acts on, or a capture reads.

The string is a list of *parts*, with commas between them. A part is an index (`-2`), a slice (`5:8`), a keyword
(`last`), or a span with an optional index or slice into it (`@subject[-1]`).
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from steerline_data.errors import SteerlineError

SPAN_NAME = r"\w[\w.-]{0,63}"
Spans = Mapping[str, range]  # a prompt's named spans, in tokens
_INDEX = re.compile(r"-?[0-9]{1,9}")
_SLICE = re.compile(rf"(?P<start>{_INDEX.pattern})?\s*:\s*(?P<stop>{_INDEX.pattern})?")
_SPAN = re.compile(rf"@(?P<name>{SPAN_NAME})(?:\[(?P<within>[-0-9: ]+)\])?")


class _Keyword(NamedTuple):
    in_prompt: str  # what it takes of the prompt, as an index or a slice
    after_prompt: bool  # whether it also takes the tokens after the prompt


_KEYWORDS = {
    "all": _Keyword(":", after_prompt=True),
    "prompt": _Keyword(":", after_prompt=False),
    "last": _Keyword("-1", after_prompt=False),
    "answer": _Keyword("-1", after_prompt=True),
}


class PositionSlice(NamedTuple):
    """A slice as it was written: an end that was left out is None."""

    start: int | None
    stop: int | None


@dataclass(frozen=True)
class Positions:
    text: str
    indices: tuple[int, ...]
    slices: tuple[PositionSlice, ...]
    after_prompt: bool  # whether the choices or the generated tokens are taken too
    # Position 0 is an attention sink, with about 100 times the others' norm. It would be the whole of a mean, and
    # most of the dose of a relative steer or an SAE's clamp. So those take it only by an index, a span, or a slice that
    # is written from 0.
    skip_sink: bool
    spans: tuple[str, ...] = ()  # the names of the spans that the text refers to

    @property
    def counts_from_the_end(self) -> bool:
        """Tells whether the chosen tokens depend on where the prompt ends."""
        parts = split_parts(self.text)
        if "all" in parts:
            return False
        if "last" in parts or "answer" in parts or "-" in self.text:
            return True
        stops_where_the_prompt_does = any(written.stop is None for written in self.slices)
        return stops_where_the_prompt_does and not self.after_prompt

    @property
    def counts_from_the_start(self) -> bool:
        """Tells whether a token put before the prompt would shift it to other words. `0:` and `1:` are not shifted."""
        numbers: list[int | None] = list(self.indices)
        for start, stop in self.slices:
            takes_the_rest = start in (0, 1) and stop is None
            if not takes_the_rest:
                numbers += [start, stop]
        return any(number is not None and number >= 0 for number in numbers)

    @property
    def names_position_0(self) -> bool:
        """Tells whether position 0 of every prompt is taken, by an index or by a slice that is written from 0."""
        return 0 in self.indices or any(written.start == 0 for written in self.slices)

    def bound(self, spans: Spans) -> "Positions":
        """Returns the same positions for one prompt, with its spans written as slices."""
        if not self.spans:
            return self
        parts = [_span_as_slice(part, spans) for part in split_parts(self.text)]
        return _parsed(",".join(parts), self.skip_sink)

    def ranges(self, length: int) -> list[range]:
        """Returns the chosen positions of a prompt of `length` tokens, as ranges that may overlap but are not empty."""
        if self.spans:
            raise SteerlineError(f"positions {self.text!r} name a span, and there are no spans here; give indices")
        ranges = []
        for index in self.indices:
            if not -length <= index < length:
                raise SteerlineError(f"position {index} is out of range for a prompt of {length} tokens")
            position = index % length
            ranges.append(range(position, position + 1))
        for start, stop in self.slices:
            chosen = range(length)[start:stop]
            if self.skip_sink and start != 0 and chosen.start == 0:
                chosen = chosen[1:]
            if chosen:
                ranges.append(chosen)
        return ranges

    def resolve(self, length: int) -> list[int]:
        """Returns the chosen positions of a prompt of `length` tokens: ascending, and at least one."""
        self.check(length)
        return sorted(set().union(*self.ranges(length)))

    def check(self, length: int, continued: bool = False) -> None:
        """Refuses positions that select nothing. With `continued`, tokens run through the model after the prompt."""
        if self.ranges(length) or (continued and self.after_prompt):
            return
        message = f"positions {self.text!r} select nothing in a prompt of {length} tokens"
        if self.skip_sink:
            message += (
                f"; a mean, a relative steer and an SAE's clamp take position 0 only by name, as in '0,{self.text}', "
                "and bos=True (--bos) puts a start token there"
            )
        raise SteerlineError(message)


def parse_positions(text: str, skip_sink: bool = False) -> Positions:
    if not isinstance(text, str):
        raise SteerlineError(f'positions must be a string such as "last" or "-2", not {text!r}')
    return _parsed(text, skip_sink)


def check_positions(text: str) -> str:
    """Returns the text as it is, if it can be parsed."""
    parse_positions(text)
    return text


def split_parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


@lru_cache(maxsize=4096)
def _parsed(text: str, skip_sink: bool) -> Positions:
    indices = []
    slices = []
    spans = []
    after_prompt = False
    for part in split_parts(text):
        if keyword := _KEYWORDS.get(part):
            part = keyword.in_prompt
            after_prompt = after_prompt or keyword.after_prompt
        span = _SPAN.fullmatch(part)
        selection = _index_or_slice(_within(span) if span else part)
        if selection is None:
            raise SteerlineError(
                f"positions {text!r:.80} is not understood; use all, prompt, last, answer, a span such as @subject or "
                "@subject[-1], or indices and slices, alone or together, such as -2, 0,5:8 or 1:,answer"
            )
        if span:
            spans.append(span["name"])
        elif isinstance(selection, PositionSlice):
            slices.append(selection)
        else:
            indices.append(selection)
    return Positions(text, tuple(indices), tuple(slices), after_prompt, skip_sink, tuple(spans))


def _index_or_slice(text: str) -> int | PositionSlice | None:
    """Returns None for a text that is neither."""
    if _INDEX.fullmatch(text):
        return int(text)
    if match := _SLICE.fullmatch(text):
        start = int(match["start"]) if match["start"] else None
        stop = int(match["stop"]) if match["stop"] else None
        return PositionSlice(start, stop)
    return None


def _within(span: re.Match[str]) -> str:
    """Returns the index or slice in a span's brackets. A span without brackets is taken whole."""
    return (span["within"] or ":").strip()


def _span_as_slice(part: str, spans: Spans) -> str:
    """Rewrites `@subject[-1]` as `4:5`, where the span is tokens 2 to 4. Any other part is returned as it is."""
    span = _SPAN.fullmatch(part)
    if not span:
        return part
    name = span["name"]
    if name not in spans and name != "prefill":
        known = ", ".join(f"@{known_name}" for known_name in dict.fromkeys([*spans, "prefill"]))
        raise SteerlineError(f"it has no span @{name}; its spans are {known}")
    tokens = spans.get(name)
    if not tokens:
        raise SteerlineError(f"its span @{name} has no tokens")
    length = len(tokens)
    within = _parsed(_within(span), skip_sink=False)
    out_of_range = any(not -length <= index < length for index in within.indices)
    if out_of_range or not within.ranges(length):
        raise SteerlineError(f"{part} selects nothing: the span has {length} tokens")
    [chosen] = within.ranges(length)
    return f"{tokens.start + chosen.start}:{tokens.start + chosen.stop}"
