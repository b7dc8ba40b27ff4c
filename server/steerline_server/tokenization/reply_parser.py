"""Taking a reply apart, token by token, into its reasoning, its content and its tool calls.

transformers finds the regions. A whole reply is the sum of the deltas of its stream, so the two cannot differ.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NotRequired, Protocol, TypedDict

from pydantic import BaseModel, JsonValue

from steerline_data.generating import Token
from steerline_server.tokenization import reply_regions
from steerline_server.tokenization.response_templates import PARSE_ERRORS, TOOL_CALLS, ResponseTemplate
from steerline_server.tokenization.text_offsets import TokenPlacer
from steerline_server.tokenization.tokens import Tokenizer

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # the names that templates and clients give it


class RegionEvent(TypedDict):
    """What transformers' parser reports: a region opens, has more text, or closes."""

    type: Literal["region_open", "region_chunk", "region_close"]
    field: str  # the region's name in the response template
    text: NotRequired[str]  # of a chunk
    value: NotRequired[JsonValue]  # of a region that closes: its content, parsed


class _RegionParser(Protocol):
    """transformers' `ResponseParser`, with the type of its events."""

    initial_events: list[RegionEvent]  # those of the prompt

    def feed(self, text: str) -> list[RegionEvent]: ...

    def finalize(self) -> tuple[object, list[RegionEvent]]:
        """Returns the whole message, and the last events."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


@dataclass
class Delta:
    """What one token adds to the reply."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class _Function(BaseModel):
    name: str
    arguments: dict[str, JsonValue]


class _ParsedCall(BaseModel):
    function: _Function


class ReplyParser:
    """Parses one generation. A tool call that is malformed or cut short is content, and so is all that follows it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ResponseTemplate,
        prompt: str,
        tools: Sequence[object],
        bytes_in_text: Callable[[int], bytes],
    ) -> None:
        """Starts after `prompt`, the templated chat, which may have begun the reply: with `<think>`, or a prefill.

        `tools` are those that the model may call. Without any, a call is content too.
        """
        self._takes_calls = bool(tools)
        self._tokenizer = tokenizer
        self._fields = template["fields"]
        self._bytes_in_text = bytes_in_text
        self._placer = TokenPlacer(bytes_in_text)
        self._text_length = 0
        self._special_names: set[str] = set()  # of the special tokens that the parser was given
        self._unread = ""  # what the parser was given, and has not yet returned as text or as a call
        self._in_call = False
        self._call_body = ""  # what the open call has so far inside its delimiters, with any part in the prompt
        self._trimmer = _Trimmer()

        def start(prefix: str) -> _RegionParser:
            parser: _RegionParser = tokenizer.pretrained.get_response_parser(dict(template), prefix=prefix, tools=tools)
            return parser

        try:
            self._parser = start(prompt)
            self._prompt_tail = _held_back(start(prompt))  # which the parser will return as if the model wrote it
        except PARSE_ERRORS:  # the prefill has a malformed call
            self._parser = start("")
            self._prompt_tail = ""
        for event in self._parser.initial_events:
            self._follow_prompt(event)
        # Once the parser is given up, all the rest of the reply is content.
        self._given_up = self._in_call and not self._takes_calls

    def add(self, token: Token) -> Delta:
        """Returns what the token adds to the reply."""
        delta = Delta()
        text = self._with_special_tokens(token)
        self._unread += text
        if not self._given_up:
            try:
                self._parse(text, token.finish_reason, delta)
            except PARSE_ERRORS:
                self._given_up = True
        if self._given_up:
            self._write("content", self._unread, delta)
            self._unread = ""
        if token.finish_reason:
            delta.content += self._trimmer.finish()
        return delta

    def _with_special_tokens(self, token: Token) -> str:
        """Returns the token's new text with the special tokens put back, since many delimiters are such tokens."""
        text_start = self._text_length
        self._text_length += len(token.text)
        pieces = []
        copied = 0  # characters of the token's text that are in `pieces`
        for placed in self._placer.add(token):
            id = placed.token.token_id
            if id is not None and not self._bytes_in_text(id):
                offset = max(placed.offset - text_start, copied)
                name = self._tokenizer.text(id)
                pieces += [token.text[copied:offset], name]
                copied = offset
                self._special_names.add(name)
        return "".join(pieces) + token.text[copied:]

    def _parse(self, text: str, finish_reason: str | None, delta: Delta) -> None:
        self._feed(text, delta)
        if not finish_reason or self._given_up:
            return
        if self._in_call:
            self._feed(" ", delta)  # the parser holds back a closing pattern until some character follows it
        # A call that is still open is whole only if the generation stopped, and its format would fail on a part of it.
        needs_closing = finish_reason != "stop" or reply_regions.parses_in_part(self._fields.get(TOOL_CALLS, {}))
        _, last_events = self._parser.finalize()
        for event in last_events:
            if self._in_call and needs_closing:
                self._given_up = True
            self._follow(event, delta)

    def _feed(self, text: str, delta: Delta) -> None:
        for event in self._parser.feed(text):
            self._follow(event, delta)

    def _follow_prompt(self, event: RegionEvent) -> None:
        """Notes an event of the part of the reply that the prompt has. None of its text is sent."""
        if event["field"] == TOOL_CALLS:
            self._in_call = event["type"] != "region_close"
            if event["type"] == "region_chunk":
                self._call_body += event["text"]
            else:
                self._call_body = ""
        if event["type"] == "region_chunk":
            self._trimmer.skip(event["text"])
        elif _stands_apart(event["field"]):
            self._trimmer.delimiter()

    def _follow(self, event: RegionEvent, delta: Delta) -> None:
        """Notes an event of the generated text, and adds what it completes to `delta`."""
        if self._given_up:
            return
        name = event["field"]
        if event["type"] == "region_chunk":
            if name == TOOL_CALLS:
                self._call_body += event["text"]
            else:
                self._write(name, self._read(event["text"]), delta)
            return
        if not _stands_apart(name):
            return
        self._prompt_tail = ""
        if name == TOOL_CALLS:
            self._in_call = event["type"] == "region_open"
            if self._in_call:
                self._given_up = not self._takes_calls
                return  # whether it is a call shows at its end
            reply_regions.check_nothing_skipped(self._fields[name], self._call_body)
            delta.tool_calls += _tool_calls(event["value"])
        if event["type"] == "region_close":  # the same text may have begun a call, which may yet be content
            self._unread = reply_regions.text_after_region(self._fields[name], self._unread, self._call_body)
            self._call_body = ""
        self._trimmer.delimiter()

    def _read(self, text: str) -> str:
        """Notes that the parser has returned this text. Returns the part of it that the model wrote."""
        from_prompt = len(self._prompt_tail)
        self._prompt_tail = self._prompt_tail[len(text) :]
        written = text[from_prompt:]
        if written:
            _, _, self._unread = self._unread.partition(written)
        return written

    def _write(self, region: str, text: str, delta: Delta) -> None:
        for name in self._special_names:
            text = text.replace(name, "")
        if region in REASONING_FIELDS:
            delta.reasoning += self._trimmer.add("reasoning", text)
        else:
            delta.content += self._trimmer.add("content", text)


class _Trimmer:
    """Drops the white space on both sides of the delimiters of reasoning and calls, and keeps all other."""

    def __init__(self) -> None:
        self._held = ""  # white space, which a delimiter may follow
        self._after_delimiter = False
        self._begun: set[str] = set()  # the fields that have text

    def add(self, name: str, text: str) -> str:
        """Returns what can be sent of a field's new text."""
        if self._after_delimiter:
            text = text.lstrip()
            if not text:
                return ""
            self._after_delimiter = False
            if name in self._begun:
                text = "\n" + text  # between two regions of one field
        text = self._held + text
        sent = text.rstrip()
        self._held = text[len(sent) :]
        if sent:
            self._begun.add(name)
        return sent

    def skip(self, text: str) -> None:
        """Notes text that the prompt has, and the reply goes on from."""
        if text.strip():
            self._after_delimiter = False

    def delimiter(self) -> None:
        """Notes that a region of reasoning or a call has opened or closed."""
        self._held = ""
        self._after_delimiter = True

    def finish(self) -> str:
        """Returns the white space at the reply's end, which no delimiter has followed."""
        return self._held


def _stands_apart(name: str) -> bool:
    """Returns whether a region of this name is taken out of the content."""
    return name == TOOL_CALLS or name in REASONING_FIELDS


def _held_back(parser: _RegionParser) -> str:
    """Returns the end of the prompt that this parser holds as the start of a delimiter, and would return as text."""
    try:
        _, events = parser.finalize()
    except PARSE_ERRORS:
        return ""
    return "".join(event["text"] for event in events if event["type"] == "region_chunk")


def _tool_calls(value: JsonValue) -> list[ToolCall]:
    """Returns the calls of one region. Raises ValueError if it has none, or one lacks a name or its arguments."""
    if not value:
        raise ValueError("the region has no call")
    parsed_calls = value if isinstance(value, list) else [value]
    calls = []
    for parsed in parsed_calls:
        function = _ParsedCall.model_validate(parsed).function
        arguments = json.dumps(function.arguments, ensure_ascii=False, allow_nan=False)
        calls.append(ToolCall(function.name, arguments))
    return calls
