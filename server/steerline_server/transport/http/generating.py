"""From a request for a completion or a chat to its choices and its reply, with every check made."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from steerline_data.generating import Monitor, Sampling
from steerline_data.specs import GenerateSpec
from steerline_server.calls.common import AnyPrompt, Backend, Request
from steerline_server.calls.prompts import CheckedPrompt, check_prompts
from steerline_server.tokenization.reply_parser import ReplyParser
from steerline_server.tokenization.response_templates import TOOL_CALLS
from steerline_server.tokenization.text_offsets import PromptText, text_as_given, text_of_ids
from steerline_server.tokenization.tokens import Tokenizer
from steerline_server.transport.http.bodies import ChatBody, CompletionBody, GeneratingBody
from steerline_server.transport.http.chat_choice import ChatChoice
from steerline_server.transport.http.chat_prompts import chat_prompt
from steerline_server.transport.http.choices import ChoiceStreams
from steerline_server.transport.http.completion_choice import CompletionChoice
from steerline_server.transport.http.errors import BadField
from steerline_server.transport.http.logprobs import LogprobsWriter
from steerline_server.transport.http.prompts import completion_prompts
from steerline_server.transport.http.replies import CHAT, COMPLETION, Reply
from steerline_server.transport.http.steering import Models, Steering


@dataclass(frozen=True)
class CheckedRequest:
    body: GeneratingBody
    prompts: Sequence[CheckedPrompt]
    monitors: Sequence[Monitor]
    choices: ChoiceStreams
    reply: Reply


def checked_completion(
    backend: Backend, models: Models, body: CompletionBody, ended: threading.Event
) -> CheckedRequest:
    steering = models.steering(backend, body)
    spec, request = _steered_request(steering, body, ended)
    tokenised = completion_prompts(backend, request, body, spec.bos)
    prompts = _checked_prompts(backend, spec, request, tokenised, body)
    choices = ChoiceStreams(backend, prompts, steering.monitors, body)
    logprobs = LogprobsWriter(backend.tokenizer, body)
    writers = []
    for given, prompt in zip(body.prompts, prompts, strict=True):
        request.check_cancelled()
        echo = _echo(backend.tokenizer, given, prompt) if body.echo else None
        writers += [CompletionChoice(body, logprobs, prompt.context, echo) for _ in range(body.n)]
    prompt_tokens = sum(len(prompt.context) for prompt in prompts)
    reply = Reply(COMPLETION, models.named(body.model), writers, prompt_tokens, monitored=bool(spec.monitors))
    return CheckedRequest(body, prompts, spec.monitors, choices, reply)


def checked_chat(backend: Backend, models: Models, body: ChatBody, ended: threading.Event) -> CheckedRequest:
    tokenizer = backend.tokenizer
    steering = models.steering(backend, body)
    spec, request = _steered_request(steering, body, ended)
    backend.limits.check("streams", body.n, "choices", "lower n")
    if body.top_logprobs and not body.logprobs:
        raise BadField("top_logprobs needs logprobs to be true", "top_logprobs")
    chat = chat_prompt(tokenizer.chat, body)
    tools = _callable_tools(tokenizer, body)
    [prompt] = _checked_prompts(backend, spec, request, [chat.tokenised(tokenizer, spec.bos)], body)
    choices = ChoiceStreams(backend, [prompt], steering.monitors, body)
    logprobs = LogprobsWriter(tokenizer, body)
    template = tokenizer.response_template
    prompt_text = tokenizer.chat.render(chat.prompt, chat.options) if template else ""
    writers = []
    for _ in range(body.n):
        request.check_cancelled()
        parser = ReplyParser(tokenizer, template, prompt_text, tools, logprobs.bytes_in_text) if template else None
        writers.append(ChatChoice(body, logprobs, prompt.context, parser))
    reply = Reply(CHAT, models.named(body.model), writers, len(prompt.context), monitored=bool(spec.monitors))
    return CheckedRequest(body, [prompt], spec.monitors, choices, reply)


def _steered_request(steering: Steering, body: GeneratingBody, ended: threading.Event) -> tuple[GenerateSpec, Request]:
    """Returns the spec, whose sampling `ChoiceStreams` sets for each prompt, and the request without prompts yet."""
    if body.stream and body.prompt_logprobs is not None:
        raise BadField("a stream has no place for prompt_logprobs; leave one of the two out", "prompt_logprobs")
    monitors = steering.monitors.given
    bos = steering.resolver.wants_bos([*steering.steers, *monitors])
    spec = GenerateSpec(Sampling(), steering.steers, monitors, bos=bos)
    request = Request((), (), steering.resolver, ended)
    return spec, request


def _checked_prompts(
    backend: Backend, spec: GenerateSpec, request: Request, prompts: Sequence[AnyPrompt], body: GeneratingBody
) -> list[CheckedPrompt]:
    with_prompts = replace(request, prompts=prompts, rows=range(len(prompts)))
    continued = body.token_limit is None or body.token_limit > 1  # whether any generated token is run in its turn
    return check_prompts(backend, spec, with_prompts, continued=continued)


def _echo(tokenizer: Tokenizer, given: str | Sequence[int], prompt: CheckedPrompt) -> PromptText:
    if isinstance(given, str):
        return text_as_given(tokenizer, given, prompt.context)
    return text_of_ids(tokenizer, prompt.context)


def _callable_tools(tokenizer: Tokenizer, body: ChatBody) -> list[dict[str, object]]:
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
