"""Patching against the reference, through a real server."""

from itertools import product

import numpy as np
import pytest
import torch

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from support.reference import Reference, assert_scores_equal

STEM = np.random.default_rng(7).integers(2, 300, 9).tolist()
YES_NO = [" Yes", " No"]


@pytest.fixture(scope="module", params=["llama", "gpt2", "gemma2", "falcon"])
def pair(request, tiny_model):
    with sl.launch(tiny_model(request.param)) as client:
        yield client, Reference(tiny_model(request.param))


def patched_logprobs(reference, prompt, source, choices, site, layers, heads, places, steers=(), vectors=None):
    states = torch.tensor(reference.run(source, len(source), steers, vectors, site)[0])

    def patch(layer, rows):
        for (here, there), head in product(places.items(), heads if layer in layers else ()):
            rows[here].view(4, -1)[head] = states[layer, there].view(4, -1)[head]

    logprobs = []
    for ending in reference.split(prompt, choices)[1]:
        run = reference.run([*prompt, *ending[:-1]], len(prompt), steers, vectors, site, patch)[1]
        logprobs.append(run[len(prompt) - 1 :][range(len(ending)), ending].sum())
    return np.array(logprobs)


@pytest.mark.parametrize("seed", range(10))
def test_random_grids_equal_the_reference(pair, vectors, seed):
    (client, reference), rng = pair, np.random.default_rng(seed)
    sites = client.info().sites
    site = "heads" if seed >= 7 else sites[seed % len(sites)]
    by = [axis for axis in ("layer", "position", "head")[: 2 + (site == "heads")] if rng.random() < 0.7]
    heads, layers = [3, 1] if site == "heads" and seed % 2 else [], [[0, 3], [2, 1]][seed % 2]
    steers = [sl.Steer("a", [1], positions=["all", "-6:"][seed % 2])] * (seed % 3 == 0)
    sources = [[*STEM[:at], 301, *STEM[at + 1 :]] for at in (0, 5)]
    prompts = [sl.Prompt(token_ids=STEM, choices=own) for own in (YES_NO, [" the cat", " the dog", "1"])]
    table = client.patch(prompts, sources, site=site, by=by, layers=layers, heads=heads, steers=steers, vectors=vectors)

    sizes = {"layer": 2, "position": len(STEM), "head": len(heads) or 4}
    assert table["run"].to_list() == ["prompt", "source", *["patched"] * int(np.prod([sizes[a] for a in by]))] * 2
    assert len(table.unique(["row", "run", *by])) == len(table)
    for row in table.to_dicts():
        source, choices = sources[row["row"]], prompts[row["row"]].choices
        if row["run"] != "patched":
            expected = reference.logprobs(STEM if row["run"] == "prompt" else source, choices, steers, vectors)
        elif len(table) < 40 or rng.random() < 0.25:
            wholes = {"layer": layers, "head": heads or range(4), "position": range(len(STEM))}
            own_layers, own_heads, places = ([row[axis]] if axis in by else whole for axis, whole in wholes.items())
            cell = own_layers, own_heads, {at: at for at in places}
            expected = patched_logprobs(reference, STEM, source, choices, site, *cell, steers, vectors)
        else:
            continue
        assert_scores_equal(row, expected)


def test_a_whole_stream_gives_the_sources_score_and_reverse_swaps_the_two(client):
    prompt, source = sl.Prompt(token_ids=STEM, id="mine", choices=YES_NO), STEM[::-1]
    forward, backward = (client.patch([prompt], [source], by="layer", reverse=flag) for flag in (False, True))
    probs = np.array(forward["probs"].to_list())
    np.testing.assert_allclose(probs[2:], [probs[1]] * 4, atol=1e-4)
    np.testing.assert_allclose(backward["probs"].to_list(), [probs[1], *[probs[0]] * 5], atol=1e-4)
    assert set(backward["id"]) == {"mine"}
    assert sl.summary(forward)["effect"].to_list() == pytest.approx([1] * 4, abs=1e-3)


def test_cells_before_the_first_difference_cost_nothing(stub):
    def work(ids, differing):
        prompt = {"token_ids": ids, "source": {"token_ids": [*ids[:differing], 9, *ids[differing + 1 :]]}}
        request = pb.PatchRequest(prompts=[prompt], choices=["1", "2"], by=["layer", "position"])
        return list(stub.Patch(request))[-1].usage.computed_tokens

    # The common tokens once, the last two in both runs, and 2 + 1 rows through the 3 + 2 + 1 layers above their cells.
    assert work(list(range(342, 382)), 38) == 38 + 2 * 2 + 3 * 6 / 4


def test_a_pair_of_unequal_lengths_is_matched_by_its_spans(client, reference):
    prompt = sl.Prompt(token_ids=STEM, spans={"who": (1, 3), "what": (5, 6)})
    source = sl.Prompt(token_ids=[7, 8, *STEM[::-1]], spans={"who": (6, 8), "what": (2, 3), "other": (0, 1)})
    table = client.patch([prompt], [source], YES_NO, by="position", layers=[1])[2:]
    assert table.select("position", "span").rows() == [(1, "@who[0]"), (2, "@who[1]"), (5, "@what[0]")]
    for row, there in zip(table.to_dicts(), (6, 7, 2), strict=True):
        cell = [1], range(4), {row["position"]: there}
        assert_scores_equal(row, patched_logprobs(reference, STEM, list(source.token_ids), YES_NO, "resid_post", *cell))


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (STEM[:5], {}, "id '0': it has 9 tokens and its source has 5; give both a span"),
        (sl.Prompt(token_ids=STEM[:5], spans={"x": (0, 3)}), {}, r"@x is 2 tokens in it and 3 .* @x\[-1\]"),
        (STEM, {"positions": "@x"}, "its source: it has no span @x"),
        (STEM, {"by": "head"}, "goes with the site 'heads'"),
        (STEM, {"by": "token"}, "by takes any of"),
        (STEM, {"site": "heads", "heads": [4]}, "head 4 is out of range"),
        ([5] * 2000, {}, "over the limit of 1024 tokens"),
    ],
)
def test_a_pair_that_cannot_be_patched_is_refused(client, source, options, cause):
    with pytest.raises(sl.SteerlineError, match=cause):
        client.patch([sl.Prompt(token_ids=STEM, spans={"x": (1, 3)})], [source], YES_NO, **options)


def assert_spans_equal_hooks(pair, prompt, source, places, site, by):
    """`places` maps each one-token span's position in the prompt to its position in the source."""
    client, reference = pair
    spans = [{f"s{name}": (at, at + 1) for name, at in enumerate(side)} for side in (places, places.values())]
    texts = [[sl.Prompt(token_ids=ids, spans=own)] for ids, own in zip((prompt, source), spans, strict=True)]
    table = client.patch(*texts, YES_NO, site=site, by=by, positions=",".join(f"@{name}" for name in spans[0]))
    for row in table.filter(run="patched").to_dicts():
        layers = [row["layer"]] if "layer" in by else range(4)
        heads = [row["head"]] if "head" in by else range(4)
        own = {row["position"]: places[row["position"]]} if "position" in by else places
        assert_scores_equal(row, patched_logprobs(reference, prompt, source, YES_NO, site, layers, heads, own))


def test_a_span_in_the_shared_prefix_is_patched_after_one_that_lies_elsewhere_in_the_source(pair):
    assert_spans_equal_hooks(pair, [0, 10, 11, 12, 13], [0, 10, 11, 12, 23], {1: 2, 3: 3}, "heads", ["head"])


@pytest.mark.parametrize("seed", range(8))
def test_random_spans_and_shifts_equal_the_reference(pair, seed):
    rng = np.random.default_rng(seed)
    source = [*STEM[: rng.integers(5, 9)], *rng.integers(300, 340, rng.integers(1, 4)).tolist()]
    here = sorted(rng.choice(len(STEM), 4, replace=False).tolist())
    stays = [at < len(source) and rng.random() < 0.6 for at in here]
    places = {at: at if stay else int(rng.integers(len(source))) for at, stay in zip(here, stays, strict=True)}
    site = ["heads", "resid_pre", "attn_out", "resid_post"][seed % 4]
    by = [axis for axis in ("layer", "position") if rng.random() < 0.3] + (["head"] if site == "heads" else [])
    assert_spans_equal_hooks(pair, STEM, source, places, site, by)
