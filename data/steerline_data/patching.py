"""What a patch covers: the points of its grid, and which position of a source goes to which of its prompt."""

from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from steerline_data.errors import SteerlineError, error_context
from steerline_data.field_types import Index, Name
from steerline_data.positions import OWN_REPLY, Spans, parse_positions, split_parts

HeadSets = Mapping[str, Sequence[tuple[int, int]]]  # by name: each head's layer, and its number there
_StrictIndex = Annotated[Index, Field(strict=True)]
_HEAD_SETS = TypeAdapter[HeadSets](dict[Name, tuple[tuple[_StrictIndex, _StrictIndex], ...]])


class GridPoint(NamedTuple):
    """A point of a grid, named alike in every pair. What is no axis of the grid is None."""

    cell: str | None = None  # the name of a set of heads
    layer: int | None = None
    head: int | None = None
    neuron: int | None = None
    position: int | None = None  # None too for a span's token, which pairs of different lengths have elsewhere
    span: str | None = None

    def describe(self) -> dict[str, object]:
        return {axis: place for axis, place in self._asdict().items() if place is not None}


def parse_head_sets(given: object) -> HeadSets:
    """Reads a patch's `cells`."""
    try:
        head_sets = _HEAD_SETS.validate_python({} if given is None else given)
    except ValidationError:
        raise SteerlineError(
            f"cells must give each name a list of (layer, head), counted from 0, as in {{'movers': [(9, 6), (9, 9)]}}; "
            f"not {given!r:.80}"
        ) from None
    for name, heads in head_sets.items():
        if not heads or len(set(heads)) < len(heads):
            raise SteerlineError(f"cell {name!r} must list at least one head, and each once")
    return head_sets


class Tokenised(NamedTuple):
    """What `align` needs to know of a prompt or of its source."""

    length: int  # in tokens
    spans: Spans


class Match(NamedTuple):
    position: int  # in the prompt
    source: int  # the position in the source whose state goes there
    span: str | None  # the token's name, such as "@subject[0]", where a span chose it


def align(positions: str | None, prompt: Tokenised, source: Tokenised) -> list[Match]:
    """Returns a match for each position that is patched, in ascending order."""
    if positions is None and prompt.length != source.length:
        positions = _shared_spans(prompt, source)
    matches: dict[int, Match] = {}
    for part in split_parts(positions or "all"):
        for match in _align_part(part, prompt, source):
            earlier = matches.setdefault(match.position, match)
            if earlier.source != match.source:
                raise SteerlineError(
                    f"its position {match.position} would take two of its source's; let no spans overlap"
                )
    return sorted(matches.values())


def check_equally_long(prompt_length: int, source_length: int, subject: str) -> None:
    """Refuses a pair for something, named by `subject`, that sets the two side by side."""
    if prompt_length != source_length:
        raise SteerlineError(
            f"it has {prompt_length} tokens and its source has {source_length}, and {subject} compares them token by "
            "token; choose words of as many tokens, or use `patch` with spans and the method 'exact' or 'gradient'"
        )


def _shared_spans(prompt: Tokenised, source: Tokenised) -> str:
    """Returns the positions that two prompts of different lengths default to: the spans that both were given."""
    shared = prompt.spans.keys() & source.spans.keys()
    implied = {"prefill", OWN_REPLY} if OWN_REPLY in shared else {"prefill", "reply"}
    names = sorted(shared - implied)
    if not names:
        raise SteerlineError(
            f"it has {prompt.length} tokens and its source has {source.length}; give both a span of the same name "
            "for each part to patch, or positions that count from the end, such as last"
        )
    return ",".join(f"@{name}" for name in names)


def _align_part(part: str, prompt: Tokenised, source: Tokenised) -> list[Match]:
    """Finds one part of the positions in both prompts, and matches its tokens in order."""
    parsed = parse_positions(part)
    in_prompt = parsed.bound(prompt.spans).resolve(prompt.length)
    with error_context("its source"):
        in_source = parsed.bound(source.spans).resolve(source.length)
    if len(in_prompt) != len(in_source):
        example = f"@{parsed.spans[0]}[-1]" if parsed.spans else "a span"
        raise SteerlineError(
            f"{part} is {len(in_prompt)} tokens in it and {len(in_source)} in its source; choose as many in both, "
            f"as with {example}"
        )
    names: list[str | None]
    if not parsed.spans:
        names = [None] * len(in_prompt)
    elif part.endswith("]") and len(in_prompt) == 1:  # it already names one token, as "@subject[-1]" does
        names = [part]
    else:
        names = [f"{part}[{index}]" for index in range(len(in_prompt))]
    return list(map(Match, in_prompt, in_source, names))
