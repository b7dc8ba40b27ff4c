"""Stock `vllm serve` with the plugin on, and our own HTTP beside it, from the stock `openai` client."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from running import CRAMPED, flags, service

import steerline as sl
from conformance import http_api
from conformance.http_api import HttpConformance, steered_by, watched_by, write_presets
from steerline_data.readers.vectors.gguf_files import write_gguf
from support.reference import Reference
from support.serving import serve
from vllm_environment import for_the_command

STEER = {"vector": "a", "layers": [1, 2], "alpha": 0.6, "scale": "relative", "positions": "answer"}


@pytest.fixture(scope="module")
def api(tiny_model, vectors, tmp_path_factory):
    file = tmp_path_factory.mktemp("vectors") / "a.gguf"
    write_gguf(file, vectors["a"], "llama", {})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = CRAMPED | {"host": "127.0.0.1", "port": port, "dtype": "float32", "served_model_name": "tiny"}
    options["additional_config"] = json.dumps({"steerline": {"vectors": [str(file)]}})
    command = [Path(sys.executable).with_name("vllm"), "serve", tiny_model(), "--enforce-eager", *flags(options)]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)
    with subprocess.Popen(command, env=os.environ | for_the_command(file.parent)) as process, client:
        try:
            while True:
                assert process.poll() is None, "vllm serve did not start"
                try:
                    client.models.list()
                    break
                except openai.APIConnectionError:
                    time.sleep(1)
            yield client
        finally:
            process.terminate()


def ask(api, route, spec, stream=False, **body):
    if spec:
        body |= steered_by(**spec)
    return http_api.ask(api, "tiny", route, stream, **body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["completions", "chat"])
def test_every_route_equals_the_reference_steered_and_plain(api, tiny_model, vectors, route, stream):
    reference = Reference(tiny_model())
    first_logprobs = []
    inline_vector = {layer: vectors["b"][layer].tolist() for layer in (1, 2)}
    inline = {"steers": [STEER | {"vector": "b"}], "vectors": {"b": inline_vector}}
    for spec in ({"steers": [STEER]}, inline, None):
        prompt, ids, logprobs = ask(api, route, spec, stream)
        steers = [sl.Steer(**steer) for steer in spec["steers"]] if spec else []
        expected = reference.run(prompt + ids[:-1], len(prompt), steers, vectors)[1][len(prompt) - 1 :]
        assert ids == expected.argmax(-1).tolist()
        assert logprobs == pytest.approx(expected.max(-1), abs=1e-3)
        first_logprobs.append(logprobs[0])
    steered, _, plain = first_logprobs
    assert abs(steered - plain) > 0.01


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["completions", "chat"])
def test_a_bad_spec_is_a_400_and_the_server_goes_on(api, route, stream):
    for change, message in [
        ({"vector": "c"}, "'c' is unknown"),
        ({"layers": [0]}, "no row at layer 0"),
        ({"positions": "500"}, "position 500 is out of range"),
        ({"strength": 2}, "no field 'strength'"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            ask(api, route, {"steers": [STEER | change]}, stream)
    _, ids, _ = ask(api, route, {"steers": [STEER]}, stream)
    assert ids


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["completions", "chat"])
def test_monitors_which_it_cannot_run_are_a_400_with_the_remedy(api, route, stream):
    for more in ({}, {"steers": [STEER]}):
        with pytest.raises(openai.BadRequestError, match="steerline serve MODEL --engine vllm --http-port"):
            http_api.ask(api, "tiny", route, stream, **watched_by([{"vector": "a", "layer": 1}], **more))


@pytest.mark.parametrize("route", ["completions", "chat"])
def test_beam_search_which_would_drop_the_steers_is_a_400(api, route):
    with pytest.raises(openai.BadRequestError, match="beam search drops"):
        ask(api, route, {"steers": [STEER]}, use_beam_search=True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompts_logprobs_are_steered_or_refused(api, tiny_model, vectors, stream):
    asked = {"model": "tiny", "prompt": [5, 6, 7], "max_tokens": 1, "echo": True, "logprobs": 0, "stream": stream}
    with pytest.raises(openai.BadRequestError, match="depend on where the context ends"):
        api.completions.create(**asked, extra_body=steered_by([STEER]))

    everywhere = STEER | {"positions": "all"}
    reply = api.completions.create(**asked, extra_body=steered_by([everywhere]))
    first = next(iter(reply)) if stream else reply
    expected = Reference(tiny_model()).run([5, 6, 7], 3, [sl.Steer(**everywhere)], vectors)[1]
    assert first.choices[0].logprobs.token_logprobs[1:3] == pytest.approx(expected[[0, 1], [6, 7]], abs=1e-3)


def test_each_of_several_samples_is_steered(api, tiny_model, vectors):
    body = {"return_token_ids": True, "vllm_xargs": {"steerline": json.dumps({"steers": [STEER]})}}
    reply = api.completions.create(model="tiny", prompt=[5, 6], max_tokens=1, n=3, seed=0, logprobs=0, extra_body=body)
    expected = Reference(tiny_model()).run([5, 6], 2, [sl.Steer(**STEER)], vectors)[1][-1]
    ours = [choice.logprobs.token_logprobs[0] for choice in reply.choices]
    assert ours == pytest.approx([expected[choice.token_ids[0]] for choice in reply.choices], abs=1e-3)


def test_a_request_gives_the_same_tokens_on_our_torch_engine(api, tiny_model, vectors, tmp_path):
    with (
        serve(tiny_model(), *write_presets(tmp_path, vectors)) as server,
        openai.OpenAI(base_url=server.url, api_key="none") as ours,
    ):
        for route in ("completions", "chat"):
            for more in ({}, {"repetition_penalty": 1.5, "presence_penalty": -2, "frequency_penalty": 0.3}):
                body = steered_by([STEER]) | more | {"max_tokens": 12}
                *our_ids, logprobs = http_api.ask(ours, str(tiny_model()), route, **body)
                *their_ids, expected = http_api.ask(api, "tiny", route, **body)
                assert our_ids == their_ids
                assert logprobs == pytest.approx(expected, abs=1e-3)


class TestOurHttpOnVllm(HttpConformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def http(tiny_model, vectors, tmp_path_factory):
        server_flags = write_presets(tmp_path_factory.mktemp("http"), vectors)
        with (
            service(tiny_model(), "--enforce-eager", server_flags=server_flags, ending=signal.SIGKILL) as client,
            openai.OpenAI(base_url=client.server.url, api_key="none", max_retries=0) as api,
        ):
            yield SimpleNamespace(api=api, model=str(tiny_model()), reference=Reference(tiny_model()), vectors=vectors)
