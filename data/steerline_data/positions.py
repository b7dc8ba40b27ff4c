"""The `positions` string: which tokens a steer acts on, or a capture reads.

The string is a list of *parts*, with commas between them. A part is an index (`-2`), a slice (`5:8`), a keyword
(`last`), or a span with an optional index or slice into it (`@subject[-1]`).

The keyword `reply` is `answer` until `Positions.bound` is given the spans of a prompt that has a reply.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from steerline_data.errors import SteerlineError

SPAN_NAME = r"\w[\w.-]{0,63}"
Spans = Mapping[str, range]  # a prompt's named spans, in tokens
# Every reply is the span "reply". Where the user gave that span, it is also listed under this name, which no user can
# write. A patch tells the two apart by it, since its default positions are the spans that the user gave.
# It is never sent: a Span message has the flag `own_reply` in its place.
OWN_REPLY = "own reply"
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
    "reply": _Keyword("-1", after_prompt=True),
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
    from_reply: bool = False  # whether the text has the keyword `reply`

    @property
    def needs_spans(self) -> bool:
        """Tells whether the chosen tokens depend on a prompt's spans."""
        return bool(self.spans) or self.from_reply

    @property
    def counts_from_the_end(self) -> bool:
        """Tells whether the chosen tokens depend on where the prompt ends."""
        parts = split_parts(self.text)
        if "all" in parts:
            return False
        if "last" in parts or "answer" in parts or self.from_reply or "-" in self.text:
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
        """Returns the same positions for one prompt, with its spans and its reply written as slices."""
        if not self.needs_spans:
            return self
        parts = [
            _from_reply(spans) if part == "reply" else _span_as_slice(part, spans) for part in split_parts(self.text)
        ]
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


def positions_at(ascending: Sequence[int]) -> Positions:
    """Writes positions as slices: [1, 2, 5] becomes "1:3,5:6"."""
    runs: list[range] = []
    for position in ascending:
        if runs and runs[-1].stop == position:
            runs[-1] = range(runs[-1].start, position + 1)
        else:
            runs.append(range(position, position + 1))
    return parse_positions(",".join(f"{run.start}:{run.stop}" for run in runs))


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
                f"positions {text!r:.80} is not understood; use all, prompt, last, answer, reply, a span such as "
                "@subject or @subject[-1], or indices and slices, alone or together, such as -2, 0,5:8 or 1:,answer"
            )
        if span:
            spans.append(span["name"])
        elif isinstance(selection, PositionSlice):
            slices.append(selection)
        else:
            indices.append(selection)
    from_reply = "reply" in split_parts(text)
    return Positions(text, tuple(indices), tuple(slices), after_prompt, skip_sink, tuple(spans), from_reply)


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


def reply_start(spans: Spans) -> int:
    """Returns where the reply starts or, if it is what was generated after a prefill, where that prefill does.

    A steer at `reply` acted from the prefill on as those tokens were generated, and so it does when they are read.
    """
    start = _tokens_of("reply", spans).start
    prefill = spans.get("prefill")
    return prefill.start if prefill and prefill.stop == start else start


def _from_reply(spans: Spans) -> str:
    """Rewrites `reply` as `4:,answer`, where the reply starts at token 5."""
    if "reply" not in spans:
        return "reply"
    return f"{max(reply_start(spans) - 1, 0)}:,answer"


def _tokens_of(name: str, spans: Spans) -> range:
    """Returns a span's tokens, and refuses a span that is missing or has none."""
    if tokens := spans.get(name):
        return tokens
    if name == "reply" and name in spans:
        raise SteerlineError(
            "its reply has no tokens that can be found: it is empty, the chat template rewrites it, or the tokenizer "
            "has no tokenizer.json; give token ids with a span called reply or, if it is a finished turn, a prefill"
        )
    if name == "reply":
        raise SteerlineError(
            "it has no span @reply; give it a prefill, end its chat with the assistant's turn, or name a span reply"
        )
    if name in spans or name == "prefill":
        raise SteerlineError(f"its span @{name} has no tokens")
    known = [f"@{known_name}" for known_name in dict.fromkeys([*spans, "prefill"]) if known_name != OWN_REPLY]
    raise SteerlineError(f"it has no span @{name}; its spans are {', '.join(known)}")


def _span_as_slice(part: str, spans: Spans) -> str:
    """Rewrites `@subject[-1]` as `4:5`, where the span is tokens 2 to 4. Any other part is returned as it is."""
    span = _SPAN.fullmatch(part)
    if not span:
        return part
    tokens = _tokens_of(span["name"], spans)
    length = len(tokens)
    within = _parsed(_within(span), skip_sink=False)
    out_of_range = any(not -length <= index < length for index in within.indices)
    if out_of_range or not within.ranges(length):
        raise SteerlineError(f"{part} selects nothing: the span has {length} tokens")
    [chosen] = within.ranges(length)
    return f"{tokens.start + chosen.start}:{tokens.start + chosen.stop}"
