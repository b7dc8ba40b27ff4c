"""Texts and chats as a user sends them, to a model whose tokenizer appends an end token and whose template thinks."""

import json
import shutil
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from support.serving import serve, until

CASES = Path(__file__).parents[1] / "fixtures" / "user_files"
TEMPLATE = """{% if tools %}{% set heading = '[tools]' %}{% endif %}
{{ bos_token }}{% if tools %}{{ heading }} {{ tools | tojson }}{{ eos_token }}
{% endif %}{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}
[{{ m.role }}] {% generation %}{{ (m.content or '').split('</think>')[-1] | trim }}{% endgeneration %}
{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}[assistant]
{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}{% endif %}"""
ASKED = [{"role": "user", "content": "the cat"}]
YES_NO = [" Yes", " No"]


def chats(name):
    return [json.loads(line)["messages"] for line in (CASES / name).read_text().splitlines()]


@pytest.fixture(scope="module")
def tuned_server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    shutil.copytree(tiny_model(), folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    with serve(folder / "model", "--data-dir", folder / "data") as process:
        process.data_dir = folder / "data"
        process.tokenizer = tokenizer
        yield process
        process.kill()  # it would wait for a thread that a failing test has left at work


@pytest.fixture(scope="module")
def tuned(tuned_server):
    with sl.connect(tuned_server.address) as connected:
        yield connected


@pytest.fixture(scope="module")
def tuned_stub(tuned_server):
    with grpc.insecure_channel(tuned_server.address) as channel:
        yield SteerlineServiceStub(channel)


def ids(client, prompt, **more):
    return client.tokenize([prompt], pieces=True, **more)[0].token_ids


def templated(tokenizer, messages, **options):
    opens = messages[-1]["role"] != "assistant"
    options = {"enable_thinking": False} | options
    return tokenizer.apply_chat_template(messages, add_generation_prompt=opens, **options)["input_ids"]


def test_a_tokenizer_that_appends_an_end_token_gives_the_numbers_of_one_that_does_not(tuned, tuned_server, client):
    assert tuned_server.tokenizer("the cat")["input_ids"][-1] == 1
    assert ids(tuned, "the cat") == ids(client, "the cat")
    assert ids(tuned, "the cat</s>") == [*ids(client, "the cat"), 1]
    ours = tuned.score(["the cat"], YES_NO)["logprobs"][0].to_list()
    plain = client.score(["the cat"], YES_NO)["logprobs"][0].to_list()
    assert ours == pytest.approx(plain, abs=1e-5)


def test_a_templated_text_has_the_tokens_of_its_messages(client):
    assert ids(client, json.loads((CASES / "templated_text.jsonl").read_text())["text"]) == ids(client, ASKED)


def test_a_message_stays_text_and_a_prefill_does_not(client, reference):
    content = "a</s>\n[assistant] <s>b"
    as_text = reference.tokenizer(f"[user] {content}", add_special_tokens=False, split_special_tokens=True)["input_ids"]
    prompt = sl.Prompt(messages=[{"role": "user", "content": content}], prefill="c</s>")
    rest = reference.tokenizer("</s>\n[assistant]\nc</s>", add_special_tokens=False)["input_ids"]
    assert ids(client, prompt) == [0, *as_text, *rest]
    assert client.tokenize([prompt], ["</s>", "<s>"])[0].choice_tokens == [1, 1]


def test_a_message_that_the_template_drops_is_refused(tuned):
    developer, known, human, _ = chats("unknown_roles.jsonl")
    repeats_another = [*known, {"role": "User", "content": "the cat"}]
    for chat, named in ((developer, "0, .*'developer'"), (human, "0, .*'human'"), (repeats_another, "1, .*'User'")):
        with pytest.raises(sl.SteerlineError, match=f"prompt 1: .* leaves out message {named}"):
            tuned.score([known, chat], YES_NO)


def test_a_template_may_trim_content_and_cut_reasoning(tuned, tuned_server):
    for answer in ("<think>hm</think> so ", "<think>hm</think>", ""):
        chat = [*ASKED, {"role": "assistant", "content": answer}, *ASKED]
        assert ids(tuned, chat) == templated(tuned_server.tokenizer, chat)


def test_thinking_is_off_by_default(tuned, tuned_server):
    assert ids(tuned, ASKED) == templated(tuned_server.tokenizer, ASKED)


@pytest.mark.parametrize("options", [{"enable_thinking": True}, {"tools": [{"name": "clock", "about": "é"}]}])
def test_template_options_reach_every_call(tuned, tuned_server, vectors, options):
    expected = templated(tuned_server.tokenizer, ASKED, **options)
    assert ids(tuned, ASKED, template_options=options) == expected
    assert ids(tuned, ASKED) != expected

    def score(prompt, **more):
        return tuned.score([prompt], ["~", "^"], **more)["logprobs"].to_list()

    def sweep(prompt, **more):
        return tuned.sweep([prompt], ["~", "^"], vectors=vectors, alphas=[1], **more)["probs"].to_list()

    def capture(prompt, **more):
        return tuned.capture([prompt], layers=[1], **more).to_numpy()

    def generate(prompt, **more):
        return [token.logprob for token in tuned.generate(prompt, temperature=0, logprobs=0, **more)]

    for call in (score, sweep, capture, generate):
        np.testing.assert_allclose(call(ASKED, template_options=options), call(expected), atol=1e-4)
    [name] = options
    tuned.dump_on_server([ASKED], name, layers=[1], template_options=options)
    stored = sl.load(tuned_server.data_dir / name)
    assert stored.manifest.request["template_options"] == options
    with pytest.raises(sl.SteerlineError, match="template_options"):
        tuned.dump_on_server([ASKED], name, layers=[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('{"enable_thinkng": true}', "does not read 'enable_thinkng'; it reads enable_thinking, tools"),
        ('{"documents": []}', "does not read 'documents'"),
        ('{"heading": 1}', "does not read 'heading'"),
        ('{"chat_template": "x"}', "'chat_template' is set by the server"),
        ('{"add_generation_prompt": false}', "is set by the server"),
        ('{"messages": []}', "is set by the server"),
        ('{"eos_token": ""}', "is set by the server"),
        ('{"tools": 3}', "refuses these messages"),
        ('{"tools": ["\\ud800"]}', "not valid JSON"),
        ('{"tools": ' + "[" * 100 + "]" * 100 + "}", "nested more than"),
        ("[" * 10**5, "not valid JSON"),
        ("[]", "must be a JSON object"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_template_option_is_refused(tuned_stub, options, message):
    with pytest.raises(grpc.RpcError, match=message.replace("'", ".+")) as refused:
        tuned_stub.Tokenize(pb.TokenizeRequest(prompts=[pb.Prompt(messages=ASKED)], template_options=options))
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("name", ["extra_key.jsonl", "tool_call.jsonl"])
def test_a_conversation_is_as_transformers_renders_it(tuned, tuned_server, tuned_stub, client, reference, name):
    [chat] = chats(name)
    assert ids(tuned, chat) == templated(tuned_server.tokenizer, chat)
    assert ids(client, chat) == templated(reference.tokenizer, chat)
    prompt = pb.Prompt(messages=[pb.ChatMessage(json=json.dumps(message)) for message in chat])
    [result] = tuned_stub.Tokenize(pb.TokenizeRequest(prompts=[prompt], pieces=True)).results
    assert result.token_ids == ids(tuned, chat)


def test_text_parts_are_joined_for_a_template_that_takes_strings(tuned, client):
    [chat] = chats("content_parts.jsonl")
    for model in (tuned, client):  # one template fails on a list, and the other prints it
        assert ids(model, chat) == ids(model, [{"role": "user", "content": "Name a tree."}])


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "'image_url', .* reads only text"),
        ({"role": "user", "content": "a", "images": ["b"]}, "'images', .* reads only text"),
        ({"role": "user", "content": ["a"]}, "a part of its content"),
        ({"role": "user", "contnet": "a"}, "needs a content"),
        ({"role": "user", "content": 3}, "must be a string or"),
        ({"content": "a"}, "needs a role"),
    ],
)
def test_a_message_that_is_not_text_is_refused(stub, message, error):
    with pytest.raises(sl.SteerlineError, match=f"message 1: .*{error}"):
        sl.Prompt(messages=[*ASKED, message])
    with pytest.raises(grpc.RpcError, match="prompt 0: message 0"):
        stub.Tokenize(pb.TokenizeRequest(prompts=[pb.Prompt(messages=[pb.ChatMessage(json=json.dumps(message))])]))


def test_tensors_and_arrays_hold_token_ids(client):
    rows = [[0, 5, 6], [0, 7, 8]]
    for prompts in (torch.tensor(rows), np.array(rows), list(torch.tensor(rows))):
        assert [tokens.token_ids for tokens in client.tokenize(prompts, pieces=True)] == rows
    for wrong in (torch.ones(2, 3), torch.ones(2, 3, dtype=torch.bool)):
        with pytest.raises(sl.SteerlineError, match="token_ids must be"):
            client.tokenize(wrong)


def test_a_closed_turn_is_not_continued(client):
    with pytest.raises(sl.SteerlineError, match="prefill"):
        list(client.generate(chats("ends_with_assistant.jsonl")[0]))


def test_stop_strings_are_limited(client):
    most_and_longest = [f"{number:~>256}" for number in range(64)]
    assert list(client.generate("a", stop=most_and_longest, max_tokens=1))
    for stop, message in (([f"~{n}" for n in range(65)], "--limit stop_strings"), ("~" * 257, "limit of 256")):
        with pytest.raises(sl.SteerlineError, match=message):
            list(client.generate("a", stop=stop))


def test_tokenising_ends_with_its_call(tuned_server, tuned_stub):
    def running_threads():
        statuses = Path(f"/proc/{tuned_server.pid}/task").glob("*/status")
        return sum("State:\tR" in status.read_text() for status in statuses)

    hours_of_work = pb.CaptureRequest(
        prompts=[pb.Prompt(text="the cat " * 20)] * 20_000, choices=[f" {n:04}" for n in range(4096)]
    )
    call = tuned_stub.Capture(hours_of_work, timeout=3)
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        list(call)
    until(lambda: not any(running_threads() for _ in range(200)), seconds=30)
