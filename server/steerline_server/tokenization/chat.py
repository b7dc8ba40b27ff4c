"""From messages to text, by the model's chat template."""

import inspect
import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Message, Prompt
from steerline_server.tokenization import message_tracing
from steerline_server.tokenization.special_tokens import MARK, SpecialTokens
from steerline_server.tokenization.template_source import STANDARD_OPTIONS, arguments_of, with_fixed_date

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Options = Mapping[str, object]  # the template's own arguments, such as `tools`
THINKING_SWITCHES = ("enable_thinking", "thinking")
_SET_BY_THE_SERVER = {"messages", "conversations", "strftime_now", "raise_exception"}
_TAG = re.compile(r"[<\[].+[>\]]")  # such as <|User|> or [INST]


class TemplateDefaults(dict[str, object]):
    """Options under which thinking is as the template has it, and is not switched off."""


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self._tokenizer, {*self._stop_tokens, *self._turn_markers()})

    def check_options(self, options: Options) -> None:
        """Refuses an option that the template would ignore, or that the server sets."""
        if not options:
            return
        arguments = arguments_of(self.source(options))
        parameters = set(inspect.signature(self._tokenizer.apply_chat_template).parameters) - STANDARD_OPTIONS
        reserved = {*parameters, *_SET_BY_THE_SERVER, *self._tokenizer.special_tokens_map}
        for name in options:
            if name in reserved:
                raise SteerlineError(f"{name!r} is set by the server; leave it out")
            if name not in arguments:
                others = ", ".join(sorted(arguments - reserved)) or "no options"
                raise SteerlineError(f"the model's chat template does not read {name!r:.60}; it reads {others}")

    def reads(self, name: str, options: Options) -> bool:
        """Returns whether the template that these options choose has an argument of this name."""
        return name in arguments_of(self.source(options))

    def check_writes_tool_calls(self, messages: Sequence[Message], options: Options) -> None:
        """Refuses a chat in which the model would see a tool's result, and not the call that it answers."""
        render = partial(self.apply, options=options, opens_answer=True)
        if dropped := message_tracing.messages_with_dropped_calls(messages, render):
            raise SteerlineError(
                f"the model's chat template leaves out a tool call of message {dropped[0]}; take it out of tool_calls, "
                "and write it in the message's content as the model does"
            )

    def render(self, prompt: Prompt, options: Options) -> str:
        """Returns the text of the chat and its prefill.

        Where a message spells a special token, the text holds a `MARK`, and is for `special_tokens.encode`.
        """
        options = self._with_thinking_off_by_default(options)
        opens = opens_answer(prompt)
        render = partial(self.apply, options=options, opens_answer=opens)
        messages = message_tracing.with_unreadable_parts_joined(prompt.messages, render)
        text = render(messages)
        if dropped := message_tracing.dropped_messages(messages, render):
            raise SteerlineError(
                f"the model's chat template leaves out message {dropped[0]}, whose role is "
                f"{messages[dropped[0]]['role']!r:.40}; give it a role that the template takes there, or remove it"
            )
        return self._with_marks(text, messages, options, opens) + prompt.prefill

    def apply(self, messages: Sequence[Message], options: Options, opens_answer: bool) -> str:
        """Returns the template's own text, with no defaults and no checks."""
        template = with_fixed_date(self.source(options))
        chat = [dict(message) for message in messages]
        keywords: Mapping[str, Any] = options  # whose types only the template knows
        try:
            text = self._tokenizer.apply_chat_template(
                chat, chat_template=template, tokenize=False, add_generation_prompt=opens_answer, **keywords
            )
        except Exception as error:  # a template is a program, which fails on unforeseen input in any of Python's ways
            problem = f"the model's chat template refuses these messages: {error}"
            if without_content := [index for index, message in enumerate(messages) if message.get("content") is None]:
                problem += f"; message {without_content[0]} has no content, and this template may not take tool calls"
            raise SteerlineError(problem) from None
        return str(text)

    @property
    def exists(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def source(self, options: Options) -> str:
        """Returns the template's Jinja. A model may have one for chats with tools, and another for the rest."""
        if not self.exists:
            raise SteerlineError("this model has no chat template; send text, or use an instruction-tuned model")
        tools: Any = options.get("tools")  # as the user gave them; `apply` refuses those of a wrong type
        try:
            return self._tokenizer.get_chat_template(tools=tools)
        except ValueError:
            raise SteerlineError("this model has several chat templates, and no default one; send text") from None

    def _with_thinking_off_by_default(self, options: Options) -> Options:
        if isinstance(options, TemplateDefaults) or not options.keys().isdisjoint(THINKING_SWITCHES):
            return options
        for switch in THINKING_SWITCHES:
            if self.reads(switch, options):
                return {switch: False, **options}
        return options

    def _with_marks(self, text: str, messages: Sequence[Message], options: Options, opens_answer: bool) -> str:
        """Returns the chat's `text`, with a mark in each special token that came from the messages or the options."""
        special = self.special_tokens
        escaped_options = special.escape(options)
        if escaped_options == options and all(special.escape(message) == message for message in messages):
            return text

        def render_marked(spared_in_answers: Collection[str]) -> str:
            escaped = [
                special.escape(message, spared_in_answers if message["role"] == "assistant" else ())
                for message in messages
            ]
            return self.apply(escaped, escaped_options, opens_answer)

        def differs_only_by_marks(marked: str) -> bool:
            return marked.replace(MARK, "") == text

        marked = render_marked(spared_in_answers=())
        if not differs_only_by_marks(marked):
            # The template looks for some of these tokens in the assistant's turns, as it does to cut reasoning.
            # Those are the ones that change the text when they alone are marked, and they are left whole.
            answers = [message for message in messages if message["role"] == "assistant"]
            spelled = set(special.spelled_in(json.dumps(answers, ensure_ascii=False)))
            looked_for = {name for name in spelled if not differs_only_by_marks(render_marked(spelled - {name}))}
            marked = render_marked(looked_for)
        if not differs_only_by_marks(marked):
            raise SteerlineError(
                "the model's chat template acts on a special token that a message spells, so that it cannot stay text; "
                "remove it, or send the templated chat as text"
            )
        if special.spelled_in(marked) == special.spelled_in(text):  # no mark has broken up a token
            return text
        return marked

    def _turn_markers(self) -> list[int]:
        """Returns the added tokens that hand the turn over. DeepSeek's, for one, are not marked special."""
        tracer = message_tracing.TRACER
        chat = [{"role": role, "content": tracer} for role in ("user", "assistant", "user")]
        try:
            _, to_assistant, to_user, _ = self.apply(chat, {}, opens_answer=False).split(tracer)
        except (SteerlineError, ValueError):  # the template does not take this chat, or does not write it all
            return []
        # What follows the first tag before an answer may be the assistant's own, such as <think>.
        return self._added_tags_in(to_assistant)[:1] + self._added_tags_in(to_user)

    def _added_tags_in(self, text: str) -> list[int]:
        added = self._tokenizer.added_tokens_decoder
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return [id for id in ids if id in added and _TAG.fullmatch(added[id].content)]


def opens_answer(prompt: Prompt) -> bool:
    """Returns whether the chat goes on into a turn of the assistant's that is not yet closed."""
    return bool(prompt.prefill) or prompt.messages[-1]["role"] != "assistant"
