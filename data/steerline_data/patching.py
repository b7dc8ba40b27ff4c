"""Which position of a source goes to which position of its prompt."""

from typing import NamedTuple

from steerline_data.errors import SteerlineError, error_context
from steerline_data.positions import OWN_REPLY, Spans, parse_positions, split_parts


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
