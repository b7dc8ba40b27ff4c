"""Sites, cases, the lens and SAEs through a real server, and what it refuses."""

import asyncio

import numpy as np
import polars as pl
import polars.testing
import pytest
import torch

import steerline as sl
from conformance.scores import TEXTS
from steerline.v1 import steerline_pb2 as pb
from steerline_data.generating import Sampling
from support.forked import forked_client
from support.random_saes import KINDS, random_sae
from support.reference import Reference, assert_scores_equal, assert_states_equal, encoded

YES_NO = [" Yes", " No"]
HEADS = sl.Vectors({"h": np.random.default_rng(3).normal(size=(4, 64))}, site="heads")


@pytest.fixture(scope="module")
def gptj(tiny_model):
    """A model whose head has a bias, and whose attention and MLP run side by side."""
    with forked_client(tiny_model("gptj")) as client:
        yield client


@pytest.fixture
def falcon(tiny_model):
    with forked_client(tiny_model("falcon")) as client:
        yield client


def test_chosen_heads_are_read_side_by_side_and_projected_as_one_vector(client, reference):
    expected = reference.states(TEXTS[0], site="heads")[:, -1].reshape(4, 4, 16)[:, [3, 1]].reshape(4, 32)
    ours = client.capture(TEXTS[:1], site="heads", heads=[3, 1])
    assert_states_equal(ours.to_numpy()[0], expected)
    assert set(ours.scan().collect()["site"]) == {"heads"}
    direction = HEADS["h"].reshape(4, 4, 16)[:, [3, 1]].reshape(4, 32)
    readings = (expected * direction).sum(1) / np.linalg.norm(direction, axis=1)
    ours = client.capture(TEXTS[:1], site="heads", heads=[3, 1], project=["h"], vectors=HEADS).to_numpy()[0, :, 0]
    np.testing.assert_allclose(ours, readings, atol=1e-4)
    [token] = client.generate(
        TEXTS[0], monitors=[sl.Monitor("h", 2, site="heads", heads="3,1")], vectors=HEADS, max_tokens=1
    )
    assert token.readings == pytest.approx([readings[2]], abs=1e-4)


@pytest.mark.parametrize(
    "grid", [{"alphas": [-1, 2], "heads": [2], "site": "heads"}, {"op": "zero", "site": "mlp_out"}]
)
def test_a_grid_at_a_site_equals_the_reference_and_its_own_cases(client, reference, grid):
    table = client.sweep(TEXTS[:1], YES_NO, HEADS, layers=[0, 2], **grid)
    steer = {name: value for name, value in grid.items() if name != "alphas"}
    cases = {}
    for row in table[1:].to_dicts():
        cases[row["case"]] = [sl.Steer(row["vector"], [row["layer"]], alpha=row["alpha"] or 1, **steer)]
    assert table["site"].to_list() == [None, *[grid["site"]] * len(cases)]
    for row in table.to_dicts():
        assert_scores_equal(row, reference.logprobs(TEXTS[0], YES_NO, cases.get(row["case"], ()), HEADS))
    named = client.sweep(TEXTS[:1], YES_NO, cases=cases, vectors=HEADS)
    assert named.select(pl.col(pl.String, pl.Int32), "alpha").equals(table.select(pl.col(pl.String, pl.Int32), "alpha"))


def test_cases_compute_their_background_once(stub):
    def work(first, count):
        asked = {"vectors": ["held"], "layers": [2], "alphas": range(1, count + 1), "positions": "last"}
        request = pb.SweepRequest(
            prompts=[{"token_ids": range(first, first + 30)}],
            choices=["1", "2"],
            background=[{"vector": "held", "layers": [1]}],
            **asked,
        )
        return list(stub.Sweep(request))[-1].usage.computed_tokens

    assert work(343, 1) == 30 + 1 / 4
    assert work(344, 400) == 30 + 400 / 4


def test_kl_is_from_the_baseline_in_every_batch_of_a_long_sweep(client, vectors):
    asked = {"layers": [0], "vectors": [vectors, "a"]}
    many = client.sweep([list(range(2, 102))], YES_NO, alphas=np.linspace(0.01, 2, 400), **asked)
    alone = client.sweep([list(range(2, 102))], YES_NO, alphas=[2], **asked)
    assert many["kl"][0] == 0
    assert many["kl"][-1] == pytest.approx(alone["kl"][1], abs=1e-4)
    assert alone["kl"][1] > 0.01
    assert client.sweep(TEXTS, YES_NO, alphas=[2], logprobs=False, **asked)["kl"].is_null().all()


def head_of(reference, states):
    with torch.no_grad():
        return reference.model.lm_head(reference.model.get_decoder().norm(torch.tensor(states)))


def test_the_lens_reads_a_state_as_if_it_were_the_last(client, reference):
    table = client.capture(TEXTS[:1], site="resid_mid", lens=3).scan().collect()
    top = head_of(reference, reference.states(TEXTS[0], site="resid_mid")[:, -1]).log_softmax(-1).topk(3)
    assert table["top_ids"].to_list() == top.indices.tolist()
    assert table["top_tokens"][0].to_list() == [reference.tokenizer.decode([id]) for id in top.indices[0]]
    np.testing.assert_allclose(table["top_logprobs"].to_list(), top.values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["gptj", "falcon"])
def test_the_lens_of_a_direction_is_free_of_the_heads_biases(tiny_model, vectors, family, request):
    client = request.getfixturevalue(family)
    model = Reference(tiny_model(family)).model
    normed = torch.nn.functional.layer_norm(torch.tensor(vectors["a"]), [64]) * model.transformer.ln_f.weight
    top = (normed @ model.lm_head.weight.T).detach().topk(5)
    table = client.lens(vectors, 5).filter(vector="a")
    assert table["top_ids"].to_list() == top.indices.tolist()
    np.testing.assert_allclose(table["top_logits"].to_list(), top.values, atol=1e-3, rtol=0)

    # The lens of a state keeps the biases, so at the last layer it gives the model's own next token.
    of_last_state = client.capture([[5, 6]], layers=[3], lens=1).scan().collect()
    generated = client.complete([[5, 6]], max_tokens=1, temperature=0)
    assert of_last_state["top_ids"].to_list() == generated["token_ids"].to_list()


@pytest.mark.parametrize("kind", range(len(KINDS)))
def test_a_dump_of_features_is_sparse_with_the_strongest_first(client, reference, tmp_path, kind):
    sae = random_sae("neurons", 2, 96, kind)
    states = reference.states(TEXTS[2], site="neurons")[2]
    expected = np.array([features for features, _ in (encoded(sae, state) for state in states)])
    table = client.dump(TEXTS[2:], tmp_path, encode=sae, positions="all").scan().collect()
    pooled = client.capture(TEXTS[2:], encode=sae, pool="mean").scan().collect()
    assert table.select("site", "layer").unique().rows() == [("neurons", 2)]
    for row, dense in zip([*table.to_dicts(), *pooled.to_dicts()], [*expected, expected[1:].mean(0)], strict=True):
        assert row["features"] == np.argsort(-dense)[: np.count_nonzero(dense)].tolist()
        np.testing.assert_allclose(row["activations"], dense[row["features"]], atol=1e-4)


def test_complete_gives_each_case_the_text_that_generate_does(client, server, vectors, tmp_path):
    asked = {"vectors": vectors, "max_tokens": 4, "ignore_eos": True}
    background = [sl.Steer("b", [3])]
    grid = {"alphas": [1, 3], "layers": [1], "seed": 5}
    table = client.complete(TEXTS * 9, background=background, out=tmp_path, **grid, **asked)
    assert table["row"].to_list() == np.repeat(range(27), 5).tolist()
    for row in table[::11].to_dicts():
        steers = list(background)
        if row["case"]:
            steers.append(sl.Steer(row["vector"], [1], alpha=row["alpha"]))
        seed = Sampling(seed=5).seed_of("row", row["row"])
        tokens = client.generate(TEXTS[row["row"] % 3], steers=steers, seed=seed, **asked)
        assert row["token_ids"] == [token.token_id for token in tokens]

    async def in_memory():
        async with sl.AsyncClient(server.address) as other:
            return await other.complete(TEXTS * 9, background=background, **grid, **asked)

    assert asyncio.run(in_memory()).equals(table)
    assert client.complete(TEXTS, steers=background, **asked)["case"].to_list() == ["steered"] * 3


JOBS = {
    "loss": lambda on, texts, **more: on.loss(texts, vectors=["held"], alphas=[1, 2], **more),
    "patch": lambda on, texts, **more: on.patch(texts, [ids[::-1] for ids in texts], YES_NO, **more),
    "complete": lambda on, texts, **more: on.complete(
        texts, vectors=["held"], alphas=[1], seed=0, max_tokens=2, **more
    ),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_job_resumes_with_only_its_missing_shard_and_refuses_another_request(client, tmp_path, job):
    texts = [[5, 6, 7 + row] for row in range(70)]
    labels = {"odd": [row % 2 for row in range(70)]}
    first = job(client, texts, out=tmp_path, labels=labels)
    kept, *_, lost = sorted(tmp_path.glob("part-*"))
    lost.unlink()
    written = kept.stat().st_mtime_ns
    reports = []
    again = job(client, texts, out=tmp_path, labels=labels, progress=lambda done, total: reports.append((done, total)))
    pl.testing.assert_frame_equal(again, first, abs_tol=1e-4)
    assert kept.stat().st_mtime_ns == written
    assert reports == sorted(reports)
    done_at_first, _ = reports[0]
    assert done_at_first > 0
    assert reports[-1] == (70, 70)
    with pytest.raises(sl.SteerlineError, match="holds a different request"):
        job(client, texts[::-1], out=tmp_path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"vector": "h", "layers": [1]}, "'h' comes from the heads, and 'resid_post' is in the residual stream"),
        ({"vector": "s", "layers": [1], "site": "heads"}, "'s' comes from the residual stream"),
        ({"vector": "a", "layers": [1], "site": "neurons"}, "has the width 64, and 'neurons' has 96"),
        ({"vector": "a", "layers": [1], "heads": [1]}, "heads go with the site 'heads'"),
        ({"vector": "h", "layers": [1], "site": "heads", "heads": [4]}, "heads are 0-3"),
        ({"vector": "a", "layers": [1], "site": "hook_z"}, "use one of resid_pre, q, k, v, heads"),
        ({"vector": "a", "layers": [1], "op": "zero"}, "takes no vector"),
        ({"vector": ["a", "b"], "layers": [1]}, "go with op 'project_out'"),
        ({"sae": "other", "feature": 1}, "SAE 'other' is unknown"),
        ({"sae": random_sae("resid_post", 1, 64), "feature": 24}, "feature 24 is out of range"),
        ({"sae": random_sae("resid_post", 1, 64), "feature": 1, "layers": [1]}, "its own site and layer"),
        ({"sae": random_sae("resid_post", 1, 96), "feature": 1}, "made for another model"),
        ({"sae": random_sae("resid_post", 4, 64), "feature": 1}, "made for another model"),
    ],
)
def test_a_steer_that_does_not_fit_is_refused(client, vectors, fields, cause):
    sets = [vectors, HEADS, sl.Vectors({"s": vectors["a"]}, site="mlp_out")]
    with pytest.raises(sl.SteerlineError, match=cause):
        client.score(TEXTS, YES_NO, steers=[sl.Steer(**fields)], vectors=sets)


def test_a_site_that_the_model_lacks_is_refused_with_those_that_it_has(gptj):
    cause = "no site 'resid_mid'; its sites are resid_pre, q, k, v, heads, attn_out, neurons, mlp_out, resid_post"
    with pytest.raises(sl.SteerlineError, match=cause):
        gptj.capture(TEXTS, site="resid_mid")


@pytest.mark.parametrize(("positions", "on"), [("last", "1:"), ("answer", "1:"), ("5:", "1:6")])
def test_a_loss_under_a_steer_that_could_change_nothing_is_refused(client, positions, on):
    with pytest.raises(sl.SteerlineError, match="would change nothing"):
        client.loss(TEXTS, steers=[sl.Steer("held", [1], positions=positions)], on=on)


def test_a_set_keeps_its_site_through_a_file_and_arithmetic(tmp_path, vectors):
    HEADS.save(tmp_path / "h.safetensors")
    loaded = sl.Vectors.load(tmp_path / "h.safetensors")
    assert loaded == HEADS
    assert loaded.metadata == {}
    assert (-loaded * 2).site == "heads"
    assert loaded.hash != sl.Vectors(HEADS).hash
    with pytest.raises(sl.SteerlineError, match="pass them as two sets"):
        loaded | sl.Vectors(vectors, site="resid_pre")
