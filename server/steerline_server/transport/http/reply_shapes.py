"""The JSON of replies: OpenAI's shapes, with the fields that vLLM adds to them, and those of monitors."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from steerline_data.generating import Token


class PromptLogprobJson(TypedDict):
    logprob: float | None
    rank: int | None  # from 1; None for a prompt's token that is not among the likeliest that were read
    decoded_token: str


PromptLogprobsJson = list[dict[str, PromptLogprobJson] | None]  # for each position, by token id; None for the first


class PromptFieldsJson(TypedDict, total=False):
    """What is said of a prompt: in a completion's choice, or beside a chat's choices."""

    prompt_token_ids: Sequence[int]
    prompt_logprobs: PromptLogprobsJson


def add_prompt_fields(choice_or_reply: PromptFieldsJson, fields: PromptFieldsJson) -> None:
    """Updates a dict that has more keys than these, which mypy allows only through their common base."""
    choice_or_reply.update(fields)


class MonitorFieldsJson(TypedDict, total=False):
    """What a choice has if its request has monitors."""

    readings: list[list[float]]  # [tokens, monitors], where the last token may be one that was withheld
    monitor: int | None  # the index of the monitor that tripped


def finish_reason_of(token: Token) -> str | None:
    """Returns OpenAI's word for the token's."""
    return "content_filter" if token.finish_reason == "monitor" else token.finish_reason


class CompletionLogprobsJson(TypedDict):
    """Each list has an entry for each token. The first token of an echo has no logprobs."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoiceJson(PromptFieldsJson, MonitorFieldsJson):
    index: int
    text: str
    finish_reason: str | None
    logprobs: CompletionLogprobsJson | None
    token_ids: NotRequired[list[int]]


class ChatTokenJson(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]
    top_logprobs: NotRequired[list["ChatTokenJson"]]  # of a generated token, and not of those in this list


class ChatLogprobsJson(TypedDict):
    content: list[ChatTokenJson]


class FunctionCallJson(TypedDict):
    name: str
    arguments: str  # a JSON object


class ToolCallJson(TypedDict):
    id: str
    type: str
    function: FunctionCallJson
    index: NotRequired[int]  # in a stream


class ChatMessageJson(TypedDict, total=False):
    role: str
    content: str | None
    reasoning: str
    reasoning_content: str  # vLLM's earlier name for `reasoning`, which many clients still read
    tool_calls: list[ToolCallJson]


class ChatChoiceJson(MonitorFieldsJson):
    index: int
    message: NotRequired[ChatMessageJson]  # in a whole reply
    delta: NotRequired[ChatMessageJson]  # in a stream
    logprobs: ChatLogprobsJson | None
    finish_reason: str | None
    token_ids: NotRequired[list[int]]


ChoiceJson = CompletionChoiceJson | ChatChoiceJson


class UsageJson(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ReplyJson(PromptFieldsJson):
    """A whole reply, or a chunk of a stream."""

    id: str
    created: int
    model: str
    object: str
    choices: list[ChoiceJson]
    usage: NotRequired[UsageJson]


class ModelJson(TypedDict):
    id: str
    object: str
    created: int
    owned_by: str
    root: str  # the served model, of which `id` may be a preset
    max_model_len: int
    monitors: list[dict[str, object]]  # the preset's, in the order of a token's readings


class TokenizedJson(TypedDict):
    count: int
    max_model_len: int
    tokens: Sequence[int]
    token_strs: list[str] | None


class ErrorDetailsJson(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorJson(TypedDict):
    error: ErrorDetailsJson
