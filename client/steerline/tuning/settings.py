"""What a search is run with, and so what its folder must agree with before it is resumed."""

from typing import TYPE_CHECKING

from steerline.judging.chats import chat
from steerline.records import Info
from steerline.tuning.questions import Questions
from steerline_data.errors import SteerlineError, error_context
from steerline_data.trait import Trait
from steerline_data.tuning import METHODS, TuneSpec
from steerline_data.validation import given_fields

if TYPE_CHECKING:
    from steerline.async_client import AsyncClient

_VERSION = 1  # of the search. Raise it when a stage changes, so that no folder mixes the stages of two.


def checked_methods(spec: TuneSpec, info: Info) -> tuple[str, ...]:
    """Returns the methods that were asked for, or else all that the server has."""
    can_train = "gradients" in info.readouts
    if spec.methods is None:
        return METHODS if can_train else ("means",)
    if "train" in spec.methods and not can_train:
        raise SteerlineError(
            f"the {info.engine} engine does not support 'gradients' for this model, which the method 'train' needs; "
            "use the method 'means'"
        )
    return tuple(method for method in METHODS if method in spec.methods)


async def check_questions(model: "AsyncClient", spec: TuneSpec, questions: Questions) -> None:
    """Refuses a model that takes no chat, and a question that leaves no room for its reply."""
    texts = [question for part in questions for question in part]
    chats = [chat(text) for text in texts]
    with error_context("tune puts its questions to the model as chats"):
        counted = await model.tokenize(chats, template_options=spec.template_options, bos=spec.bos)
    limit = (await model.info()).limits["prompt_tokens"]
    for text, tokens in zip(texts, counted, strict=True):
        if tokens.too_long or tokens.count + spec.max_tokens > limit:
            raise SteerlineError(
                f"the question {text!r:.60} and max_tokens={spec.max_tokens} do not fit in the model's {limit} tokens"
            )


def search_settings(
    spec: TuneSpec, trait: Trait, questions: Questions, info: Info, methods: tuple[str, ...], judge: str
) -> dict[str, object]:
    return {
        "version": _VERSION,
        "trait": given_fields(trait),
        "model": info.model,
        "revision": info.revision,
        "dtype": info.dtype,
        "engine": info.engine,
        "judge": judge,
        "methods": methods,
        "seed": spec.seed,
        "max_tokens": spec.max_tokens,
        "portable": spec.portable,
        "template_options": spec.template_options,
        "bos": spec.bos,
        "questions": questions,
    }
