"""From messages to text, by the model's chat template."""

import inspect
import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property, partial
from typing import Any

import jinja2
import jinja2.meta
import jinja2.nodes

from steerline_data.errors import SteerlineError
from steerline_data.prompt import Message, Prompt, message_text
from steerline_server.tokenization.special_tokens import MARK, SpecialTokens

Options = Mapping[str, Any]  # the template's own arguments, such as `tools`
# For templates that print the date, so that a prompt is the same when a dump resumes tomorrow.
_TODAY = datetime(2024, 7, 26)
THINKING_SWITCHES = ("enable_thinking", "thinking")
_STANDARD_OPTIONS = {"tools", "documents"}  # which apply_chat_template has arguments for
_SET_BY_THE_SERVER = {"messages", "conversations", "strftime_now", "raise_exception"}
# Put into a copy of a chat, to see what the template does with each text.
_TRACER = f"#{secrets.randbits(64)}."


class TemplateDefaults(dict[str, Any]):
    """Options under which thinking is as the template has it, and is not switched off."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, stop_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self._tokenizer, {*self._stop_tokens, *self._turn_markers()})

    def check_options(self, options: Options) -> None:
        if not options:
            return
        read = _variables(self.source(options))
        arguments = set(inspect.signature(self._tokenizer.apply_chat_template).parameters) - _STANDARD_OPTIONS
        reserved = {*arguments, *_SET_BY_THE_SERVER, *self._tokenizer.special_tokens_map}
        for name in options:
            if name in reserved:
                raise SteerlineError(f"{name!r} is set by the server; leave it out")
            if name not in read:
                others = ", ".join(sorted(read - reserved)) or "no options"
                raise SteerlineError(f"the model's chat template does not read {name!r:.60}; it reads {others}")

    def reads(self, name: str, options: Options) -> bool:
        """Whether the template that these options choose has an argument of this name."""
        return name in _variables(self.source(options))

    def check_writes_tool_calls(self, messages: Sequence[Message], options: Options) -> None:
        """Refuses a chat in which the model would see a tool's result, and not the call that it answers."""
        traced = []
        owners = {}  # the index of the message that each traced name is in
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or "tool_calls" not in message:
                traced.append(message)
                continue
            calls = []
            for number, call in enumerate(message["tool_calls"]):
                name = _traced("", f"{index}.{number}")
                owners[name] = index
                calls.append({**call, "function": {**call["function"], "name": name}})
            traced.append({**message, "tool_calls": calls})
        if not owners:
            return
        apply = partial(self.apply, options=options, opens_answer=True)
        written = set(re.findall(f"(?:{re.escape(_TRACER)}[^#]+#){{2}}", apply(_join_unread_parts(traced, apply))))
        for name, index in owners.items():
            if name not in written:
                raise SteerlineError(
                    f"the model's chat template leaves out a tool call of message {index}; take it out of tool_calls, "
                    "and write it in the message's content as the model does"
                )

    def render(self, prompt: Prompt, options: Options) -> str:
        """The chat and its prefill. Where a message spells a special token, the text is for `special_tokens.encode`."""
        switch = next((name for name in THINKING_SWITCHES if self.reads(name, options)), None)
        if switch and options.keys().isdisjoint(THINKING_SWITCHES) and not isinstance(options, TemplateDefaults):
            options = {switch: False, **options}
        apply = partial(self.apply, opens_answer=opens_answer(prompt))
        messages = _join_unread_parts(prompt.messages, partial(apply, options=options))
        text = apply(messages, options)
        if dropped := _unread(messages, partial(apply, options=options)):
            raise SteerlineError(
                f"the model's chat template leaves out message {dropped[0]}, whose role is "
                f"{messages[dropped[0]]['role']!r:.40}; give it a role that the template takes there, or remove it"
            )
        return self._escaped(text, messages, options, apply) + prompt.prefill

    def _escaped(
        self,
        text: str,
        messages: Sequence[Message],
        options: Options,
        apply: Callable[[Sequence[Message], Options], str],
    ) -> str:
        """`text`, with the special tokens that came from the messages or the options marked."""
        escape, spelled_in = self.special_tokens.escape, self.special_tokens.spelled_in
        escaped_options = escape(options)
        if escape(messages) == messages and escaped_options == options:
            return text

        def escaped(sparing: Collection[str]) -> str:
            turns = [escape(turn, sparing if turn["role"] == "assistant" else ()) for turn in messages]
            return apply(turns, escaped_options)

        marked = escaped(sparing=())
        if marked.replace(MARK, "") != text:
            # The template looks for some of these tokens in the assistant's turns, as it does to cut reasoning.
            answers = json.dumps([turn for turn in messages if turn["role"] == "assistant"], ensure_ascii=False)
            spelled = set(spelled_in(answers))
            marked = escaped({name for name in spelled if escaped(spelled - {name}).replace(MARK, "") != text})
        if marked.replace(MARK, "") != text:
            raise SteerlineError(
                "the model's chat template acts on a special token that a message spells, so that it cannot stay text; "
                "remove it, or send the templated chat as text"
            )
        return text if spelled_in(marked) == spelled_in(text) else marked

    def apply(self, messages: Sequence[Message], options: Options, opens_answer: bool) -> str:
        """The template's own text, with no defaults and no checks."""
        template = _with_fixed_date(self.source(options))
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                list(messages), chat_template=template, tokenize=False, add_generation_prompt=opens_answer, **options
            )
        except Exception as error:  # a template is a program, which fails on unforeseen input in any of Python's ways
            null = [index for index, message in enumerate(messages) if message.get("content") is None]
            hint = f"; message {null[0]} has no content, and this template may not take tool calls" if null else ""
            raise SteerlineError(f"the model's chat template refuses these messages: {error}{hint}") from None
        return rendered

    def source(self, options: Options) -> str:
        """Returns the template's Jinja. A model may have one for chats with tools, and another for the rest."""
        if not self._tokenizer.chat_template:
            raise SteerlineError("this model has no chat template; send text, or use an instruction-tuned model")
        try:
            return str(self._tokenizer.get_chat_template(tools=options.get("tools")))
        except ValueError:
            raise SteerlineError("this model has several chat templates, and no default one; send text") from None

    def _turn_markers(self) -> list[int]:
        """The added tokens that hand the turn over. DeepSeek's, for one, are not marked special."""
        chat = [{"role": role, "content": _TRACER} for role in ("user", "assistant", "user")]
        tags = {id: token.content for id, token in self._tokenizer.added_tokens_decoder.items()}
        with suppress(SteerlineError, ValueError):  # the template does not take this chat, or does not write it all
            _, to_assistant, to_user, _ = self.apply(chat, {}, opens_answer=False).split(_TRACER)
            first, second = (
                [id for id in ids if re.fullmatch(r"[<\[].+[>\]]", tags.get(id, ""))]
                for ids in self._tokenizer([to_assistant, to_user], add_special_tokens=False)["input_ids"]
            )
            return first[:1] + second  # what follows the first may be the assistant's own, such as <think>
        return []


def opens_answer(prompt: Prompt) -> bool:
    """Whether the chat goes on into a turn of the assistant's that is not yet closed."""
    return bool(prompt.prefill) or prompt.messages[-1]["role"] != "assistant"


@cache
def _with_fixed_date(template: str) -> str:
    """Shadows `strftime_now` with a macro, since transformers passes no function of ours on to a template."""
    if "strftime_now" not in template:
        return template
    fields = {f"%{letter}": _TODAY.strftime(f"%{letter}") for letter in "aAbBcdDeFHIjmMpSTUwWxXyYzZ"}
    fields |= {f"%-{letter}": str(int(fields[f"%{letter}"])) for letter in "deHIjmMS"}
    filters = "".join(f" | replace({field!r}, {text!r})" for field, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


@cache
def _variables(template: str) -> frozenset[str]:
    """The names that a template reads from its caller."""
    plain_jinja = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)  # a tag that transformers adds
    try:
        parsed = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain_jinja)
        undeclared = jinja2.meta.find_undeclared_variables(parsed)
    except jinja2.TemplateError as error:
        raise SteerlineError(f"the model's chat template is not valid Jinja: {error}") from None
    # Jinja also counts the template's own variables, where they are set under an `if`. Those are set before they are
    # read, and never asked for a default.
    names = sorted(parsed.find_all(jinja2.nodes.Name), key=lambda name: (name.lineno, name.ctx == "store"))
    own = {name for name, use in {name.name: name.ctx for name in reversed(names)}.items() if use == "store"}
    for check in parsed.find_all((jinja2.nodes.Test, jinja2.nodes.Filter)):
        if check.name in ("defined", "undefined", "default", "d") and isinstance(check.node, jinja2.nodes.Name):
            own.discard(check.node.name)
    return frozenset(undeclared - (own - _STANDARD_OPTIONS))


def _join_unread_parts(messages: Sequence[Message], apply: Callable[[Sequence[Message]], str]) -> list[Message]:
    """A template that takes only strings may fail on a list of parts, drop it, or print it as Python does."""
    in_parts = {index for index, message in enumerate(messages) if isinstance(message.get("content"), list)}
    if in_parts:
        with suppress(SteerlineError):
            in_parts &= {*_unread(messages, apply), *(index for index in in_parts if not messages[index]["content"])}
    return [
        {**turn, "content": message_text(turn)} if index in in_parts else turn for index, turn in enumerate(messages)
    ]


def _unread(messages: Sequence[Message], apply: Callable[[Sequence[Message]], str]) -> list[int]:
    """The messages whose text the template does not write.

    A tracer goes on both ends of each text, and either will do, since a template may cut reasoning from it.
    """
    traced, wanted = [], {}
    for index, message in enumerate(messages):
        content = message.get("content")
        if isinstance(content, list):
            wanted[index] = {f"{index}.{at}" for at in range(len(content))}
            content = [
                {**part, "text": _traced(part["text"], f"{index}.{at}"), "unread": _traced("", f"{index}.whole")}
                for at, part in enumerate(content)
            ]
        elif message["role"] != "assistant" or not message.get("tool_calls"):  # which may stand in for the content
            wanted[index] = {f"{index}"}
            content = _traced(content or "", f"{index}")
        traced.append({**message, "content": content} if index in wanted else message)
    written = set(re.findall(f"{re.escape(_TRACER)}([^#]+)#", apply(traced)))
    return [index for index, names in wanted.items() if not names <= written or f"{index}.whole" in written]


def _traced(text: str, name: str) -> str:
    return f"{_TRACER}{name}#{text}{_TRACER}{name}#"
