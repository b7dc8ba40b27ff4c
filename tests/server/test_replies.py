"""The span `@reply` and the position `reply`."""

import shutil

import grpc
import numpy as np
import openai
import pytest
import transformers

import steerline as sl
from conformance.http_api import steered_by
from steerline.v1 import steerline_pb2 as pb
from support.forked import forked_server
from support.pieces import chat, spelled


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (chat("the cat", prefill="the dog"), "the dog"),
        (chat("the cat", "the dog"), " the dog"),
        (chat("the cat", "the cat", "the cat", "the cat"), " the cat"),
        (chat("the cat", "No", "the </s> cat", "the dog"), " the dog"),
        (chat("the cat", "the dog", spans={"reply": "cat"}), " cat"),
        (chat("the cat", prefill="the dog", spans={"reply": "cat"}), " cat"),
        (chat("the cat", "the dog", "the park"), None),
    ],
)
def test_the_reply_is_the_users_span_or_the_prefill_or_the_final_turn(client, prompt, expected):
    assert spelled(client, prompt).get("reply") == expected


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize(
    "prompt",
    [
        chat("the cat", prefill="the dog"),
        chat("the cat", "the cat", "the cat", "the cat"),
        sl.Prompt(token_ids=range(5, 15), spans={"reply": (4, 7)}),
    ],
)
def test_the_position_is_the_token_before_the_reply_and_all_after_it(client, vectors, prompt, bos):
    [tokens] = client.tokenize([prompt], bos=bos)
    before = tokens.spans["reply"].start - 1
    read = client.capture([prompt], layers=[0], positions="reply", bos=bos).scan().collect()
    assert read["position"].to_list() == list(range(before, tokens.count))

    cases = {
        positions: [sl.Steer("a", [1], positions=positions)] for positions in ("reply", f"{before}:,answer", "answer")
    }
    swept = client.sweep([prompt], [" the dog ran", " a cat sat"], cases=cases, vectors=vectors, bos=bos)
    _, named, counted, answer = swept["logprobs"].to_list()
    np.testing.assert_allclose(named, counted, atol=1e-4)
    assert not np.allclose(named, answer, atol=1e-3)


@pytest.mark.parametrize("scale", ["absolute", "relative"])
@pytest.mark.parametrize("context", [[5], [5, 6, 7]])
def test_a_steer_acts_on_the_same_tokens_in_a_generation_and_in_its_loss(client, vectors, context, scale):
    steering = {"steers": [sl.Steer("a", [1], positions="reply", scale=scale)], "vectors": vectors}
    tokens = list(client.generate(context, max_tokens=6, seed=0, logprobs=0, ignore_eos=True, **steering))
    ids = context + [token.token_id for token in tokens]
    replied = sl.Prompt(token_ids=ids, spans={"reply": (len(context), len(ids))})
    measured = client.loss([replied], on="@reply", per_token=True, **steering).filter(case="steered")
    np.testing.assert_allclose(measured["logprob"], [token.logprob for token in tokens], atol=1e-3)


def test_a_reply_that_is_missing_or_empty_stops_only_the_calls_that_need_it(client, vectors):
    with pytest.raises(sl.SteerlineError, match="no span @reply; give it a prefill"):
        client.loss(["the cat sat"], on="@reply")
    empty = chat("the cat", "")
    assert len(client.score([empty], [" Yes", " No"])) == 1
    with pytest.raises(sl.SteerlineError, match="its reply has no tokens"):
        client.score([empty], [" Yes", " No"], steers=[sl.Steer("a", [1], positions="reply")], vectors=vectors)


def test_windows_refuse_the_reply(client):
    with pytest.raises(sl.SteerlineError, match="or the reply; leave the window out"):
        client.loss([chat("the cat", "the dog")], steers=[sl.Steer("held", [1], positions="reply")], window=4)


@pytest.mark.parametrize("on", ["reply", "1, reply"])
def test_a_loss_is_not_on_the_position_but_on_the_span(client, stub, on):
    with pytest.raises(sl.SteerlineError, match="the reply's own tokens are @reply"):
        client.loss([chat("the cat", "the dog")], on=on)
    with pytest.raises(grpc.RpcError, match="the reply's own tokens are @reply"):
        list(stub.Loss(pb.LossRequest(prompts=[pb.Prompt(text="the cat")], on=on)))


def test_tokenize_names_only_the_spans_that_positions_can(stub):
    prompt = pb.Prompt(token_ids=[5, 6, 7], spans=[pb.Span(name="reply", start=1, stop=3)])
    [tokens] = stub.Tokenize(pb.TokenizeRequest(prompts=[prompt])).results
    assert list(tokens.spans) == list(tokens.encoding.spans) == [pb.Span(name="reply", start=1, stop=3, own_reply=True)]


def test_a_prefill_that_a_tokenizer_without_offsets_cannot_place_is_never_taken_for_none(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }};{% endfor %}")
    sl.Vectors({"held": {1: np.ones(64)}}).save(tmp_path / "held.safetensors")
    flags = ["--vectors", tmp_path / "held.safetensors", "--http-port", 0]
    with forked_server(folder, *flags) as server, sl.connect(server.address) as client:
        texts = client.complete([chat("the cat"), chat("the cat", prefill="the dog")], max_tokens=2, temperature=0)
        assert texts["prefill_tokens"].to_list() == [0, None]
        with pytest.raises(sl.SteerlineError, match="its prefill's tokens could not be found"):
            client.loss(texts, on="@reply")

        def continued(positions):
            body = {"continue_final_message": True, "add_generation_prompt": False}
            body |= steered_by([{"vector": "held", "layers": [1], "positions": positions}])
            messages = chat("the cat", "the dog").messages
            sampling = {"max_tokens": 2, "seed": 0}
            return api.chat.completions.create(model=model.id, messages=messages, extra_body=body, **sampling)

        with openai.OpenAI(base_url=server.url, api_key="none") as api:
            [model] = api.models.list()
            assert continued("answer").choices
            with pytest.raises(openai.BadRequestError, match="its reply has no tokens that can be found"):
                continued("reply")


@pytest.mark.parametrize(
    ("spans", "patched"), [({"a": "cat"}, ["cat"]), ({"a": "cat", "reply": "dog"}, ["cat", "dog"])]
)
def test_a_patch_takes_the_reply_by_default_only_where_the_user_named_it(client, spans, patched):
    prompt = chat("the cat", "the dog", spans=spans)
    source = chat("the park and the cat", "the dog", spans=spans)
    [tokens] = client.tokenize([prompt], pieces=True)
    table = client.patch([prompt], [source], [" Yes", " No"], by="position").filter(run="patched")
    assert [tokens.pieces[position].strip() for position in table["position"]] == patched
