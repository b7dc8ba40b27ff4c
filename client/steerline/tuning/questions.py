"""The questions that a search puts to the model, dealt into three parts that share none."""

import random
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

from steerline_data.errors import SteerlineError
from steerline_data.trait import Trait

FEWEST_PAIRS = 6  # from which a steer is made
_FEWEST = 20
_MOST = 80  # which bounds a search's time
_TRIAL_SHARE = 0.2
_HELD_OUT_SHARE = 0.3


class Questions(NamedTuple):
    acting: Sequence[str]  # whose replies, with the trait and without, the steers are made from
    trial: Sequence[str]  # on which a steer is chosen
    held_out: Sequence[str]  # on which the verdict rests


def questions_for(trait: Trait, seed: int) -> Questions:
    """Deals out the trait's own questions, or else the neutral ones. One that an example answers is only for acting."""
    if 0 < len(trait.examples) < FEWEST_PAIRS:
        raise SteerlineError(f"a trait needs {FEWEST_PAIRS} or more examples, or none; it has {len(trait.examples)}")
    given = trait.questions or neutral_questions()
    in_examples = {_plain(example.question) for example in trait.examples if example.question}
    distinct = {_plain(question): question for question in given}
    unseen = [question for plain, question in distinct.items() if plain not in in_examples]
    if len(unseen) < _FEWEST:
        besides = ", besides those that its examples answer" if in_examples else ""
        raise SteerlineError(
            f"a trait needs {_FEWEST} or more different questions{besides}, since some are held out; it has "
            f"{len(unseen)}. Give more, or leave `questions` out for the neutral ones"
        )
    dealt = random.Random(seed).sample(unseen, min(len(unseen), _MOST))
    held_out_end = round(_HELD_OUT_SHARE * len(dealt))
    trial_end = held_out_end + round(_TRIAL_SHARE * len(dealt))
    return Questions(acting=dealt[trial_end:], trial=dealt[held_out_end:trial_end], held_out=dealt[:held_out_end])


def neutral_questions() -> list[str]:
    return files("steerline.tuning").joinpath("questions.txt").read_text(encoding="utf-8").splitlines()


def _plain(question: str) -> str:
    """Returns the same text for two questions that differ only in case or spacing."""
    return " ".join(question.casefold().split())
