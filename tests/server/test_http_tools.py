"""Chats as agents send them, with tools, reasoning and no max_tokens, from the stock `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import openai
import pytest
import transformers
from openai.lib.streaming.chat import ChatCompletionStreamState

from conformance.http_api import watched_by
from support import scripted
from support.forked import forked_server
from support.scripted import ANSWER, CALLS, REASONING, TOOLS
from support.serving import metric

QUESTION = {"role": "user", "content": "Does it rain in Norway?"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def server(folder):
    """Yields a server whose KV pool holds no more than one whole context."""
    flags = ["--http-port", 0, "--metrics-port", 0, "--limit", "result_bytes=1000000", "--kv-cache-bytes", 4 << 20]
    with forked_server(folder, *flags) as process:
        yield process


@pytest.fixture(scope="module")
def api(server):
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as connected:
        yield connected


def chat(api, folder, stream, messages=(QUESTION,), **asked):
    """Returns the reply. A stream's is as the client's own accumulator puts it together."""
    reply = api.chat.completions.create(model=str(folder), messages=messages, stream=stream, **asked)
    if not stream:
        return reply
    state = ChatCompletionStreamState()
    for chunk in reply:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request, api, folder):
    return partial(chat, api, folder, request.param)


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


def test_an_agent_calls_tools_and_answers_from_their_results(ask, api, folder):
    [first] = ask(tools=TOOLS, tool_choice="auto").choices
    assert (calls_of(first), first.finish_reason) == (CALLS, "tool_calls")
    assert first.message.reasoning == first.message.reasoning_content == REASONING
    assert not first.message.content
    ids = [call.id for call in first.message.tool_calls]
    assert len(set(ids)) == 2

    results = [{"role": "tool", "tool_call_id": id, "content": "rain"} for id in ids]
    messages = [QUESTION, first.message.model_dump(), *results]
    second = ask(messages, tools=TOOLS, extra_body={"return_token_ids": True})
    [choice] = second.choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (ANSWER, None, "stop")

    # The model saw what transformers makes of the same chat in its own form, with the arguments as objects.
    calls = [{"function": call.function.model_dump()} for call in first.message.tool_calls]
    for call, (_, arguments) in zip(calls, CALLS, strict=True):
        call["function"]["arguments"] = arguments
    assistant_turn = {"role": "assistant", "content": "", "reasoning_content": REASONING, "tool_calls": calls}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = tokenizer.apply_chat_template(
        [QUESTION, assistant_turn, *results], tools=TOOLS, add_generation_prompt=True
    )
    assert second.prompt_token_ids == expected["input_ids"]
    counted = api.post(str(api.base_url.join("/tokenize")), body={"messages": messages, "tools": TOOLS}, cast_to=object)
    assert counted["tokens"] == expected["input_ids"]


def test_each_of_several_choices_has_its_own_calls(ask):
    assert [calls_of(choice) for choice in ask(tools=TOOLS, n=3).choices] == [CALLS] * 3


def test_without_parallel_calls_only_the_first_comes(ask):
    assert calls_of(ask(tools=TOOLS, parallel_tool_calls=False).choices[0]) == CALLS[:1]


@pytest.mark.parametrize("asked", [{}, {"tools": TOOLS, "tool_choice": "none"}], ids=["no tools", "none"])
def test_a_call_that_the_request_does_not_allow_stays_in_the_content(ask, asked):
    [choice] = ask(**asked).choices
    assert (choice.message.reasoning, choice.message.tool_calls, choice.finish_reason) == (REASONING, None, "stop")
    assert choice.message.content.startswith('<tool_call>\n{"name": "weather"')
    assert choice.message.content.endswith('"Oslo"}}\n</tool_call> ')


def test_a_reply_that_is_cut_short_keeps_what_it_has(ask):
    [thinking] = ask(tools=TOOLS, max_tokens=2).choices
    assert (thinking.message.reasoning, thinking.message.content, thinking.finish_reason) == ("I should", "", "length")
    [calling] = ask(tools=TOOLS, max_tokens=7).choices
    assert (calling.message.content, calls_of(calling)) == ('<tool_call>\n{"name": "weather", ', [])
    [stopped] = ask(tools=TOOLS, stop="</tool_call>").choices
    assert (calls_of(stopped), stopped.finish_reason) == (CALLS[:1], "tool_calls")


def tripping_after(piece):
    """Returns a body whose monitor withholds the token that follows this piece of the script."""
    direction = np.eye(64)[scripted.PIECES.index(piece)]
    return watched_by([{"vector": "piece", "layer": 0, "above": 0.5}], vectors={"piece": {0: direction.tolist()}})


@pytest.mark.parametrize(
    ("last_piece", "reasoning", "content", "calls"),
    [
        ("\nI should", "I should", "", []),
        (  # whose JSON is whole, though the call is not closed
            '"arguments": {"city": "Tromsø"}}\n',
            REASONING,
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n',
            [],
        ),
        ("</tool_call>", REASONING, "", CALLS[:1]),
        ("_call> ", REASONING, "", CALLS),  # so that only the end token is withheld
    ],
)
def test_a_reply_that_a_monitor_cuts_keeps_what_came_before_it(ask, last_piece, reasoning, content, calls):
    [choice] = ask(tools=TOOLS, extra_body=tripping_after(last_piece)).choices
    assert choice.finish_reason == "content_filter"
    assert (choice.message.reasoning, choice.message.content or "", calls_of(choice)) == (reasoning, content, calls)


@pytest.mark.parametrize("logprobs", [None, 1])
@pytest.mark.parametrize("stream", [False, True])
def test_a_monitor_releases_the_text_that_might_have_begun_a_stop_string(api, folder, stream, logprobs):
    body = tripping_after("It rains") | {"return_token_ids": True}
    asked = {"prompt": "\t", "stop": "rains on", "temperature": 0, "logprobs": logprobs, "extra_body": body}
    reply = api.completions.create(model=str(folder), stream=stream, **asked)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert [choice.text for choice in choices] == (["It ", "rains"] if stream else ["It rains"])
    assert choices[-1].finish_reason == "content_filter"
    assert sum(len(choice.token_ids) for choice in choices) == 1
    assert "both" not in "".join(choice.model_dump_json() for choice in choices)  # the withheld token's text


def test_readings_count_against_a_replys_memory(api, folder):
    """With 200 readings for each, the server has room for 49 tokens."""
    body = watched_by([{"vector": "v", "layer": 0}] * 200, vectors={"v": {0: [1] * 64}}) | {"ignore_eos": True}
    asked = partial(chat, api, folder, False, extra_body=body)
    assert np.shape(asked(max_tokens=3).choices[0].readings) == (3, 200)
    with pytest.raises(openai.BadRequestError, match=r"could take .* fewer prompts or monitors"):
        asked(max_tokens=50)
    with pytest.raises(openai.BadRequestError, match="has grown past the limit"):
        asked()


def test_a_chat_without_max_tokens_does_not_wait_for_another_to_end(server, api, folder):
    before = metric(server, "tokens_computed_total")
    asked = {"model": str(folder), "messages": [QUESTION]}
    with api.chat.completions.create(**asked, stream=True, extra_body={"ignore_eos": True}):  # of some 4,000 tokens
        assert api.chat.completions.create(**asked).choices[0].finish_reason == "stop"
        assert metric(server, "tokens_computed_total") - before < 2000


def test_a_reply_holds_only_the_memory_that_it_has_used(api, folder):
    """With 20 logprobs for each, the server has room for 113 tokens. A reply has 14, and the context 4096."""
    asked = partial(chat, api, folder, False, logprobs=True, top_logprobs=20)
    with pytest.raises(openai.BadRequestError, match=r"has grown past the limit.*or stream it"):
        asked(extra_body={"ignore_eos": True})
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(asked, max_tokens=limit) for limit in [None, 100] * 4]
    assert [reply.result().usage.completion_tokens for reply in replies] == [14] * 8


def test_replies_that_do_not_fit_in_memory_together_wait_for_each_other(api, folder):
    long = {"max_tokens": 100, "logprobs": True, "top_logprobs": 20, "extra_body": {"ignore_eos": True}}
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(chat, api, folder, False, **long) for _ in range(6)]
    assert [reply.result().usage.completion_tokens for reply in replies] == [100] * 6


def chat_with_call(**call):
    return [QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "rain"}]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"tool_choice": "required"}, "tool_choice: .*required.* is not supported"),
        (
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
            "tool_choice: .*weather.* is not supp",
        ),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0.type"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools.0.function.name"),
        ({"chat_template_kwargs": {"tools": TOOLS}}, "give it in one place"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"messages": chat_with_call(function={"name": "a", "arguments": "{"})}, "message 1: .* not valid JSON"),
        (
            {"messages": chat_with_call(function={"name": "a", "arguments": '{"a": "\\ud800"}'})},
            "message 1: .* not valid JSON",
        ),
        (
            {"messages": chat_with_call(function={"name": "a", "arguments": "[1]"})},
            "message 1: .* must be a JSON object",
        ),
        ({"messages": chat_with_call(name="a")}, "message 1: a tool call must be"),
        (
            {"messages": chat_with_call(function={"name": "a"})[:2], "continue_final_message": True},
            "cannot be continued",
        ),
    ],
    ids=lambda value: f"{value!s:.40}",
)
def test_what_cannot_be_honoured_is_refused_by_name(api, folder, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(api, folder, False, tools=TOOLS, extra_body=body)
