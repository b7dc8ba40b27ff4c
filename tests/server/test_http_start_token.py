"""A served SAE that was trained with a start token, in clamps and monitors, on a tokenizer that adds none."""

import json
import shutil
from types import SimpleNamespace

import grpc
import numpy as np
import openai
import pytest
import transformers
from safetensors.numpy import save_file
from tokenizers import processors

import steerline as sl
from conformance.http_api import IDS, MESSAGES, steered_by
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from support.forked import forked_server
from support.random_saes import random_sae
from support.reference import Reference, encoded

CLAMP = {"sae": "led", "feature": 3, "op": "clamp", "alpha": 4}
TEXT = "the cat sat"
START = 0


def write_saelens_folder(folder):
    weights = random_sae("resid_post", 1, 64).weights
    names = {"W_enc": "w_enc", "W_dec": "w_dec", "b_enc": "b_enc", "b_dec": "b_in"}
    folder.mkdir()
    save_file({theirs: weights[ours] for theirs, ours in names.items()}, folder / "sae_weights.safetensors")
    metadata = {"hook_name": "blocks.1.hook_resid_post", "prepend_bos": True}
    metadata["model_from_pretrained_kwargs"] = {"center_writing_weights": False}
    config = {"d_in": 64, "d_sae": 24, "architecture": "standard", "metadata": metadata}
    (folder / "cfg.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def http(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("start_token")
    model = shutil.copytree(tiny_model(), folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ bos_token }}", "")
    tokenizer.save_pretrained(model)
    write_saelens_folder(folder / "sae")
    cases = [{"case": "clamped", "steers": [CLAMP]}, {"case": "added", "steers": [CLAMP | {"op": "add"}]}]
    cases.append({"case": "watched", "monitors": [{"sae": "led", "feature": feature} for feature in range(24)]})
    (folder / "presets.jsonl").write_text("\n".join(map(json.dumps, cases)))
    flags = ["--http-port", 0, "--sae", f"led={folder / 'sae'}", "--presets", folder / "presets.jsonl"]
    with (
        forked_server(model, *flags) as server,
        openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as api,
    ):
        sae = sl.Sae.load(folder / "sae")
        yield SimpleNamespace(api=api, model=str(model), reference=Reference(model), sae=sae, address=server.address)


def prompt_ids(http, model, prompt, **body):
    reply = http.api.completions.create(model=model, prompt=prompt, max_tokens=1, extra_body=IDS | body)
    return reply.choices[0].prompt_token_ids


def test_a_text_gets_the_start_token_once_and_token_ids_never(http):
    bare = http.reference.encode(TEXT)
    assert START not in bare
    assert prompt_ids(http, "clamped", TEXT) == [START, *bare]
    assert prompt_ids(http, "clamped", f"<s>{TEXT}") == [START, *bare]
    assert prompt_ids(http, http.model, TEXT, **steered_by([CLAMP])) == [START, *bare]

    assert prompt_ids(http, "clamped", bare) == bare
    assert prompt_ids(http, "clamped", TEXT, add_special_tokens=False) == bare
    assert prompt_ids(http, "added", TEXT) == bare  # which does not run the SAE
    assert prompt_ids(http, http.model, TEXT) == bare


def test_a_chat_gets_it_too(http):
    def chat_ids(model):
        reply = http.api.chat.completions.create(model=model, messages=MESSAGES, max_tokens=1, extra_body=IDS)
        return reply.prompt_token_ids

    assert chat_ids("clamped") == [START, *chat_ids(http.model)]


@pytest.mark.parametrize("body", [{"prompt": TEXT}, {"messages": MESSAGES}], ids=["text", "chat"])
def test_tokenize_counts_it(http, body):
    def tokens(model):
        route = str(http.api.base_url.join("/tokenize"))
        return http.api.post(route, body=body | {"model": model}, cast_to=object)["tokens"]

    assert tokens("clamped") == [START, *tokens(http.model)]
    assert tokens("watched") == [START, *tokens(http.model)]


def test_a_monitor_of_a_feature_reads_the_text_with_it_over_http_and_grpc(http):
    ids = [START, *http.reference.encode(TEXT)]
    expected, _ = encoded(http.sae, http.reference.states(ids)[1, -1])
    [choice] = http.api.completions.create(model="watched", prompt=TEXT, max_tokens=1, extra_body=IDS).choices
    assert choice.prompt_token_ids == ids
    assert choice.readings == [pytest.approx(expected, abs=1e-4)]

    strongest = {"sae": "led", "feature": int(expected.argmax())}
    with grpc.insecure_channel(http.address) as channel:
        request = pb.GenerateRequest(prompt={"text": TEXT}, monitors=[strongest], max_tokens=1)
        [token] = SteerlineServiceStub(channel).Generate(request)
    assert list(token.readings) == pytest.approx([expected.max()], abs=1e-4)

    with sl.connect(http.address) as client, pytest.warns(match="any unmonitored call that you compare"):
        [row] = client.complete([TEXT], monitors=[sl.Monitor(**strongest)], max_tokens=1).to_dicts()
    assert row["prompt_ids"] == ids
    assert row["readings"] == [pytest.approx([expected.max()], abs=1e-4)]


def test_calibrate_refuses_a_feature_that_the_servers_sae_lacks(http):
    texts = [f"the cat {number}" for number in range(20)]
    monitor = sl.Monitor(sae="led", feature=24)
    with sl.connect(http.address) as client, pytest.raises(sl.SteerlineError, match="those of 'led' are 0-23"):
        client.calibrate(texts, [True, False] * 10, monitor, positions="1:", false_alarm_rate=0.5)


def test_an_echo_has_the_logprobs_that_follow_it_and_the_text_without_it(http):
    [choice] = http.api.completions.create(model="clamped", prompt=TEXT, echo=True, logprobs=0, max_tokens=0).choices
    ids = [START, *http.reference.encode(TEXT)]
    clamp = sl.Steer(**(CLAMP | {"sae": http.sae}))
    expected = http.reference.run(ids, len(ids), [clamp])[1]
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected[np.arange(len(ids) - 1), ids[1:]], abs=1e-3)
    assert (choice.text, choice.logprobs.text_offset) == (TEXT, [0, 0, 3, 7])
