"""Two lists of examples: the vector between them, and the texts that are held out to measure it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import polars as pl

import steerline as sl
from steerline_play.work.recipes import Call, Recipe, Row, printing_rows, row_of

WANTED = "wanted"  # the column that tells the two sides apart
MOST_EXAMPLES = 200  # in a list
LONGEST_EXAMPLE = 1000  # characters
JUDGES_THRESHOLD = 0.5  # from which a reply shows the trait, or is fluent
_MOST_HELD_OUT = 4  # of a list
_ANY_QUESTION = "Say something."
_ANY_OPENING = "She said:"


@dataclass
class Lists:
    """Two lists as they are typed, with an example on each line."""

    wanted: str = ""
    unwanted: str = ""

    @property
    def are_empty(self) -> bool:
        return not self.wanted.strip() and not self.unwanted.strip()


def as_reply(text: str, *, is_chat: bool, question: str | None = None) -> sl.Prompt:
    """Returns a prompt whose reply is the text: an assistant's answer or, in a base model, what follows an opening."""
    if is_chat:
        return sl.Prompt(messages=[{"role": "user", "content": question or _ANY_QUESTION}], prefill=text)
    whole = f"{_ANY_OPENING} {text}"
    return sl.Prompt(whole, spans={"reply": (len(_ANY_OPENING), len(whole))})


def span_flags(prompt: sl.Prompt) -> list[str]:
    """Returns what a command needs to read a row's span `reply`, if it has one."""
    return ["--span", "reply"] if prompt.spans else []


class Split(NamedTuple):
    for_the_vector: "Contrast"
    held_out: "Contrast"


@dataclass(frozen=True)
class Contrast:
    wanted: Sequence[sl.Prompt]
    unwanted: Sequence[sl.Prompt]

    @classmethod
    def of_lists(cls, lists: Lists, *, is_chat: bool) -> Self:
        """Reads the two lists. A repeated line counts once, or it could test itself."""
        sides = []
        for title, text in (("first", lists.wanted), ("second", lists.unwanted)):
            lines = list(dict.fromkeys(line.strip() for line in text.splitlines() if line.strip()))
            if not 2 <= len(lines) <= MOST_EXAMPLES:
                raise sl.SteerlineError(
                    f"the {title} list needs from 2 to {MOST_EXAMPLES} different examples, one on each line; "
                    f"it has {len(lines)}"
                )
            if max(map(len, lines)) > LONGEST_EXAMPLE:
                raise sl.SteerlineError(f"an example in the {title} list has over {LONGEST_EXAMPLE} characters")
            sides.append([as_reply(line, is_chat=is_chat) for line in lines])
        return cls(*sides)

    @classmethod
    def of_search(cls, tuned: sl.Tuned) -> Self | None:
        """Takes the search's fluent replies with the trait, and its plain ones. With too few, it returns None."""
        replies = tuned.replies.filter(pl.col("text").str.strip_chars() != "").unique("text", maintain_order=True)
        shows_it = (pl.col("trait") >= JUDGES_THRESHOLD) & (pl.col("fluency") >= JUDGES_THRESHOLD)
        wanted = replies.filter(pl.col("case").is_in(["steered", "prompted"]), shows_it)
        unwanted = replies.filter(~shows_it, case="unsteered")
        if min(len(wanted), len(unwanted)) < 2:
            return None
        sides = []
        for side in (wanted, unwanted):
            asked = side.select("question", "text").rows()
            sides.append([as_reply(text, is_chat=True, question=question) for question, text in asked])
        return cls(*sides)

    @property
    def prompts(self) -> list[sl.Prompt]:
        return [*self.wanted, *self.unwanted]

    @property
    def labels(self) -> list[bool]:
        return [True] * len(self.wanted) + [False] * len(self.unwanted)

    def rows(self) -> list[Row]:
        return [row_of(prompt) | {WANTED: label} for prompt, label in zip(self.prompts, self.labels, strict=True)]

    def first_few(self) -> "Contrast":
        return Contrast(self.wanted[:_MOST_HELD_OUT], self.unwanted[:_MOST_HELD_OUT])

    def split(self) -> Split:
        """Holds out the end of each list: a third of the shorter one, but at least one and at most four."""
        shorter = min(len(self.wanted), len(self.unwanted))
        held = min(max(shorter // 3, 1), _MOST_HELD_OUT)
        return Split(
            for_the_vector=Contrast(self.wanted[:-held], self.unwanted[:-held]),
            held_out=Contrast(self.wanted[-held:], self.unwanted[-held:]),
        )

    def extraction(self, name: str) -> Recipe:
        """Returns the call for the mean difference between the two sides' replies, at every layer."""
        keywords = {"name": name, "positions": "@reply", "pool": "mean"}
        return Recipe(
            title="The vector, and how well it tells the lists apart",
            call=Call("extract", [list(self.wanted), list(self.unwanted)], keywords),
            printing=printing_rows("result.scores", "layer", "score"),
            command=["vectors", "extract", "-", "--label-column", WANTED, *span_flags(self.wanted[0])],
            rows=self.rows(),
            needs_out="vectors",
        )
