"""From a request for a completion or a chat to its choices and its reply, with every check made."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from steerline_data.generating import Sampling
from steerline_data.prompt import Prompt
from steerline_data.specs import GenerateSpec
from steerline_server.calls.common import Backend, Request
from steerline_server.calls.prompts import CheckedPrompt, check_prompts
from steerline_server.tokenization.reply_parser import ReplyParser
from steerline_server.tokenization.response_templates import TOOL_CALLS
from steerline_server.tokenization.text_offsets import PromptText, text_as_given, text_of_ids
from steerline_server.tokenization.tokens import Tokenizer
from steerline_server.transport.http.bodies import Chat, Completion, Generating
from steerline_server.transport.http.chat_choice import ChatChoice
from steerline_server.transport.http.chat_prompts import chat_prompt
from steerline_server.transport.http.choices import Choices
from steerline_server.transport.http.completion_choice import CompletionChoice
from steerline_server.transport.http.errors import BadField
from steerline_server.transport.http.logprobs import Logprobs
from steerline_server.transport.http.prompts import completion_prompts
from steerline_server.transport.http.replies import CHAT, COMPLETION, Reply
from steerline_server.transport.http.steering import Models


@dataclass(frozen=True)
class CheckedRequest:
    body: Generating
    rows: Sequence[CheckedPrompt]
    choices: Choices
    reply: Reply


def checked_completion(backend: Backend, models: Models, body: Completion, ended: threading.Event) -> CheckedRequest:
    spec, request = _steered_request(backend, models, body, ended)
    rows = _rows(backend, spec, request, completion_prompts(backend, request, body, spec.bos), body)
    choices = Choices(backend, request, rows, body)
    logprobs = Logprobs(backend.tokenizer, body)
    writers = []
    for given, row in zip(body.prompts, rows, strict=True):
        request.check_cancelled()
        echo = _echo(backend.tokenizer, given, row) if body.echo else None
        writers += [CompletionChoice(body, logprobs, row.context, echo) for _ in range(body.n)]
    prompt_tokens = sum(len(row.context) for row in rows)
    return CheckedRequest(body, rows, choices, Reply(COMPLETION, models.named(body.model), writers, prompt_tokens))


def checked_chat(backend: Backend, models: Models, body: Chat, ended: threading.Event) -> CheckedRequest:
    tokenizer = backend.tokenizer
    spec, request = _steered_request(backend, models, body, ended)
    backend.limits.check("streams", body.n, "choices", "lower n")
    if body.top_logprobs and not body.logprobs:
        raise BadField("top_logprobs needs logprobs to be true", "top_logprobs")
    chat = chat_prompt(tokenizer.chat, body)
    tools = _callable_tools(tokenizer, body)
    [row] = _rows(backend, spec, request, [chat.tokenised(tokenizer, spec.bos)], body)
    choices = Choices(backend, request, [row], body)
    logprobs = Logprobs(tokenizer, body)
    template = tokenizer.response_template
    prompt_text = tokenizer.chat.render(chat.prompt, chat.options) if template else ""
    writers = []
    for _ in range(body.n):
        request.check_cancelled()
        parser = ReplyParser(tokenizer, template, prompt_text, tools, logprobs.bytes_in_text) if template else None
        writers.append(ChatChoice(body, logprobs, row.context, parser))
    return CheckedRequest(body, [row], choices, Reply(CHAT, models.named(body.model), writers, len(row.context)))


def _steered_request(
    backend: Backend, models: Models, body: Generating, ended: threading.Event
) -> tuple[GenerateSpec, Request]:
    """Returns the spec, whose sampling `Choices` sets for each prompt, and the request without prompts yet."""
    if body.stream and body.prompt_logprobs is not None:
        raise BadField("a stream has no place for prompt_logprobs; leave one of the two out", "prompt_logprobs")
    steers, resolver = models.steering(backend, body)
    return GenerateSpec(Sampling(), steers, bos=resolver.wants_bos(steers)), Request((), (), resolver, ended)


def _rows(
    backend: Backend, spec: GenerateSpec, request: Request, prompts: Sequence[Prompt], body: Generating
) -> list[CheckedPrompt]:
    with_prompts = replace(request, prompts=prompts, rows=range(len(prompts)))
    return check_prompts(backend, spec, with_prompts, continued=body.token_limit not in (0, 1))


def _echo(tokenizer: Tokenizer, given: str | Sequence[int], row: CheckedPrompt) -> PromptText:
    if isinstance(given, str):
        return text_as_given(tokenizer, given, row.context)
    return text_of_ids(tokenizer, row.context)


def _callable_tools(tokenizer: Tokenizer, body: Chat) -> list[dict[str, object]]:
    """Returns the tools whose calls are to be taken out of the reply."""
    if not body.tools or body.tool_choice == "none":
        return []
    template = tokenizer.response_template
    if not template or TOOL_CALLS not in template["fields"]:
        raise BadField(
            "transformers cannot parse this model's tool calls; set tool_choice to 'none', which shows it the tools "
            "and leaves its calls in the content, or serve a copy whose tokenizer_config.json has a response_template "
            "with tool_calls",
            "tools",
        )
    return [tool.for_the_template() for tool in body.tools]
