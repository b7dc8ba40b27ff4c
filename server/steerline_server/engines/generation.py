"""A generation, and what an engine keeps of it between steps."""

from dataclasses import dataclass
from typing import Protocol

from steerline_server.engines.edits.edit import Case
from steerline_server.engines.readouts.sample import Sample
from steerline_server.engines.tokens import Ids

_GROWTH = 32  # tokens that a generation reserves room for at a time


@dataclass(frozen=True)
class Generation:
    """A prompt to continue. It ends after `max_tokens` tokens, or with one of `stop_tokens`."""

    prompt: Ids
    case: Case
    sample: Sample
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()

    @property
    def longest(self) -> int:
        """The most tokens that can come to have keys and values. The last one sampled never does."""
        return len(self.prompt) + self.max_tokens - 1

    def tokens_to_reserve(self, known: int) -> int:
        """How many tokens to have room for, when so many are known: enough for the next few steps."""
        return min(known + _GROWTH, self.longest)


class Stream(Protocol):
    """What an engine keeps of a generation from one step to the next. Only the engine's thread uses it."""

    generation: Generation

    def admit(self, tokens: Ids) -> bool:
        """Reserves room for the keys and values of these tokens and of the next few, if there is room now."""
        ...

    def grow(self, tokens: Ids) -> bool:
        """Says whether an admitted stream has room for these tokens, after reserving more if they have outgrown it."""
        ...

    def ready(self, tokens: Ids) -> int:
        """How many of the tokens need no prefill. The last one is never among them: it runs when it is sampled."""
        ...

    def release(self) -> None:
        """Gives up its room. It may be admitted again, and goes on where it was."""
        ...
