"""Replies in the formats of several families, taken apart token by token, on both kinds of tokenizer."""

import functools
import json
import sys
from typing import NamedTuple

import pytest
import transformers

from steerline_data.generating import Token
from steerline_server.tokenization.reply_parser import ReplyParser
from steerline_server.tokenization.text_stream import TextStream
from steerline_server.tokenization.tokens import Tokenizer
from support import scripted, sentence_piece
from support.scripted import TOOLS

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"]
ENDS = ["</s>", "<|im_end|>", "<|call|>", "<|return|>"]
OSLO = ("weather", {"city": "Oslo"})
JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
TWO_ARGUMENTS = XML_CALL.replace("</function>", "<parameter=note>\na\n\nb\n</parameter>\n</function>")
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def chat_template(header, call, end, opening=""):
    """Returns a chat template that starts a turn, writes a call and ends a turn in these ways."""
    calls = "{% for entry in m.tool_calls or [] %}{% set call = entry.function %}" + call + "{% endfor %}"
    turn = "{% set role = m.role %}" + header + "{{ m.content }}" + calls + end
    answer = "{% if add_generation_prompt %}{% set role = 'assistant' %}" + header + opening + "{% endif %}"
    return "{{ tools | tojson if tools }}{% for m in messages %}" + turn + "{% endfor %}" + answer


CHATML = "<|im_start|>{{ role }}\n"
IN_XML = (
    "<tool_call><function={{ call.name }}>{% for key, value in call.arguments.items() %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"
)
TO_RECIPIENT = " to=functions.{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>"
TEMPLATES = {
    "json": chat_template(CHATML, "<tool_call>{{ call | tojson }}</tool_call>", "<|im_end|>"),
    "json under another header": scripted.CHAT_TEMPLATE,
    "xml": chat_template(CHATML, IN_XML, "<|im_end|>", opening="<think>\n"),
    "harmony": chat_template("<|start|>{{ role }}", TO_RECIPIENT, ""),
    "think": chat_template("[{{ role }}]", "", "</s>", opening="<think>"),
    "unknown": chat_template("[{{ role }}]", "CALL {{ call | tojson }};", "</s>"),
}


class Parsed(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple = ()


def server_tokenizer(pretrained, stop_tokens):
    return Tokenizer(pretrained, vocabulary=1000, max_tokens=1000, stop_tokens=stop_tokens)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer_for(request, tiny_model):
    @functools.cache
    def make(family):
        if request.param == "sentencepiece":
            pretrained = sentence_piece.tokenizer()
        else:
            pretrained = transformers.AutoTokenizer.from_pretrained(tiny_model())
        pretrained.add_tokens(SPECIAL + ENDS, special_tokens=True)
        pretrained.chat_template = TEMPLATES[family]
        return server_tokenizer(pretrained, frozenset(pretrained.convert_tokens_to_ids(ENDS)))

    return make


def parse(tokenizer, reply, prefill="", tools=TOOLS, stop=()):
    """Generates the reply. It is cut short unless it has a stop string, or its last token is one that ends a turn."""
    question = {"role": "user", "content": "What does <think> or <tool_call> mean?"}
    prompt = tokenizer.chat.apply([question], {"tools": tools}, opens_answer=True) + prefill
    parser = ReplyParser(tokenizer, tokenizer.response_template, prompt, tools, tokenizer.spelling.bytes_in_text)
    start, *ids = tokenizer.encode_text("<s>" + reply, with_bos=False)
    stream = TextStream(tokenizer.spelling.continuation, [start], stop, {})
    deltas = []
    for count, id in enumerate(ids, 1):
        text = stream.add(id)
        if stream.stopped:
            deltas.append(parser.add(Token(id, text, finish_reason="stop")))
            break
        if count == len(ids):
            reason = "stop" if id in tokenizer.stop_tokens else "length"
            deltas.append(parser.add(Token(id, text + stream.finish(), finish_reason=reason)))
        else:
            deltas.append(parser.add(Token(id, text)))
    calls = tuple((call.name, json.loads(call.arguments)) for delta in deltas for call in delta.tool_calls)
    content = "".join(delta.content for delta in deltas)
    reasoning = "".join(delta.reasoning for delta in deltas)
    return Parsed(content, reasoning, calls)


@pytest.mark.parametrize(
    ("family", "reply", "expected"),
    [
        ("json", " the 😀\n\ncat < <tool<|im_end|>", Parsed(" the 😀\n\ncat < <tool")),
        ("json", "the cat \n", Parsed("the cat \n")),
        ("json", "a<|im_start|>b</s>", Parsed("ab")),
        ("json", "<think>\nHm.\n</think>\n\nYes<|im_end|>", Parsed("Yes", "Hm.")),
        ("json", "<think>Hm.<|im_end|>", Parsed("", "Hm.")),
        ("json", "<think>Hm.\n", Parsed("", "Hm.")),
        ("json", f"So:\n{JSON_CALL}\n{JSON_CALL}\nDone.<|im_end|>", Parsed("So:\nDone.", "", (OSLO, OSLO))),
        ("json under another header", f"<think>Hm.</think>{JSON_CALL}</s>", Parsed("", "Hm.", (OSLO,))),
        ("xml", f"Hm.\n</think>\n\n{XML_CALL}<|im_end|>", Parsed("", "Hm.", (OSLO,))),
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Yes<|return|>", Parsed("Yes", "Hm.")),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json"
            '<|message|>{"city":"Oslo"}<|call|>',
            Parsed("", "Hm.", (OSLO,)),
        ),
        (
            "harmony",
            " to=functions.get-time<|channel|>commentary json<|message|>{}<|call|>",
            Parsed(calls=(("get-time", {}),)),
        ),
        ("harmony", "the cat the cat", Parsed("the cat the cat")),
        ("think", "Hm.</think> Yes</s>", Parsed("Yes", "Hm.")),
    ],
)
def test_a_reply_comes_apart_in_the_way_that_the_chat_template_writes_one(tokenizer_for, family, reply, expected):
    assert parse(tokenizer_for(family), reply) == expected


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>{oops}</tool_call> and so",
        '<tool_call>{"name": "weather"}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": NaN}}</tool_call>',
        "<tool_call>[]",
        "<tool_call>[]</tool_call> and so",
        '<tool_call>{"name": ',
    ],
)
@pytest.mark.parametrize("end", ["<|im_end|>", ""])
def test_a_malformed_call_is_content(tokenizer_for, call, end):
    assert parse(tokenizer_for("json"), f"<think>Hm.</think>So: {call}{end}") == Parsed(f"So: {call}", "Hm.")


@pytest.mark.parametrize(("end", "stop"), [("", []), ("<|im_end|>", []), ("## and on", ["##"])])
def test_a_call_that_is_cut_short_anywhere_is_content_even_where_its_start_would_parse(tokenizer_for, end, stop):
    tokenizer = tokenizer_for("xml")
    for length in range(1, len(TWO_ARGUMENTS)):
        start = TWO_ARGUMENTS[:length]
        expected = start
        if start + end == "<tool_call>\n<|im_end|>":  # no call has begun, and the template trims the end of content
            expected = "<tool_call>"
        assert parse(tokenizer, f"</think>{start}{end}", stop=stop) == Parsed(expected)
    whole = ("weather", {"city": "Oslo", "note": "a\n\nb"})
    assert parse(tokenizer, f"</think>{TWO_ARGUMENTS}{end}", stop=stop) == Parsed(calls=(whole,))


@pytest.mark.parametrize(
    "call",
    [
        XML_CALL.replace("</parameter>", ""),
        XML_CALL.replace("<parameter=city>", "<parameter city>"),
        TWO_ARGUMENTS.replace("</parameter>", "", 1),
        TWO_ARGUMENTS.replace("<parameter=note>", ""),
        XML_CALL.replace("</function>", "") + XML_CALL,
    ],
)
@pytest.mark.parametrize("before", ["", XML_CALL])
@pytest.mark.parametrize("stop", [[], ["</think><tool_call>!", "</tool_call><tool_call>!"]])  # which hold text back
def test_a_call_that_would_parse_without_a_part_of_its_text_is_content(tokenizer_for, before, call, stop):
    parsed = parse(tokenizer_for("xml"), f"</think>{before}{call} and so<|im_end|>", stop=stop)
    assert parsed == Parsed(f"{call} and so", calls=(OSLO,) if before else ())


def test_a_call_is_checked_with_the_part_of_it_that_the_prefill_has(tokenizer_for):
    start, rest = XML_CALL.split("Os")
    assert parse(tokenizer_for("xml"), f"Os{rest}<|im_end|>", f"</think>{start}") == Parsed(calls=(OSLO,))
    rest = rest.replace("</parameter>", "")
    assert parse(tokenizer_for("xml"), f"Os{rest}<|im_end|>", f"</think>{start}") == Parsed(f"Os{rest}")


def test_transformers_still_has_its_private_table_of_response_templates():
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    with_calls = [types for types, known in _RESPONSE_TEMPLATE_FALLBACKS.items() if "tool_calls" in known["fields"]]
    assert {"qwen2", "qwen3", "qwen3_5", "gemma4"} <= set().union(*with_calls)


def test_a_chat_template_that_writes_no_calls_does_not_need_that_table(tokenizer_for, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.cli.serving.utils", None)
    tokenizer = server_tokenizer(tokenizer_for("think").pretrained, frozenset())
    assert parse(tokenizer, "Hm.</think> Yes") == Parsed("Yes", "Hm.")


@pytest.mark.parametrize(
    ("prefill", "reply", "expected"),
    [
        ("Answer:", " Yes", Parsed(" Yes")),
        ("Answer: ", "Yes", Parsed("Yes")),
        ("Answer: <", "b>", Parsed("b>")),
        ("<think>\n\n</think>\n\nAnswer:", " Yes", Parsed(" Yes")),
        ("<think>Let", " me see.</think>Yes", Parsed("Yes", " me see.")),
        ("<tool_call>", JSON_CALL.removeprefix("<tool_call>"), Parsed(calls=(OSLO,))),
        (JSON_CALL.partition("Oslo")[0], 'Oslo"}}</tool_call>', Parsed(calls=(OSLO,))),
        ("<tool_call>oops</tool_call>", "Yes", Parsed("Yes")),
    ],
)
def test_a_reply_goes_on_from_its_prefill_and_does_not_repeat_it(tokenizer_for, prefill, reply, expected):
    assert parse(tokenizer_for("json"), f"{reply}<|im_end|>", prefill) == expected


def test_a_checkpoints_own_response_template_reads_a_format_that_is_not_known(tokenizer_for, tmp_path):
    unknown = tokenizer_for("unknown")
    assert unknown.response_template is None
    unknown.pretrained.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    calls = {"open": "CALL ", "close": ";", "repeats": True, "content": "json", "transform": {"function": "{content}"}}
    config["response_template"] = {"start_anchor": "[assistant]", "fields": {"tool_calls": calls, "content": {}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = server_tokenizer(transformers.AutoTokenizer.from_pretrained(tmp_path), unknown.stop_tokens)
    reply = 'So: CALL {"name": "weather", "arguments": {"city": "Oslo"}};</s>'
    assert parse(tokenizer, reply) == Parsed("So:", calls=(OSLO,))


def test_a_line_that_is_no_argument_makes_a_call_of_lines_content(tokenizer_for):
    tokenizer = server_tokenizer(tokenizer_for("unknown").pretrained, tokenizer_for("unknown").stop_tokens)
    function = {"name": "weather", "arguments": "{content}"}
    calls = {"open": "CALL\n", "close": ";", "content": "kv-lines", "transform": {"function": function}}
    tokenizer.response_template = {"start_anchor": "[assistant]", "fields": {"tool_calls": calls, "content": {}}}
    assert parse(tokenizer, "CALL\ncity: Oslo\n;</s>") == Parsed(calls=(OSLO,))
    for call in ("CALL\ncity Oslo\n;", "CALL\ncity: Os"):
        assert parse(tokenizer, f"{call}</s>") == Parsed(call)
