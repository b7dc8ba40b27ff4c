"""The table of `complete`, as the prompts of other calls."""

import json
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import steerline as sl
from steerline_cli.main import app
from support.pieces import chat

RELEASES = Path(__file__).parents[1] / "fixtures/releases"
PROMPTS = [
    sl.Prompt("the cat sat", id="text"),
    chat("the park", "No", "the dog", id="chat"),
    chat("the cat", prefill="the dog ran", id="prefilled"),
    sl.Prompt(token_ids=[5, 6, 7], id="ids"),
]
WITH_ITS_OWN_REPLY = sl.Prompt(token_ids=range(5, 12), spans={"reply": (2, 4)}, id="own reply")
STEERS = [sl.Steer("a", [1], positions="reply")]


@pytest.fixture(scope="module")
def folder(client, vectors, tmp_path_factory):
    out = tmp_path_factory.mktemp("generated") / "texts"
    labels = {"topic": list("wxyz")}
    client.complete(PROMPTS, cases={"a": STEERS}, vectors=vectors, n=2, max_tokens=4, seed=0, labels=labels, out=out)
    return out


@pytest.fixture(scope="module")
def table(folder):
    return sl.load(folder).scan().collect()


def test_the_table_has_each_prompts_tokens_and_question(client, table):
    first = table.unique("row", keep="first", maintain_order=True)
    tokens = client.tokenize(PROMPTS, pieces=True)
    assert first["prompt_ids"].to_list() == [prompt.token_ids for prompt in tokens]
    assert first["question"].to_list() == ["the cat sat", "the dog", "the cat", None]
    assert first["prefill_tokens"].to_list() == [0, 0, len(tokens[2].spans["prefill"]), 0]


@pytest.mark.parametrize("prompt", [*PROMPTS, WITH_ITS_OWN_REPLY], ids=lambda prompt: prompt.id)
def test_loss_gives_the_logprobs_with_which_the_tokens_were_generated(client, vectors, prompt):
    options = {"steers": STEERS, "vectors": vectors}
    sampling = {"max_tokens": 5, "seed": 1, "bos": True}
    generated = list(client.generate(prompt, logprobs=0, **sampling, **options))
    texts = client.complete([prompt], **sampling, **options)
    measured = client.loss(texts, on="@reply", per_token=True, **options).filter(case="steered")
    assert measured["token_id"].to_list() == [token.token_id for token in generated]
    np.testing.assert_allclose(measured["logprob"], [token.logprob for token in generated], atol=1e-3)


def test_a_frame_results_and_a_folder_are_the_same_prompts(client, folder, table):
    expected = (table["prompt_ids"].list.concat(table["token_ids"])).to_list()
    for given in (table, table.lazy(), sl.load(folder), folder, str(folder)):
        assert [tokens.token_ids for tokens in client.tokenize(given, pieces=True)] == expected
    assert [list(prompt.token_ids) for prompt in sl.read_prompts(folder)] == expected


def test_the_id_the_case_and_the_sample_travel_on_beside_the_new_calls_own(client, vectors, table):
    joined = table.join(pl.DataFrame({"id": ["chat", "ids"], "nll": [1, 2]}), on="id", maintain_order="left")
    losses = client.loss(joined, on="@reply", steers=STEERS, vectors=vectors, labels=["topic", "alpha"])
    steered = losses.filter(case="steered")
    assert steered["id"].to_list() == [str(row) for row in range(8)]
    carried = steered.select("reply_id", "reply_case", "reply_sample", "topic", "reply_alpha")
    assert carried.rows() == joined.select("id", "case", "sample", "topic", "alpha").rows()
    assert steered["tokens"].to_list() == joined["token_ids"].list.len().to_list()


def test_the_other_methods_take_it(client, table):
    plain = table.filter(pl.col("case").is_null())
    steered = table.filter(case="a")
    means = {"layers": [1], "positions": "@reply", "pool": "mean"}
    difference = client.capture(steered, **means).to_numpy().mean(0) - client.capture(plain, **means).to_numpy().mean(0)
    with warnings.catch_warnings(action="ignore"):  # a random model's choices and directions earn warnings
        np.testing.assert_allclose(client.extract(steered, plain, **means)["direction"][1], difference[0], atol=1e-4)
        assert client.score(plain, [" Yes", " No"])["reply_id"].to_list() == plain["id"].to_list()
        patched = client.patch(plain, steered, [" Yes", " No"], layers=[1], positions="last")
    assert len(patched) == 3 * len(plain)
    continued = client.complete(plain, max_tokens=1)
    assert continued["prompt_ids"].to_list() == plain["prompt_ids"].list.concat(plain["token_ids"]).to_list()
    assert continued["prefill_tokens"].to_list() == (plain["prefill_tokens"] + plain["token_ids"].list.len()).to_list()
    assert len(list(client.generate(plain.head(1), max_tokens=1))) == 1


def test_a_stop_string_is_among_the_tokens_though_not_in_the_text(client):
    greedy = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
    tokens = list(client.generate("the cat sat", **greedy))
    stopped = client.complete(["the cat sat"], stop="".join(token.text for token in tokens[:3]), **greedy)
    assert stopped["text"].to_list() == [""]
    ids = client.loss(stopped, on="@reply", per_token=True)["token_id"].to_list()
    assert ids and ids == stopped["token_ids"][0].to_list()


def test_a_row_without_a_token_is_left_out_and_the_others_keep_their_numbers(client, vectors, table):
    monitor = sl.Monitor("a", 1, above=-1e9)
    withheld = client.complete(["the cat"], monitors=[monitor], vectors=vectors)
    with pytest.warns(UserWarning, match="row 0 has no generated token"):
        losses = client.loss(pl.concat([withheld, table.head(1)], how="diagonal"), on="@reply")
    assert losses["row"].to_list() == [1]


def test_extract_leaves_out_a_row_without_a_token(client, vectors, table):
    withheld = client.complete(["the cat"], monitors=[sl.Monitor("a", 1, above=-1e9)], vectors=vectors)
    plain = table.filter(pl.col("case").is_null())
    steered = table.filter(case="a")
    with warnings.catch_warnings(action="ignore"):
        expected = client.extract(steered, plain, layers=[1])
        extracted = client.extract(pl.concat([withheld, steered], how="diagonal"), plain, layers=[1])
    np.testing.assert_allclose(extracted["direction"][1], expected["direction"][1], atol=1e-4)
    assert extracted.metadata["skipped"] == '["0"]'


def test_a_label_takes_the_place_of_a_column_about_the_prompt(client):
    texts = client.complete(["the cat"], max_tokens=2, labels={"Question": ["mine"]})
    assert [name for name in texts.columns if name.lower() == "question"] == ["Question"]
    assert len(client.loss(texts, on="@reply")) == 1
    for label in ({"prompt_ids": [[1, 2]]}, {"prefill_tokens": [1]}):
        texts = client.complete(["the cat"], max_tokens=2, labels=label)
        assert texts.select(*label).to_dict(as_series=False) == label
        with pytest.raises(sl.SteerlineError, match="a label took the place"):
            client.loss(texts)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("098b7c4/generate", "without their prompts: an earlier Steerline wrote it"),
        ("16145fc/results/texts.parquet", "without their prompts"),
        ("098b7c4/score", "a score hold no prompts"),
        ("098b7c4/generate_unfinished", "is incomplete"),
        ("098b7c4/questions.txt", "sl.read_prompts"),
    ],
)
def test_results_without_prompts_are_refused(client, path, cause):
    with pytest.raises(sl.SteerlineError, match=cause):
        client.loss(RELEASES / path)


def test_the_command_takes_the_folder_or_a_file(server, client, folder, table, tmp_path):
    def loss(*args):
        arguments = ["loss", *map(str, args), "--on", "@reply", "--server", server.address]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    expected = client.loss(table, on="@reply", labels=["topic"])
    table.write_parquet(tmp_path / "texts.parquet")
    table.write_ndjson(tmp_path / "texts.jsonl")
    for number, given in enumerate([folder, tmp_path / "texts.parquet", tmp_path / "texts.jsonl"]):
        out = tmp_path / str(number)
        assert loss(given, "--keep", "topic", "--out", out).exit_code == 0
        written = sl.load(out).scan().collect()
        assert written.drop("nll", "kl").equals(expected.drop("nll", "kl"))
        np.testing.assert_allclose(written["nll"], expected["nll"], atol=1e-4)
    with pytest.raises(sl.SteerlineError, match="--chat, --system and --prefill cannot change"):
        loss(folder, "--chat", "--out", tmp_path / "chat")


def test_a_named_column_is_read_alone(folder, table):
    prompts = sl.read_prompts(folder, text_column="finish_reason", ignore_column=["id"])
    assert [prompt.text for prompt in prompts] == table["finish_reason"].to_list()


@pytest.mark.parametrize(
    "others", [{"prompt_ids": [1, 2]}, {"finish_reason": "stop"}, {"finish_reason": "stop", "text": None}]
)
def test_token_ids_beside_only_some_columns_of_complete_are_prompts_by_themselves(others, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text(json.dumps({"token_ids": [1, 2, 3, 4], **others}))
    [prompt] = sl.read_prompts(file)
    assert (list(prompt.token_ids), prompt.spans) == ([1, 2, 3, 4], {})
