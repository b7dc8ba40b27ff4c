"""Direct effects, estimated patches, sets of heads and circuits against the reference, through a real server."""

import shutil

import grpc
import numpy as np
import polars as pl
import pytest
import torch

import steerline as sl
from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from support.attribution_reference import direct_effects, estimated_changes
from support.edge_reference import PairGraphs
from support.forked import forked_client
from support.reference import assert_scores_equal

PROMPT = np.random.default_rng(3).integers(2, 300, 8).tolist()
SOURCE = [*PROMPT[:4], 40, *PROMPT[5:]]
YES_NO = [" Yes", " No"]


@pytest.fixture(scope="module")
def choices(reference):
    """Two texts of one token each, and their tokens."""
    texts = ["1", "2"]
    return texts, [reference.encode(text, special=False) for text in texts]


def ids(tokens, **more):
    return sl.Prompt(token_ids=tokens, **more)


def estimates(table):
    return table.filter(run="estimated")["change"].to_numpy()


def patched_logprobs(reference, tokens, site, columns_by_layer, positions):
    """Returns the logprobs of the choices' tokens with the source's states put into some columns."""
    source_states = torch.tensor(reference.states(SOURCE, site=site))

    def patch(layer, states):
        for position in positions:
            columns = columns_by_layer.get(layer, [])
            states[position, columns] = source_states[layer, position, columns]

    return reference.run(PROMPT, len(PROMPT), site=site, patch=patch).logprobs[-1, np.ravel(tokens)]


def test_a_prompts_direct_effects_are_the_references_in_the_order_of_the_stream(client, reference, choices):
    texts, tokens = choices
    table = client.logit_attribution([ids(SOURCE), ids(PROMPT)], texts).filter(row=1)
    expected, whole = direct_effects(reference, PROMPT, np.ravel(tokens).tolist())
    np.testing.assert_allclose(table["effect"], expected, atol=1e-4)
    assert table["effect"].sum() == pytest.approx(whole, abs=1e-4)
    named = table.select("site", "layer", "head").rows()
    assert named[:3] == [("resid_pre", 0, None), ("heads", 0, 0), ("heads", 0, 1)]
    assert named[-3:] == [("heads", 3, 3), ("mlp_out", 3, None), ("bias", None, None)]


def test_what_a_steer_adds_to_the_stream_is_a_part_of_its_own(client, reference, choices, vectors):
    texts, [[first], [second]] = choices
    steers = [sl.Steer("a", [3], alpha=2, positions="last")]
    table = client.logit_attribution([ids(PROMPT)], texts, steers=steers, vectors=vectors)
    steered = reference.run(PROMPT, len(PROMPT), steers, vectors)
    difference = steered.logprobs[-1, first] - steered.logprobs[-1, second]
    assert table["effect"].sum() == pytest.approx(difference, abs=1e-4)

    model = reference.model
    scale = np.sqrt(np.mean(steered.states[-1, -1] ** 2) + model.config.rms_norm_eps)
    direction = (model.lm_head.weight[first] - model.lm_head.weight[second]) * model.model.norm.weight
    added = 2 * vectors["a"][3] @ direction.detach().numpy() / scale
    assert table.filter(site="steers")["effect"].item() == pytest.approx(added, abs=1e-4)


@pytest.mark.parametrize(
    ("given", "message"), [(["1"], "needs two choices or more"), (["1", "quite a few"], r"its choice 1 is \d+ tokens")]
)
def test_direct_effects_refuse_choices_that_have_no_difference_of_logits(stub, given, message):
    with pytest.raises(grpc.RpcError, match=message):
        list(stub.LogitAttribution(pb.LogitAttributionRequest(prompts=[{"token_ids": PROMPT}], choices=given)))


@pytest.mark.parametrize("method", ["gradient", "integrated"])
def test_each_axis_of_an_estimated_grid_sums_what_it_leaves_out(client, reference, method):
    _, tokens = reference.split(PROMPT, YES_NO)
    products = estimated_changes(reference, PROMPT, SOURCE, tokens, "q", integrated=method == "integrated")
    by_head = products.reshape(4, len(PROMPT), 4, -1).sum(3).swapaxes(1, 2)  # [layers, heads, positions]
    grids = [
        ({"by": "layer,head,position"}, by_head),
        ({"by": "layer,head", "layers": [3, 1], "heads": [2, 0]}, by_head[[3, 1]][:, [2, 0]].sum(2)),
        ({"by": "layer,position", "heads": [1, 3], "positions": "3:6"}, by_head[:, [1, 3], 3:6].sum(1)),
        ({"by": "", "layers": [2]}, by_head[2].sum()),
    ]
    for grid, expected in grids:
        table = client.patch([ids(PROMPT)], [ids(SOURCE)], YES_NO, site="q", method=method, verify=0, **grid)
        np.testing.assert_allclose(estimates(table), np.ravel(expected), atol=2e-4 * np.abs(by_head).max())
        exact = client.patch([ids(PROMPT)], [ids(SOURCE)], YES_NO, site="q", **grid)
        labels = ["site", "layer", "head", "position", "token", "span"]
        assert table.select(labels).equals(exact.select(labels))
    assert_scores_equal(table.row(0, named=True), reference.logprobs(PROMPT, YES_NO))
    assert_scores_equal(table.row(1, named=True), reference.logprobs(SOURCE, YES_NO))


def test_a_span_of_a_longer_source_is_estimated_where_it_lands(client, reference):
    longer = [*PROMPT[:2], 50, 51, *SOURCE[2:]]
    prompt = ids(PROMPT, spans={"word": (4, 6)})
    source = ids(longer, spans={"word": (6, 8)})
    table = client.patch([prompt], [source], YES_NO, method="gradient", verify=0)
    _, tokens = reference.split(PROMPT, YES_NO)
    expected = estimated_changes(reference, PROMPT, longer, tokens, "resid_post", places={4: 6, 5: 7})[:, 4:6].sum(2)
    np.testing.assert_allclose(estimates(table), expected.ravel(), atol=2e-4 * np.abs(expected).max())
    with pytest.raises(sl.SteerlineError, match="it has 8 tokens and its source has 10, and the method 'integrated'"):
        client.patch([prompt], [source], YES_NO, method="integrated")


def test_a_pair_that_does_not_differ_has_estimates_of_zero(client):
    table = client.patch([ids(PROMPT)], [ids(PROMPT)], YES_NO, method="gradient")
    assert estimates(table).tolist() == [0] * 4 * len(PROMPT)


def test_neurons_are_estimated_and_the_largest_are_then_patched_one_by_one(client, reference, choices):
    texts, tokens = choices
    grid = {"site": "neurons", "by": "layer,neuron", "method": "gradient", "verify": 3}
    table = client.patch([ids(PROMPT)], [ids(SOURCE)], texts, **grid)
    expected = estimated_changes(reference, PROMPT, SOURCE, tokens, "neurons").sum(1)  # [layers, neurons]
    np.testing.assert_allclose(estimates(table), expected.ravel(), atol=2e-4 * np.abs(expected).max())

    verified = table.filter(run="patched")
    largest = np.unravel_index(np.argsort(-np.abs(expected), axis=None)[:3], expected.shape)
    assert set(verified.select("layer", "neuron").rows()) == set(zip(*largest, strict=True))
    for row in verified.rows(named=True):
        logprobs = patched_logprobs(reference, tokens, "neurons", {row["layer"]: [row["neuron"]]}, range(len(PROMPT)))
        np.testing.assert_allclose(row["logprobs"], logprobs, atol=1e-4)


def test_several_layers_at_once_are_not_estimated_since_their_estimates_do_not_add(client):
    with pytest.raises(sl.SteerlineError, match="several layers at once cannot be estimated"):
        client.patch([ids(PROMPT)], [ids(SOURCE)], YES_NO, by="position", method="gradient")


@pytest.mark.parametrize("site", ["heads", "v"])
def test_a_set_of_heads_is_patched_together(client, reference, choices, site):
    texts, tokens = choices
    cells = {"far apart": [(2, 1), (0, 0), (2, 0)], "alone": [(1, 1)]}
    table = client.patch([ids(PROMPT)], [ids(SOURCE)], texts, site=site, cells=cells, by="position", positions="4,7")
    patched = table.filter(run="patched")
    assert patched.select("cell", "position").rows() == [(name, place) for name in cells for place in (4, 7)]
    for row in patched.rows(named=True):
        columns = {}
        for layer, head in cells[row["cell"]]:
            columns.setdefault(layer, []).extend(range(16 * head, 16 * (head + 1)))
        assert_scores_equal(row, patched_logprobs(reference, tokens, site, columns, [row["position"]]))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"a": [(4, 0)]}, "cell 'a': .*4"),
        ({"a": [(0, 4)]}, "cell 'a': head 4 is out of range"),
        ({"a": []}, "at least"),
    ],
)
def test_a_set_of_heads_that_the_model_lacks_is_refused(client, cells, message):
    with pytest.raises(sl.SteerlineError, match=message):
        client.patch([ids(PROMPT)], [ids(SOURCE)], YES_NO, cells=cells)


def patch_points(stub, *points):
    prompt = pb.Prompt(token_ids=PROMPT, source=pb.Prompt(token_ids=SOURCE))
    request = pb.PatchRequest(prompts=[prompt], choices=YES_NO, by=["layer", "position"], points=points)
    return pl.concat([pl.from_arrow(wire.table_from_wire(reply.arrow)) for reply in stub.Patch(request) if reply.arrow])


def test_chosen_points_are_those_of_the_whole_grid_less_any_that_a_pair_lacks(client, stub):
    whole = client.patch([ids(PROMPT)], [ids(SOURCE)], YES_NO)
    chosen = patch_points(stub, {"layer": 2, "position": 7}, {"layer": 1, "position": 99}, {"layer": 0, "position": 4})
    assert chosen.select("layer", "position").rows()[2:] == [(2, 7), (0, 4)]
    both = chosen.join(whole, on=["layer", "position"])
    np.testing.assert_allclose(both["logprobs"].to_list(), both["logprobs_right"].to_list(), atol=1e-5)
    assert patch_points(stub, {"layer": 1, "span": "@absent[0]"})["run"].to_list() == ["prompt", "source"]


@pytest.mark.parametrize(
    ("point", "message"),
    [({"layer": 1}, "one field for each of the grid's axes"), ({"layer": 9, "position": 1}, "no such layer")],
)
def test_a_point_outside_the_grid_is_refused(stub, point, message):
    with pytest.raises(grpc.RpcError, match=message):
        patch_points(stub, point)


@pytest.mark.parametrize("values", [(), (3, -1)])
def test_a_circuit_has_the_references_scores_and_faithfulness(client, reference, choices, values):
    texts, tokens = choices  # which are numbers, and yet no values unless given as such
    pairs = [(PROMPT, SOURCE), (SOURCE, PROMPT), (PROMPT[:3], [41, *PROMPT[1:3]])]
    prompts, sources = ([ids(pair[side]) for pair in pairs] for side in (0, 1))
    found = client.circuit(prompts, sources, texts, values=values, method="gradient", sizes=[0, 30])
    graphs = [PairGraphs(reference, *pair, tokens, parallel=False, values=values or None) for pair in pairs]

    edges = found.edges.select("source", "target", "input").rows()
    by_pair = [graph.scores(integrated=False) for graph in graphs]
    expected = np.mean([[scores[edge] for edge in edges] for scores in by_pair], axis=0)
    assert len(edges) == len(by_pair[0])
    np.testing.assert_allclose(found.edges["score"], expected, atol=2e-4 * np.abs(expected).max())

    gaps = np.array([graph.source_measure - graph.prompt_measure for graph in graphs])
    moves = np.array([graph.measure_with(set(edges[:30])) - graph.prompt_measure for graph in graphs])
    share = (moves * np.sign(gaps)).sum() / np.abs(gaps).sum()
    assert found.faithfulness["faithfulness"].to_list() == pytest.approx([0, share], abs=1e-3)


@pytest.mark.parametrize(
    ("prompt", "edge", "message"),
    [
        ({}, {"source": "m2", "target": "m1"}, "has no edge from 'm2' to 'm1'"),
        ({}, {"source": "input", "target": "a1.h3", "input": "k"}, "no edge from 'input' to the input 'k' of 'a1.h3'"),
        ({}, {"source": "input", "target": "m0"}, "is listed twice"),
        ({"token_ids": PROMPT[1:]}, {"source": "m0", "target": "m1"}, "it has 7 tokens and its source has 8"),
        ({"steers": [{"vector": "held", "layers": [1]}]}, {"source": "m0", "target": "m1"}, "no edges for steers"),
    ],
)
def test_a_circuit_that_cannot_be_run_is_refused(stub, prompt, edge, message):
    pair = {"token_ids": PROMPT, "source": {"token_ids": SOURCE}, **prompt}
    edges = [{"source": "input", "target": "m0"}, edge]
    with pytest.raises(grpc.RpcError) as refusal:
        list(stub.Faithfulness(pb.FaithfulnessRequest(prompts=[pair], choices=YES_NO, edges=edges, sizes=[2])))
    assert message in refusal.value.details()


def test_verifying_takes_only_its_own_points_states_from_the_source(tiny_model):
    grid = {"site": "neurons", "by": "layer,neuron,position", "method": "gradient"}
    with forked_client(tiny_model(), "--limit", "patch_bytes=1000") as limited:  # which one state of the site fits
        table = limited.patch([ids(PROMPT)], [ids(SOURCE)], YES_NO, verify=1, **grid)
    assert len(table.filter(run="patched")) == 1


def test_the_exact_rows_of_another_job_are_never_read_with_a_folders_estimates(client, tmp_path):
    def estimate(out, choices):
        return client.patch([ids(PROMPT)], [ids(SOURCE)], choices, method="gradient", verify=3, out=tmp_path / out)

    estimate("ours", YES_NO)
    estimate("other", ["1", "2"])
    shutil.copytree(tmp_path / "other/_verified-3", tmp_path / "ours/_verified-3", dirs_exist_ok=True)
    refusal = r"_verified-3 holds the exact rows of another job \(choices"
    with pytest.raises(sl.SteerlineError, match=refusal):
        sl.load(tmp_path / "ours")
    with pytest.raises(sl.SteerlineError, match=refusal):
        estimate("ours", YES_NO)
    shutil.rmtree(tmp_path / "ours/_verified-3")
    assert len(estimate("ours", YES_NO).filter(run="patched")) == 3


def test_a_circuit_warns_of_unlikely_choices_and_of_a_check_on_its_own_pairs(client):
    pair = [ids(PROMPT)], [ids(SOURCE)], YES_NO
    with pytest.warns(sl.LowMassWarning, match="the choices hold only"):
        found = client.circuit(*pair, method="gradient", sizes=[5])
    with pytest.warns(UserWarning, match="was run on these very pairs"):
        client.circuit(*pair, edges=found)
    with pytest.raises(sl.SteerlineError, match="a circuit has its own"):
        sl.plot(found)
