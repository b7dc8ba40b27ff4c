"""From named spans to tokens."""

import numpy as np
import pytest

import steerline as sl
from conformance.scores import TEXTS
from support.pieces import assert_span_is_found_in_the_message, chat, spelled
from support.reference import assert_states_equal


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (
            sl.Prompt(TEXTS[0], spans={"a": "dog ran", "b": "ar", "c": (0, 3)}),
            {"a": " dog ran", "b": " park", "c": "the"},
        ),
        (sl.Prompt("<s>é😀 the cat", spans={"a": "cat"}), {"a": " cat"}),
        (chat("  the user sat ", spans={"a": "user", "b": (2, 5)}), {"a": "user", "b": " the"}),
        (chat("the cat", "No", "the dog", spans={"a": (4, 7), "b": "No"}), {"a": " dog", "b": " No"}),
        (
            chat("the </s> cat", prefill="the dog ", spans={"a": "cat", "b": "dog"}),
            {"a": " cat", "b": " dog", "prefill": "the dog ", "reply": "the dog "},
        ),
    ],
)
def test_a_span_has_the_tokens_that_hold_its_characters(client, prompt, expected):
    assert spelled(client, prompt) == expected


def test_a_word_that_the_template_writes_too_is_found_in_the_message(client):
    assert_span_is_found_in_the_message(client)


def test_spans_choose_what_is_read_steered_scored_and_generated(client, reference, vectors):
    prompt = sl.Prompt(TEXTS[0], spans={"who": "dog ran"})
    [tokens] = client.tokenize([prompt])
    start, stop = tokens.spans["who"].start, tokens.spans["who"].stop
    named = [sl.Steer("a", [1], positions="@who[0],last")]
    counted = [sl.Steer("a", [1], positions=f"{start},last")]
    ours = client.capture([prompt], positions="@who", steers=named, vectors=vectors).to_numpy()
    assert_states_equal(ours, reference.states(TEXTS[0], counted, vectors)[:, start:stop].swapaxes(0, 1))
    assert client.loss([prompt], on="@who[-1]", per_token=True)["position"].to_list() == [stop - 1]

    def generated_logprobs(steers):
        tokens = client.generate(prompt, steers=steers, vectors=vectors, temperature=0, logprobs=0)
        return [token.logprob for token in tokens]

    np.testing.assert_allclose(generated_logprobs(named), generated_logprobs(counted), atol=1e-4)


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ({"a": "the"}, "more than once"),
        ({"a": "zebra"}, "nowhere"),
        ({"a": (3, 999)}, "past the prompt's length"),
        ({"a": (3, 3)}, "its start and stop"),
        ({"prefill": "cat"}, "cannot name a span"),
    ],
)
def test_a_span_that_is_not_in_one_place_is_refused(spans, cause):
    with pytest.raises(sl.SteerlineError, match=cause):
        sl.Prompt(TEXTS[0], spans=spans)


@pytest.mark.parametrize(
    ("positions", "cause"),
    [("@b", "no span @b; its spans are @a, @prefill"), ("@a[1]", "the span has 1 tokens"), ("@prefill", "no tokens")],
)
def test_a_span_that_a_later_prompt_lacks_is_refused_before_any_work(client, tmp_path, positions, cause):
    good = chat("the dog ran", prefill="No", spans={"a": "dog ran", "b": "the"})
    with pytest.raises(sl.SteerlineError, match=f"id '300'.*{cause}"):
        client.dump([good] * 300 + [sl.Prompt("the cat", spans={"a": "cat"})], tmp_path / "out", positions=positions)
    assert not (tmp_path / "out").exists()


def test_a_span_whose_last_token_a_choice_changes_is_refused(client):
    with pytest.raises(sl.SteerlineError, match="merges with a choice"):
        client.tokenize([sl.Prompt("the dog and the ca", spans={"a": "the ca"})], ["t", "r"])
