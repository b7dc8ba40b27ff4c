"""A tokenizer that adds no BOS, as GPT-2's: `bos`, the attention sink at position 0, and SAEs that want a BOS."""

import shutil
import warnings

import grpc
import numpy as np
import polars as pl
import pytest
import transformers
from polars.testing import assert_frame_equal
from tokenizers import processors

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from steerline.v1.steerline_pb2_grpc import SteerlineServiceStub
from steerline.wire import table_from_wire
from steerline_cli.output.rows import show_first
from steerline_data.specs import CaptureSpec
from support.forked import forked_server
from support.random_saes import random_sae
from support.reference import assert_states_equal, encoded

BOS = 0
TEXTS = ["the cat sat", "<s>the dog ran"]
CHOICES = [" Yes", " No"]
WORDS = [(" cat", " dog"), (" sat", " ran"), (" mat", " park"), (" Yes", " No"), (" High", " Low")]
pytestmark = pytest.mark.filterwarnings("ignore:.* cannot be told from chance")


def sae_with_bos(name):
    sae = random_sae("resid_post", 1, 64)
    return sl.Sae(sae.weights, sae.settings.model_copy(update={"bos": True}), name)


@pytest.fixture(scope="module")
def bare_server(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("bare") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ bos_token }}", "")
    tokenizer.save_pretrained(folder)
    with forked_server(folder, "--data-dir", folder.parent / "data") as process:
        process.data_dir = folder.parent / "data"
        yield process


@pytest.fixture(scope="module")
def bare(bare_server):
    with sl.connect(bare_server.address) as client:
        yield client


def test_bos_leads_each_text_and_chat_once_and_leaves_token_ids_as_they_are(bare):
    prompts = [*TEXTS, [{"role": "user", "content": "the cat"}], [5, 6]]
    plain = [tokens.token_ids for tokens in bare.tokenize(prompts, pieces=True)]
    led = [tokens.token_ids for tokens in bare.tokenize(prompts, pieces=True, bos=True)]
    assert [ids[0] == BOS for ids in plain] == [False, True, False, False]
    text, text_with_bos, chat, _ = plain
    assert led == [[BOS, *text], text_with_bos, [BOS, *chat], [5, 6]]


def test_every_call_under_bos_equals_the_same_on_a_tokenizer_that_adds_one(bare, client, vectors):
    text = sl.Prompt("the cat sat", spans={"who": "cat"})
    source = sl.Prompt("the dog sat", spans={"who": "dog"})
    grid = {"vectors": vectors, "alphas": [1], "layers": [1], "positions": "@who"}
    calls = [
        lambda model, **bos: model.score([text], CHOICES, **bos),
        lambda model, **bos: model.sweep([text], CHOICES, **grid, **bos),
        lambda model, **bos: model.loss([text], **grid, **bos),
        lambda model, **bos: model.patch([text], [source], CHOICES, **bos),
        lambda model, **bos: model.complete([text], temperature=0, **grid, **bos),
        lambda model, **bos: model.capture(["the cat sat on it"], positions="all", window=3, **bos).scan().collect(),
    ]
    for call in calls:
        assert_frame_equal(call(bare, bos=True), call(client, bos=False), abs_tol=1e-4)


def test_bos_is_recorded_and_a_folder_resumes_only_under_the_same(bare, bare_server, steerline, tmp_path):
    (tmp_path / "p.txt").write_text("the cat\n")
    steerline("dump", tmp_path / "p.txt", "--server", bare_server.address, "--bos", "--out", tmp_path / "out")
    bare.dump_on_server(["the cat"], "led", bos=True)
    for folder in (tmp_path / "out", bare_server.data_dir / "led"):
        assert sl.load(folder).manifest.request["bos"] is True
        with pytest.raises(sl.SteerlineError, match="bos True, not None"):
            bare.dump(["the cat"], folder)


@pytest.mark.parametrize("pool", [None, "mean"])
def test_extract_leads_all_texts_when_one_would_be_read_at_position_0(bare, client, pool):
    pairs = [*WORDS, ("the cat sat", "the dog ran")]
    assert bare.tokenize([" cat"])[0].count == 1
    fitted = bare.extract(pairs, name="v", pool=pool)
    assert_states_equal(fitted["v"], client.extract(pairs, name="v", pool=pool)["v"])
    assert fitted.metadata["bos"] == "true"
    assert "bos" not in bare.extract(pairs[-1:], pool=pool).metadata


def test_extract_refuses_token_ids_at_position_0(bare):
    with pytest.raises(sl.SteerlineError, match="prompt 1 would be read at position 0"):
        bare.extract([[5, 6]], [[7]])


def test_the_command_says_that_it_led_the_texts(steerline, bare_server, tmp_path):
    pl.DataFrame(WORDS, schema=["positive", "negative"], orient="row").write_ndjson(tmp_path / "words.jsonl")
    out = tmp_path / "v.safetensors"
    said = steerline("vectors", "extract", tmp_path / "words.jsonl", "--server", bare_server.address, "--out", out)
    assert "start token" in said.stderr
    assert sl.Vectors.load(out).metadata["bos"] == "true"


@pytest.mark.parametrize("pool", [None, "mean"])
def test_fit_leaves_out_the_states_at_position_0_and_counts_them(bare, pool):
    leads = ["the", "so", "in the", "on the", "is it", "and"]
    later = [sl.Prompt(f"{lead}{word}", spans={"w": word}) for lead in leads for word in WORDS[0]]
    first = [sl.Prompt(f"{word} ran", spans={"w": word}) for word in WORDS[0]]

    def fit(prompts):
        dump = bare.capture(prompts, positions="@w", pool=pool)
        return sl.fit(dump, [True, False] * (len(prompts) // 2), folds=2)

    with pytest.warns(match="2 of 14 states are at position 0"):
        fitted = fit(first + later)
    assert_states_equal(fitted["direction"], fit(later)["direction"])
    assert fitted.metadata["left_out_at_position_0"] == "2"
    with pytest.raises(sl.SteerlineError, match=r"every state is at position 0.*--bos"):
        fit(first)


def test_an_sae_gets_its_start_token_in_a_dump(bare, reference):
    sae = sae_with_bos("led")
    results = bare.capture(TEXTS[:1], encode=sae, positions="1:")
    expected = []
    for state in reference.states(TEXTS[0])[1, 1:]:  # at the SAE's layer, after the start token
        activations, *_ = encoded(sae, state)
        expected.append(activations.max())
    np.testing.assert_allclose(results.scan().collect()["activations"].list.first(), expected, atol=1e-4)
    assert results.manifest.request["bos"] is True


@pytest.mark.filterwarnings("error:SAE")
def test_positions_that_an_sae_s_start_token_moves_get_a_warning(bare):
    sae = sae_with_bos("led")
    for positions in ("2", ":2", "2:", "1:-1"):
        with pytest.warns(match=f"positions '{positions}' count it"):
            bare.capture(TEXTS[:1], encode=sae, positions=positions)
    clamp = sl.Steer(sae=sae, feature=3, op="clamp", alpha=4, positions="1")
    with pytest.warns(match="positions '1' count it"):
        bare.sweep(TEXTS[:1], CHOICES, cases={"clamped": [clamp]})
    for positions in ("last", "all", "1:", "-2:"):
        bare.capture(TEXTS[:1], encode=sae, positions=positions)
    bare.capture(TEXTS[:1], encode=sae, positions="2", bos=True)


def test_the_tokens_that_are_shown_have_an_sae_s_start_token(bare, capsys):
    sae = sae_with_bos("led")
    show_first(bare, [sl.Prompt(TEXTS[0])], CaptureSpec(positions="2", encode="led"), [sae])
    shown = [line.split() for line in capsys.readouterr().out.splitlines()]
    [read] = bare.capture(TEXTS[:1], encode=sae, positions="2", bos=True).scan().collect()["token_id"]
    assert shown[0][-1] == "'<s>'"
    assert shown[2][:3] == ["*", "2", str(read)]  # the mark of a token that is read, its position and its id


def test_a_clamp_gets_it_with_its_baseline_and_warns_where_there_is_none(bare, client):
    clamp = [sl.Steer(sae=sae_with_bos("led"), feature=3, op="clamp", alpha=4)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "SAE")
        for call in (
            lambda model: model.sweep(TEXTS[:1], CHOICES, cases={"clamped": clamp}),
            lambda model: model.complete(TEXTS[:1], cases={"clamped": clamp}, temperature=0),
        ):
            assert_frame_equal(call(bare), call(client), abs_tol=1e-4)
    with pytest.warns(match="give bos=True"):
        scored = bare.score(TEXTS[:1], CHOICES, steers=clamp)
    assert_frame_equal(scored, client.score(TEXTS[:1], CHOICES, steers=clamp), abs_tol=1e-4)


def test_a_caller_without_the_sdk_gets_it_too(bare, bare_server, client):
    sae = sae_with_bos("raw")
    clamp = sl.Steer(sae=sae, feature=3, op="clamp", alpha=4)
    expected = client.sweep(TEXTS[:1], CHOICES, cases={"clamped": [clamp]})["probs"].to_list()
    bare.capture(TEXTS[:1], encode=sae)  # which uploads it
    asked = {"prompts": [pb.Prompt(text=TEXTS[0])], "choices": CHOICES, "vector_sets": [sae.hash]}
    with grpc.insecure_channel(bare_server.address) as channel:
        stub = SteerlineServiceStub(channel)
        [scored] = stub.Score(pb.ScoreRequest(**asked, steers=[clamp.describe(4)])).results
        replies = stub.Sweep(pb.SweepRequest(**asked, cases=[{"name": "c", "steers": [clamp.describe(4)]}]))
        swept = pl.concat(pl.DataFrame(table_from_wire(reply.arrow)) for reply in replies if reply.arrow)
    np.testing.assert_allclose(list(scored.probs), expected[1], atol=1e-4)
    np.testing.assert_allclose(swept["probs"].to_list(), expected, atol=1e-4)
