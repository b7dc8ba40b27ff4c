"""Patching against the reference, through a real server."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
import torch

import steerline as sl
from steerline.v1 import steerline_pb2 as pb
from support.forked import forked_client
from support.reference import Reference, assert_scores_equal

STEM = np.random.default_rng(7).integers(2, 300, 9).tolist()
YES_NO = [" Yes", " No"]


class ModelUnderTest(NamedTuple):
    client: sl.Client
    reference: Reference


@pytest.fixture(scope="module", params=["llama", "gpt2", "gemma2", "falcon"])
def served(request, tiny_model):
    if request.param == "llama":
        yield ModelUnderTest(request.getfixturevalue("client"), request.getfixturevalue("reference"))
        return
    with forked_client(tiny_model(request.param)) as client:
        yield ModelUnderTest(client, Reference(tiny_model(request.param)))


def patched_logprobs(reference, prompt, source, choices, site, layers, heads, places, steers=(), vectors=None):
    """`places` maps each patched position of the prompt to a position of the source. Every site is cut in 4 heads."""
    source_states, _ = reference.run(source, len(source), steers, vectors, site)
    source_states = torch.tensor(source_states)  # [layers, tokens, width]

    def patch(layer, states):
        if layer in layers:
            for (position, source_position), head in product(places.items(), heads):
                states[position].view(4, -1)[head] = source_states[layer, source_position].view(4, -1)[head]

    _, endings = reference.split(prompt, choices)
    totals = []
    for ending in endings:
        _, logprobs = reference.run([*prompt, *ending[:-1]], len(prompt), steers, vectors, site, patch)
        totals.append(logprobs[len(prompt) - 1 :][range(len(ending)), ending].sum())
    return np.array(totals)


@pytest.mark.parametrize("seed", range(10))
def test_random_grids_equal_the_reference(served, vectors, seed):
    client, reference = served
    rng = np.random.default_rng(seed)
    is_odd = seed % 2 == 1
    sites = [site for site in client.info().sites if site not in ("q", "k", "v")]  # which test_qkv.py patches
    site = "heads" if seed >= 7 else sites[seed % len(sites)]
    axes = ["layer", "position", "head"] if site == "heads" else ["layer", "position"]
    by = [axis for axis in axes if rng.random() < 0.7]
    heads = [3, 1] if site == "heads" and is_odd else []
    layers = [2, 1] if is_odd else [0, 3]
    steers = []
    if seed % 3 == 0:
        steers.append(sl.Steer("a", [1], positions="-6:" if is_odd else "all"))
    sources = [[*STEM[:changed], 301, *STEM[changed + 1 :]] for changed in (0, 5)]
    prompts = [sl.Prompt(token_ids=STEM, choices=choices) for choices in (YES_NO, [" the cat", " the dog", "1"])]
    table = client.patch(prompts, sources, site=site, by=by, layers=layers, heads=heads, steers=steers, vectors=vectors)

    whole = {"layer": layers, "head": heads or range(4), "position": range(len(STEM))}
    points = math.prod(len(whole[axis]) for axis in by)
    assert table["run"].to_list() == ["prompt", "source", *["patched"] * points] * 2
    assert len(table.unique(["row", "run", *by])) == len(table)
    for row in table.to_dicts():
        source = sources[row["row"]]
        choices = prompts[row["row"]].choices
        if row["run"] != "patched":
            expected = reference.logprobs(STEM if row["run"] == "prompt" else source, choices, steers, vectors)
        elif len(table) < 40 or rng.random() < 0.25:
            point = whole | {axis: [row[axis]] for axis in by}
            places = {position: position for position in point["position"]}
            expected = patched_logprobs(
                reference, STEM, source, choices, site, point["layer"], point["head"], places, steers, vectors
            )
        else:
            continue
        assert_scores_equal(row, expected)


def test_a_whole_stream_gives_the_sources_score_and_reverse_swaps_the_two(client):
    prompt = sl.Prompt(token_ids=STEM, id="mine", choices=YES_NO)
    source = STEM[::-1]
    forward = client.patch([prompt], [source], by="layer")
    backward = client.patch([prompt], [source], by="layer", reverse=True)
    probs = np.array(forward["probs"].to_list())
    np.testing.assert_allclose(probs[2:], [probs[1]] * 4, atol=1e-4)
    np.testing.assert_allclose(backward["probs"].to_list(), [probs[1], *[probs[0]] * 5], atol=1e-4)
    assert set(backward["id"]) == {"mine"}
    assert sl.summary(forward)["effect"].to_list() == pytest.approx([1] * 4, abs=1e-3)


def test_points_before_the_first_difference_cost_nothing(stub):
    def work(ids, differing):
        prompt = {"token_ids": ids, "source": {"token_ids": [*ids[:differing], 9, *ids[differing + 1 :]]}}
        request = pb.PatchRequest(prompts=[prompt], choices=["1", "2"], by=["layer", "position"])
        return list(stub.Patch(request))[-1].usage.computed_tokens

    # The common tokens once, the last two in both runs, and 2 + 1 rows through the 3 + 2 + 1 layers above the patch.
    assert work(list(range(342, 382)), 38) == 38 + 2 * 2 + 3 * 6 / 4


def test_a_pair_of_unequal_lengths_is_matched_by_its_spans(client, reference):
    prompt = sl.Prompt(token_ids=STEM, spans={"who": (1, 3), "what": (5, 6)})
    source = sl.Prompt(token_ids=[7, 8, *STEM[::-1]], spans={"who": (6, 8), "what": (2, 3), "other": (0, 1)})
    table = client.patch([prompt], [source], YES_NO, by="position", layers=[1])[2:]
    assert table.select("position", "span").rows() == [(1, "@who[0]"), (2, "@who[1]"), (5, "@what[0]")]
    for row, source_position in zip(table.to_dicts(), (6, 7, 2), strict=True):
        places = {row["position"]: source_position}
        expected = patched_logprobs(
            reference, STEM, list(source.token_ids), YES_NO, "resid_post", [1], range(4), places
        )
        assert_scores_equal(row, expected)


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


def with_one_token_spans(ids, positions):
    spans = {f"s{number}": (position, position + 1) for number, position in enumerate(positions)}
    return sl.Prompt(token_ids=ids, spans=spans)


def assert_spans_equal_hooks(served, prompt, source, places, site, by):
    """`places` maps each one-token span's position in the prompt to its position in the source."""
    spanned_prompt = with_one_token_spans(prompt, places.keys())
    spanned_source = with_one_token_spans(source, places.values())
    positions = ",".join(f"@{name}" for name in spanned_prompt.spans)
    table = served.client.patch([spanned_prompt], [spanned_source], YES_NO, site=site, by=by, positions=positions)
    for row in table.filter(run="patched").to_dicts():
        layers = [row["layer"]] if "layer" in by else range(4)
        heads = [row["head"]] if "head" in by else range(4)
        patched = {row["position"]: places[row["position"]]} if "position" in by else places
        expected = patched_logprobs(served.reference, prompt, source, YES_NO, site, layers, heads, patched)
        assert_scores_equal(row, expected)


def test_a_span_in_the_shared_prefix_is_patched_after_one_that_lies_elsewhere_in_the_source(served):
    assert_spans_equal_hooks(served, [0, 10, 11, 12, 13], [0, 10, 11, 12, 23], {1: 2, 3: 3}, "heads", ["head"])


@pytest.mark.parametrize("seed", range(8))
def test_random_spans_and_shifts_equal_the_reference(served, seed):
    rng = np.random.default_rng(seed)
    source = [*STEM[: rng.integers(5, 9)], *rng.integers(300, 340, rng.integers(1, 4)).tolist()]
    positions = sorted(rng.choice(len(STEM), 4, replace=False).tolist())
    staying = [position for position in positions if position < len(source) and rng.random() < 0.6]
    places = {position: position if position in staying else int(rng.integers(len(source))) for position in positions}
    site = ["heads", "resid_pre", "attn_out", "resid_post"][seed % 4]
    by = [axis for axis in ("layer", "position") if rng.random() < 0.3]
    if site == "heads":
        by.append("head")
    assert_spans_equal_hooks(served, STEM, source, places, site, by)
