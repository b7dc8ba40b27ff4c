"""OpenAI's HTTP API on the torch engine."""

import json
import shutil
from types import SimpleNamespace

import openai
import pytest

from conformance.http_api import IDS, MESSAGES, MONITORED_PRESETS, PRESETS, HttpConformance, steered_by, write_presets
from conformance.scores import TEXTS
from support.forked import forked_server
from support.scripted import TOOLS


@pytest.fixture(scope="module")
def http(tiny_model, reference, vectors, tmp_path_factory):
    with (
        forked_server(tiny_model(), *write_presets(tmp_path_factory.mktemp("http"), vectors)) as server,
        openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as api,
    ):
        yield SimpleNamespace(api=api, model=str(tiny_model()), reference=reference, vectors=vectors, url=server.url)


class TestTorch(HttpConformance):
    pass


def test_the_models_are_the_served_one_and_its_presets(http):
    assert [model.id for model in http.api.models.list()] == [http.model, *PRESETS, *MONITORED_PRESETS]
    with pytest.raises(openai.NotFoundError, match="'gpt-4' does not exist"):
        http.api.completions.create(model="gpt-4", prompt="a")
    for listed in http.api.models.list():  # whose names have slashes and spaces
        assert http.api.models.retrieve(listed.id) == listed
    with pytest.raises(openai.NotFoundError, match="'gpt-4' does not exist"):
        http.api.models.retrieve("gpt-4")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"logit_bias": {"5": 1}}, "'logit_bias' is not supported"),
        ({"steers": []}, "'steers' is not supported"),
        ({"vllm_xargs": {"steerlin": "{}"}}, "only 'steerline' is understood"),
        (steered_by([{"vector": "z", "layers": [1]}]), "'z' is unknown"),
        ({"prompt": [10**6]}, "vocabulary"),
        ({"prompt": []}, "prompt 0"),
        ({"max_tokens": 5000}, "max_tokens"),
        ({"max_tokens": 0}, "at least 1"),
        ({"n": 10**6}, "over the limit"),
        ({"temperature": "hot"}, "temperature"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"prompt_logprobs": 1, "stream": True}, "no place for prompt_logprobs"),
        ({"functions": [{"name": "weather"}]}, "'functions' is not supported"),
        ({"model": None}, "must name its model"),
    ],
    ids=str,
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_done_as_asked_is_a_400_in_openais_shape(http, body, message, stream):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        http.api.completions.create(model=http.model, prompt="a", stream=stream, extra_body=body)
    assert refusal.value.type == "invalid_request_error"


def test_fields_that_clients_send_and_that_change_nothing_are_taken(http):
    asked = {"model": http.model, "messages": MESSAGES, "temperature": 0, "max_tokens": 4}
    neutral = {"tool_choice": "auto", "functions": [], "tools": [], "prompt_cache_retention": "24h", "user": "someone"}
    neutral |= {"reasoning_effort": "low", "logit_bias": {}}  # this model has no thinking to set
    streamed = {"stream": True, "stream_options": {"include_obfuscation": False}}
    chunks = http.api.chat.completions.create(**asked, **neutral, **streamed)
    [plain] = http.api.chat.completions.create(**asked).choices
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == plain.message.content


def test_a_model_whose_chat_template_has_no_place_for_tools_is_refused_them(http):
    with pytest.raises(openai.BadRequestError, match="no place for tools; describe them in a message") as refusal:
        http.api.chat.completions.create(model=http.model, messages=MESSAGES, tools=TOOLS)
    assert refusal.value.param == "tools"


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    """Yields a function that chats with a checkpoint with its own sampling defaults and template, on a small pool."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("tuned") / "model")
    settings = {"do_sample": True, "top_k": 1, "max_new_tokens": 5, "eos_token_id": 1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(
        "{% for tool in tools or [] %}{{ tool.function.name }}:{% endfor %}{{ reasoning_effort }}"
        "{% for message in messages %}{{ message.content }}{% endfor %}"
        "{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}"
    )
    with (
        forked_server(folder, "--http-port", 0, "--dtype", "float32", "--kv-cache-bytes", 200 * 1024) as server,
        openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as api,
    ):

        def chat(messages=MESSAGES, **body):
            return api.chat.completions.create(model=str(folder), messages=messages, extra_body=IDS | body)

        yield chat


def test_the_checkpoints_sampling_is_the_default(tuned):
    usual = tuned().choices[0].token_ids
    assert usual == tuned(temperature=0, max_tokens=5).choices[0].token_ids
    assert usual != tuned(top_k=-1, seed=0).choices[0].token_ids


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({}, "{}<think>"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "{}"),
        ({"reasoning_effort": "high"}, "high{}<think>"),
        ({"reasoning_effort": "none"}, "none{}"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "low{}"),
        ({"tools": TOOLS, "tool_choice": "none"}, "weather:{}<think>"),
        ({"chat_template_kwargs": {"tools": TOOLS}}, "weather:{}<think>"),
    ],
    ids=lambda value: f"{value!s:.50}",
)
def test_thinking_is_as_the_template_has_it_unless_the_request_says(tuned, reference, body, text):
    assert tuned(**body).prompt_token_ids == reference.encode(text.format(TEXTS[2]), special=False)


def test_a_model_whose_calls_cannot_be_parsed_is_refused_tools(tuned):
    with pytest.raises(openai.BadRequestError, match="cannot parse this model's tool calls; set tool_choice to 'none'"):
        tuned(tools=TOOLS)


def test_a_tool_call_that_the_template_drops_is_refused(tuned):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": "rain"}
    with pytest.raises(openai.BadRequestError, match="leaves out a tool call of message 1"):
        tuned([*MESSAGES, {"role": "assistant", "tool_calls": [call]}, result])
    assert tuned([*MESSAGES, {"role": "assistant", "content": "weather()"}, result]).choices


def test_a_kv_pool_that_is_too_small_is_a_shorter_context(tuned):
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is \d{3} tokens.*--kv-cache-bytes"
    ) as refusal:
        tuned(max_tokens=300)
    assert refusal.value.code == "context_length_exceeded"


def test_a_preset_that_cannot_run_stops_the_start(steerline, tiny_model, tmp_path):
    (tmp_path / "p.jsonl").write_text(json.dumps({"case": "calm", "steers": [{"vector": "z", "layers": [1]}]}))
    done = steerline("serve", tiny_model(), "--port", 0, "--http-port", 0, "--presets", tmp_path / "p.jsonl")
    assert done.returncode != 0
    assert "preset 'calm'" in done.stderr
    assert "'z'" in done.stderr


def test_a_preset_whose_monitor_cannot_read_stops_the_start(steerline, tiny_model, tmp_path):
    (tmp_path / "p.jsonl").write_text(json.dumps({"case": "calm", "monitors": [{"vector": "z", "layer": 1}]}))
    done = steerline("serve", tiny_model(), "--port", 0, "--http-port", 0, "--presets", tmp_path / "p.jsonl")
    assert done.returncode == 1
    assert "preset 'calm': monitor 0: vector 'z' is unknown" in done.stderr
