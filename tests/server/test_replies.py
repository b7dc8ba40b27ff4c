"""The span `@reply` and the position `reply`."""

import numpy as np
import pytest

import steerline as sl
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
        client.loss([chat("the cat", "the dog")], on="reply", window=4)


@pytest.mark.parametrize(
    ("spans", "patched"), [({"a": "cat"}, ["cat"]), ({"a": "cat", "reply": "dog"}, ["cat", "dog"])]
)
def test_a_patch_takes_the_reply_by_default_only_where_the_user_named_it(client, spans, patched):
    prompt = chat("the cat", "the dog", spans=spans)
    source = chat("the park and the cat", "the dog", spans=spans)
    [tokens] = client.tokenize([prompt], pieces=True)
    table = client.patch([prompt], [source], [" Yes", " No"], by="position").filter(run="patched")
    assert [tokens.pieces[position].strip() for position in table["position"]] == patched
