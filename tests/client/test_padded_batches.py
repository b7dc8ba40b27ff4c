"""A tokenizer's output is read by its attention mask, and padded ids without one never pass in silence."""

import numpy as np
import polars as pl
import pytest
import torch
import transformers
from polars.testing import assert_frame_equal

import steerline as sl
from steerline_data.store.manifest import SHARD_ROWS
from support.reference import assert_states_equal

TEXTS = ["the cat", "the dog sat on the mat", "a cat sat"]
PAD = 1  # the tiny model's end token
PADDED_ROW = [0, 7, PAD, PAD]
FULL_ROW = [0, 7, 8, 9]
PADDED = [PADDED_ROW, FULL_ROW]
CHOICES = ["1", "2"]
pytestmark = pytest.mark.filterwarnings("error:.*pad")


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model(), pad_token="</s>")


@pytest.fixture(scope="module")
def states(reference):
    return np.array([reference.states(text)[:, -1] for text in TEXTS])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tensors", ["pt", "np", None])
def test_a_batch_is_read_at_each_text_s_own_last_token(client, tokenizer, states, side, tensors):
    batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors=tensors)
    one_by_one = [
        tokenizer(text, padding="max_length", max_length=30, padding_side=side, return_tensors=tensors)
        for text in TEXTS
    ]
    for given in (batch, dict(batch), one_by_one):
        assert_states_equal(client.capture(given, labels={"text": TEXTS}).to_numpy(), states)


def test_a_batch_goes_wherever_prompts_go(client, tokenizer, states):
    def batch(texts):
        return tokenizer(texts, padding="max_length", max_length=30, return_tensors="pt")

    assert client.tokenize(batch(TEXTS)) == client.tokenize(TEXTS)
    expected = states[:2].mean(axis=0) - states[2]
    np.testing.assert_allclose(client.extract(batch(TEXTS[:2]), batch(TEXTS[2:]))["direction"], expected, atol=1e-3)
    paired = client.extract([(batch(TEXTS[0]), batch(TEXTS[2])), (batch(TEXTS[1]), batch(TEXTS[2]))])
    np.testing.assert_allclose(paired["direction"], expected, atol=1e-3)

    where = {"layers": [1], "positions": "last"}
    patched = client.patch(batch(TEXTS), batch(TEXTS[::-1]), CHOICES, **where)
    assert_frame_equal(patched, client.patch(TEXTS, TEXTS[::-1], CHOICES, **where), abs_tol=1e-4)

    def continuation(prompt):
        return [token.token_id for token in client.generate(prompt, temperature=0, max_tokens=3)]

    assert continuation(batch(TEXTS[0])) == continuation(TEXTS[0])
    with pytest.raises(sl.SteerlineError, match="a batch of 3; use complete"):
        list(client.generate(batch(TEXTS)))


@pytest.mark.parametrize(
    ("ids", "sign"),
    [
        (PADDED, "prompt 0 ends in two pads"),
        ([[0, 7, 8, 9], [PAD, PAD, 0, 7]], "prompt 1 begins with two pads"),
        ([[0, 7, 8, 9], [0, 7, 8, PAD]], "prompt 1 ends in a pad .* where others do not"),
    ],
)
def test_a_bare_array_that_looks_padded_is_refused_and_lists_get_a_warning(client, ids, sign):
    for given in (torch.tensor(ids), np.array(ids), {"input_ids": torch.tensor(ids)}):
        with pytest.raises(sl.SteerlineError, match=f"{sign}.*attention_mask"):
            client.capture(given)
    with pytest.warns(match=sign):
        client.capture(ids)
    client.capture([sl.Prompt(token_ids=row) for row in ids])


def test_every_way_in_refuses_it(client, tmp_path):
    padded = torch.tensor(PADDED)
    texts = TEXTS[:2]
    for call in (
        lambda: client.tokenize(padded),
        lambda: client.score(padded, CHOICES),
        lambda: client.loss(padded, out=tmp_path / "loss"),
        lambda: client.patch(texts, padded, CHOICES),
        lambda: client.extract(padded, texts),
        lambda: client.extract(texts, padded),
        lambda: client.calibrate(padded, [True, False], sl.Monitor("held", layer=1), positions="last"),
        lambda: list(client.generate(padded[:1])),
    ):
        with pytest.raises(sl.SteerlineError, match="0 ends in two pads"):
            call()
    assert not list(tmp_path.iterdir())


def test_an_end_token_on_every_row_is_no_padding_and_fainter_signs_get_a_warning(client):
    client.capture(torch.tensor([[0, 7, PAD], [0, 8, PAD]]))
    for ids, sign in (([[PAD, 0, 7], [0, 7, 8]], "begins with a pad"), ([[7, 0, 0], [7, 8, 9]], "zeros")):
        with pytest.warns(match=sign):
            client.capture(torch.tensor(ids))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([[1, 0, 1]], "in the middle"),
        ([[0, 0, 0]], "leaves no token"),
        ([[1, 1]], "for each of its 3 tokens"),
        ([[1, 2, 2]], "a 0 or a 1"),
        ([[1, 1, 1]] * 2, "2 rows for the 1"),
    ],
)
def test_a_mask_that_is_not_one_of_padding_is_refused(client, mask, message):
    with pytest.raises(sl.SteerlineError, match=message):
        client.capture({"input_ids": [[0, 7, 8]], "attention_mask": mask})


@pytest.mark.parametrize("column", ["input_ids", "token_ids"])
def test_a_table_of_ids_is_read_by_its_mask(client, tokenizer, states, column):
    batch = tokenizer(TEXTS, padding=True)
    frame = pl.DataFrame({column: batch["input_ids"], "attention_mask": batch["attention_mask"]})
    assert_states_equal(client.capture(frame).to_numpy(), states)
    with pytest.warns(match="prompt 0 ends in two pads"):
        client.capture(frame.drop("attention_mask"))


@pytest.mark.parametrize("first_padded", [0, SHARD_ROWS + 3])
def test_any_block_of_a_streamed_table_gets_the_warning_and_only_one_does(client, monkeypatch, tmp_path, first_padded):
    monkeypatch.setattr("steerline.runner.corpus.BLOCK_ROWS", SHARD_ROWS)
    ids = [FULL_ROW if row < first_padded else PADDED_ROW for row in range(2 * SHARD_ROWS + 2)]
    with pytest.warns(match=f"prompt {first_padded} ends in two pads") as caught:
        client.dump(pl.DataFrame({"input_ids": ids}), tmp_path / "out", layers=[0])
    assert sum("two pads" in str(warning.message) for warning in caught) == 1
