"""A prompt's tokens and spans. Tokenize gives them to the caller, so that a job tokenises a prompt once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from steerline_data.errors import SteerlineError
from steerline_data.positions import Spans
from steerline_data.prompt import Choice, Prompt
from steerline_data.steer import Steer
from steerline_server.tokenization.chat import Options
from steerline_server.tokenization.choice_tokens import PromptTokens, check_distinct
from steerline_server.tokenization.spans import find_spans
from steerline_server.tokenization.tokens import Tokenizer, never_cancelled


@dataclass(frozen=True, slots=True)
class Encoding:
    """A prompt and its choices as the model takes them."""

    tokens: PromptTokens
    spans: Spans  # in the context
    from_text: bool  # so `bos` leads it with a start token; token ids are used as they are


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    """A `Prompt` that has an encoding in place of its text and its spans."""

    encoding: Encoding
    id: str | None
    choices: Sequence[Choice]
    values: Sequence[float]
    steers: Sequence[Steer]
    source: "EncodedPrompt | None"

    def source_as_run(self) -> "EncodedPrompt":
        """Returns its source, which is scored on this prompt's choices, and under this prompt's steers."""
        assert self.source is not None
        if self.source.steers or self.source.source:
            raise SteerlineError("a source cannot have steers or a source of its own; its prompt's steers act on both")
        return replace(self, encoding=self.source.encoding, source=None)


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: Prompt,
    options: Options,
    *,
    bos: bool,
    with_spans: bool,
    choices: Sequence[str] = (),
    any_length: bool = False,
    windowed: bool = False,
    check_cancelled: Callable[[], None] = never_cancelled,
) -> Encoding:
    """Tokenises a prompt and its choices. One that is too long gets no spans, unless it will be cut into windows."""
    bare = tokenizer.bare_tokens(prompt, choices, any_length, options, with_spans, check_cancelled)
    tokens = tokenizer.in_context(prompt, bare, choices, bos, check_cancelled)
    spans: Spans = {}
    if with_spans and (windowed or not tokenizer.too_long(tokens)):
        spans = find_spans(tokenizer, prompt, bare, options, bos, len(tokens.context))
    return Encoding(tokens, spans, from_text=not prompt.token_ids)


def checked_encoding(tokenizer: Tokenizer, encoding: Encoding, choices: Sequence[Choice], bos: bool) -> Encoding:
    """Returns a caller's encoding as it is to be run, if the model can take it and it has tokens for each choice.

    Under `bos` it may gain a start token: the caller need not have known that a steer's SAE wants one.
    """
    context, endings = encoding.tokens
    tokenizer.check_ids(encoding.tokens)
    if len(endings) != len(choices):
        raise SteerlineError(
            f"its encoding has tokens for {len(endings)} choices, and it has {len(choices)}; tokenise it with those"
        )
    check_distinct(choices, endings)
    for name, span in encoding.spans.items():
        if span and not 0 <= span.start < span.stop <= len(context):
            raise SteerlineError(f"span {name!r} of its encoding is not within its {len(context)} tokens")
    lead = tokenizer.start_for(context) if bos and encoding.from_text else ()
    if not lead:
        return encoding
    spans = {name: range(span.start + len(lead), span.stop + len(lead)) for name, span in encoding.spans.items()}
    return Encoding(PromptTokens(lead + context, endings), spans, from_text=True)
