"""From a chat's messages, tools and reasoning effort to token ids, as `vllm serve` makes them."""

from dataclasses import dataclass, replace

from pydantic import JsonValue

from steerline_data.errors import SteerlineError, error_context
from steerline_data.json_values import json_copy
from steerline_data.prompt import Message, Prompt, message_text
from steerline_server.tokenization.chat import THINKING_SWITCHES, ChatTemplate, Options, TemplateDefaults
from steerline_server.tokenization.encoding import EncodedPrompt, encode_prompt
from steerline_server.tokenization.reply_parser import REASONING_FIELDS
from steerline_server.tokenization.tokens import Tokenizer
from steerline_server.transport.http.bodies import ConversationBody, load_json
from steerline_server.transport.http.errors import BadField


@dataclass(frozen=True)
class ChatPrompt:
    """A chat, and the arguments that its template gets."""

    prompt: Prompt
    options: Options

    def tokenised(self, tokenizer: Tokenizer, bos: bool) -> EncodedPrompt:
        """Returns the chat's tokens. A message that is being continued is their reply."""
        encoding = encode_prompt(tokenizer, self.prompt, self.options, bos=bos, with_spans=bool(self.prompt.prefill))
        return EncodedPrompt(encoding, id=None, choices=(), values=(), steers=(), source=None)


def chat_prompt(template: ChatTemplate, body: ConversationBody) -> ChatPrompt:
    """Returns the body's chat. With `continue_final_message`, the assistant's last message becomes the prefill."""
    messages = []
    for index, given in enumerate(body.messages):
        with error_context(f"message {index}"):
            messages.append(_for_the_template(given))
    prompt = Prompt(messages=messages)
    if body.add_generation_prompt == body.continue_final_message:
        raise SteerlineError("give just one of add_generation_prompt and continue_final_message as true")
    *earlier_messages, last_message = prompt.messages
    ends_with_assistant = last_message["role"] == "assistant"
    if body.continue_final_message != ends_with_assistant:
        raise SteerlineError(
            "the messages must end with the user's or a tool's turn or, with continue_final_message, "
            "with the assistant's"
        )
    if body.continue_final_message:
        if "tool_calls" in last_message:
            raise SteerlineError("a message with tool_calls cannot be continued; follow it with the tools' results")
        prompt = replace(prompt, messages=earlier_messages, prefill=message_text(last_message))
    options = _template_options(template, body)
    template.check_writes_tool_calls(prompt.messages, options)
    return ChatPrompt(prompt, options)


def _for_the_template(given: Message) -> Message:
    """Returns one of OpenAI's messages in the form that chat templates take."""
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") != "assistant":
        return message
    reasoning = next((message[name] for name in REASONING_FIELDS if name in message), None)
    if reasoning is not None:
        message |= dict.fromkeys(REASONING_FIELDS, reasoning)  # each family's template reads another of these
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise SteerlineError("its tool_calls must be a list")
    if calls:
        message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    if calls or reasoning is not None:
        message.setdefault("content", "")
    return message


def _with_parsed_arguments(call: JsonValue) -> JsonValue:
    """Returns the call with its arguments as an object. Clients send a JSON string, which a template would quote."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise SteerlineError('a tool call must be {"id": ..., "function": {"name": ..., "arguments": ...}}')
    arguments: JsonValue = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = load_json(arguments)
        except (ValueError, RecursionError) as error:
            raise SteerlineError(f"a tool call's arguments are not valid JSON ({error})") from None
    if not isinstance(arguments, dict):
        raise SteerlineError(f"a tool call's arguments must be a JSON object, not {arguments!r:.60}")
    return {**call, "function": {**function, "arguments": arguments}}


def _template_options(template: ChatTemplate, body: ConversationBody) -> Options:
    """Returns the template's arguments. Thinking is as the template has it, unless the request says otherwise."""
    options = TemplateDefaults(json_copy(body.chat_template_kwargs))
    for name in ("tools", "reasoning_effort"):
        if getattr(body, name) and name in options:
            raise BadField(f"{name} is in chat_template_kwargs too; give it in one place", name)
    if body.tools:
        options["tools"] = json_copy([tool.for_the_template() for tool in body.tools])
        if not template.reads("tools", options):
            raise BadField(
                "this model's chat template has no place for tools; describe them in a message, as Inspect does with "
                "-M emulate_tools=true, or serve a model that was trained to call them",
                "tools",
            )
    if body.reasoning_effort:
        if template.reads("reasoning_effort", options):
            options["reasoning_effort"] = body.reasoning_effort
        if options.keys().isdisjoint(THINKING_SWITCHES):
            thinks = body.reasoning_effort != "none"
            options.update(dict.fromkeys(THINKING_SWITCHES, thinks))
    for switch in THINKING_SWITCHES:
        # Clients send such a switch to every model, and one without it has no thinking to switch.
        if not template.reads(switch, options):
            options.pop(switch, None)
    with error_context("chat_template_kwargs"):
        template.check_options(options)
    return options
