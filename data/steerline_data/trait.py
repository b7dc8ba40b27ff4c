"""A trait: what `tune` looks for a steer of, and what `judge` looks for in a reply."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator

from steerline_data.errors import SteerlineError
from steerline_data.validation import list_of, listed, record, refusal, such_that

_LONGEST_DESCRIPTION = 2000  # characters


class Example(NamedTuple):
    """A reply with the trait and one without it. `question` is what both answer, if that is known."""

    wanted: str
    unwanted: str
    question: str | None = None


def _as_examples(given: object) -> tuple[Example, ...]:
    examples = []
    for number, texts in enumerate(listed(given, list | tuple, "examples", "pairs of replies")):
        if len(texts) not in (2, 3) or not _is_example(Example(*texts)):
            raise SteerlineError(
                f"example {number} must be a reply with the trait, one without it, and perhaps their question; "
                f"not {texts!r:.80}"
            )
        example = Example(*texts)
        if example.wanted.strip() == example.unwanted.strip():
            raise SteerlineError(f"example {number} has the same reply on both sides")
        examples.append(example)
    return tuple(examples)


def _is_example(example: Example) -> bool:
    replies_are_texts = _is_text(example.wanted) and _is_text(example.unwanted)
    return replies_are_texts and (example.question is None or _is_text(example.question))


def _is_text(given: object) -> bool:
    return isinstance(given, str) and bool(given.strip())


_Text = Annotated[str, such_that(str.strip)]
_Texts = Annotated[Sequence[str], list_of(_Text, "texts that are not empty")]
_SystemPrompts = Annotated[
    str | Sequence[str],
    list_of(_Text, "system prompts that are not empty"),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]
_Description = Annotated[
    _Text,
    such_that(lambda text: len(text) <= _LONGEST_DESCRIPTION),
    refusal(
        f'a trait is described in a sentence of at most {_LONGEST_DESCRIPTION} characters, such as "talks like a '
        'pirate"; not {given!r:.60}'
    ),
    AfterValidator(str.strip),
]


@record()
class Trait:
    """Something that replies should show, such as "talks like a pirate".

    `positive` and `negative` are system prompts, one or several, under which the model replies with the trait and
    without it. By default the first are made from the description, the replies without the trait are the model's
    ordinary ones, and `questions` are a neutral set. `examples` are pairs of replies, with the trait and without, for a
    model that cannot act it when told to. A third text in a pair is the question that both answer.
    """

    description: _Description
    _: KW_ONLY
    name: Annotated[_Text | None, refusal("a trait's name must be a text, not {given!r:.60}")] = None
    positive: _SystemPrompts = ()
    negative: _SystemPrompts = ()
    questions: _Texts = ()
    examples: Annotated[Sequence[Example], BeforeValidator(_as_examples)] = ()
