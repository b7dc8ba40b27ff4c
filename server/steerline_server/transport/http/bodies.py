"""The bodies of requests. A field that could change the result is implemented, or refused unless it is neutral."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Literal, TypeVar, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    StrictInt,
    StrictStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from steerline_data.errors import SteerlineError
from steerline_data.generating import MAX_LOGPROBS
from steerline_server.transport.http.errors import BadField

BodyT = TypeVar("BodyT", bound="Body")
_DEFAULT_COMPLETION_TOKENS = 16  # as in OpenAI's API
# Fields that only label a request, and are ignored.
_LABELS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
}
# The values, besides null, at which a field that is not implemented changes nothing.
_NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "logit_bias": [{}],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "include_reasoning": [True],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "use_beam_search": [False],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "echo": [False],
}
_Logprobs = Annotated[StrictInt, Field(ge=0, le=MAX_LOGPROBS)]
_Count = Annotated[StrictInt, Field(ge=0, lt=2**31)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_what_changes_nothing(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        return {name: value for name, value in given.items() if not cls._changes_nothing(name, value)}

    @classmethod
    def _changes_nothing(cls, name: str, value: object) -> bool:
        if value is None or name in _LABELS:
            return True
        return name not in cls.model_fields and value in _NEUTRAL.get(name, ())


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # asks for padding, which clients discard; we send none


class GeneratingBody(Body):
    """What a completion and a chat share. A sampling field that is left out takes the checkpoint's default."""

    max_tokens: _Count | None = None
    n: Annotated[StrictInt, Field(ge=1, lt=2**31)] = 1
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: str | list[str] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: _Logprobs | None = None
    vllm_xargs: dict[str, object] = {}

    @property
    @abstractmethod
    def token_limit(self) -> int | None:
        """Returns the most tokens that a choice may generate, or None for the rest of the context."""

    @property
    @abstractmethod
    def top_count(self) -> int | None:
        """Returns how many of the likeliest tokens are listed beside each token, or None for no logprobs at all."""

    @property
    def echoes(self) -> bool:
        return False

    @property
    def returns_prompt(self) -> bool:
        """Returns whether the reply has the prompt's own tokens."""
        return self.echoes or self.prompt_logprobs is not None

    @property
    def prompt_top_count(self) -> int | None:
        """Returns how many of the likeliest tokens are read at each position of the prompt; None for no scoring."""
        counts = []
        if self.echoes and self.top_count is not None:
            counts.append(self.top_count)
        if self.prompt_logprobs is not None:
            counts.append(max(self.prompt_logprobs, 1))  # to tell whether a token has rank 1
        return max(counts, default=None)

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_top_count is not None


class CompletionBody(GeneratingBody):
    prompt: StrictStr | list[StrictInt] | list[StrictStr] | list[list[StrictInt]]
    echo: bool = False
    logprobs: _Logprobs | None = None
    add_special_tokens: bool = True

    @cached_property
    def prompts(self) -> Sequence[str | list[int]]:
        """Returns the texts or lists of token ids, of which `prompt` may be one or several."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        if not self.prompt or isinstance(self.prompt[0], int):
            return [cast(list[int], self.prompt)]  # pydantic has checked that the rest are like the first
        return self.prompt

    @property
    def token_limit(self) -> int:
        return _DEFAULT_COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class Function(BaseModel):
    """A tool's function. The fields are in vLLM's order, since a template writes them out as they are."""

    name: StrictStr
    description: str | None = None
    parameters: dict[str, object] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    def for_the_template(self) -> dict[str, object]:
        """Returns what vLLM gives a chat template for this tool."""
        fields = {"name", "description", "parameters"}
        if self.function.strict is not None:
            fields.add("strict")
        return {"type": self.type, "function": self.function.model_dump(include=fields)}


class ConversationBody(Body):
    """What goes to the chat template."""

    messages: list[dict[str, object]]
    tools: list[Tool] = []
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, object] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class ChatBody(GeneratingBody, ConversationBody):
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Logprobs = 0
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _not_forced(cls, given: object) -> object:
        if given not in ("auto", "none"):
            raise PydanticCustomError(
                "forced_tool_choice",
                "{given} is not supported, since Steerline does not constrain what the model writes; use 'auto' or "
                "'none', and ask for the call in a message",
                {"given": f"{given!r:.200}"},
            )
        return given

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TokenizeBody(ConversationBody):
    prompt: StrictStr | None = None
    messages: list[dict[str, object]] = []
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[_Count]


def parse(kind: type[BodyT], data: bytes) -> BodyT:
    """Returns the body, or raises an error that names its first bad field."""
    try:
        given = load_json(data)
    except (ValueError, RecursionError) as error:
        raise SteerlineError(f"the body is not valid JSON ({error})") from None
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _bad_field(error.errors(include_input=False)[0]) from None


def load_json(text: str | bytes) -> JsonValue:
    """Returns the JSON's value. Raises ValueError too if an escape spells half of a surrogate pair."""
    value: JsonValue = json.loads(text)
    json.dumps(value, ensure_ascii=False).encode()
    return value


def _bad_field(error: ErrorDetails) -> BadField:
    field = str(error["loc"][0]) if error["loc"] else None
    path = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return BadField(f"{path!r:.80} is not supported, and could change the result; leave it out", field)
    subject = path if field == "tools" else field  # another field's path would name the members of its type
    problem = error["msg"][0].lower() + error["msg"][1:]
    return BadField(f"{subject or 'the body'}: {problem}", field)
