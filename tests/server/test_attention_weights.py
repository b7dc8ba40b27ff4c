"""The readout of attention's weights against transformers' eager attention, on both paths."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch

import steerline as sl
from steerline import wire
from steerline_server.calls.attention import MOST_WEIGHTS_IN_A_ROW
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.attention import AttentionRows, AttentionWeights
from steerline_server.engines.torch.kernels import onednn
from support import tiny
from support.forked import forked_client
from support.in_process import InProcess
from support.peculiarities import IGNORED
from support.random_steers import STEM, served_with_vectors
from support.reference import Reference

EVERY_LAYER = tuple(range(tiny.LAYERS))
PLAIN = ["falcon", "falcon-alibi", "bloom", "phi3-longrope", "llama4", "gemma4"]
HYBRIDS = {"lfm2": (1, 3), "jamba": (1, 3), "qwen3_5": (3,), "minimax": (0, 2)}  # with their layers of attention
TOLERANCE = 1e-4


def item(served, prompt, steers=(), layers=EVERY_LAYER, heads=None, positions=None, keys=None):
    readout = AttentionRows(layers, heads or range(served.info.heads), positions or range(len(prompt)), keys)
    return Item(tuple(prompt), CaseList([served.case(steers)]), (readout,))


def weights_of(served, *items):
    """Returns each item's weights as the reference lays them out: [layers, heads, positions, keys]."""
    return [output.of(AttentionWeights).values.transpose(1, 2, 0, 3) for output in served.run(items)]


def assert_close(ours, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(ours, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", [*IGNORED, *PLAIN])
def test_a_familys_weights_equal_the_references_with_and_without_steers(name, tiny_model):
    served, vectors = served_with_vectors(tiny_model(name))
    reference = Reference(tiny_model(name))
    steers = [sl.Steer("a-resid_post", [0], positions="2:")]
    if "k" in served.info.site_widths:
        key_layers = [0] if name == "gemma4" else [1, 3]  # whose only keys of the vector's width are there
        steers += [sl.Steer("a-k", key_layers, site="k", positions="4:9"), sl.Steer("a-q", [2], site="q", heads=[1])]
    unsteered = reference.attention(STEM)
    steered = reference.attention(STEM, steers, vectors)
    assert np.abs(steered - unsteered).max() > 100 * TOLERANCE

    whole, some, shorter = weights_of(
        served,
        item(served, STEM),
        item(served, STEM, steers, layers=[3, 1], heads=[3, 0, 1], positions=[5, 17]),
        item(served, STEM[:18], keys=[0, 3, 11]),
    )
    assert_close(whole, unsteered)
    assert (whole[unsteered == 0] == 0).all()  # after the position, and before a window
    assert_close(some, steered[np.ix_([3, 1], [3, 0, 1], [5, 17], range(18))])
    assert_close(shorter, unsteered[:, :, :18, [0, 3, 11]].sum(-1, keepdims=True))


def test_sinks_take_a_share_and_a_window_hides_what_it_has_passed(tiny_model):
    served, _ = served_with_vectors(tiny_model("gpt_oss"))
    [weights] = weights_of(served, item(served, STEM, positions=[19]))
    sliding, full, _, _ = weights[:, :, 0]
    assert (weights.sum(-1) < 0.9999).all()
    assert ((sliding > 0).sum(-1) == tiny.WINDOW).all()
    assert (full > 0).all()


@pytest.mark.parametrize(("name", "layers"), HYBRIDS.items())
def test_a_hybrid_gives_its_layers_of_attention(name, layers, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    assert served.info.attention_layers == layers
    [ours] = weights_of(served, item(served, STEM, layers=layers))
    assert_close(ours, Reference(tiny_model(name)).attention(STEM))


def test_a_model_without_attention_is_refused_by_name(tiny_model):
    info = InProcess(tiny_model("mamba"), None).info
    assert "attention" not in info.readouts
    with pytest.raises(sl.SteerlineError, match=r"mamba.* has no attention"):
        info.require("attention")


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "gpt2", "gpt_oss", "falcon", "bloom"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_as_close_to_float32_as_transformers_own(name, dtype, tiny_model):
    served, vectors = served_with_vectors(tiny_model(name), dtype=dtype)
    steers = [sl.Steer(f"a-{site}", [1], site=site, positions="3:", alpha=3) for site in ("q", "k", "v")]
    exact = Reference(tiny_model(name)).attention(STEM, steers, vectors)
    its_own = Reference(tiny_model(name), getattr(torch, dtype)).attention(STEM, steers, vectors)
    [ours] = weights_of(served, item(served, STEM, steers))
    assert np.abs(ours - exact).mean() <= 1.5 * np.abs(its_own - exact).mean()


@pytest.mark.parametrize(("name", "compiled"), [("qwen3", True), ("qwen3", False), ("gemma2", True), ("gpt2", True)])
def test_a_prompt_is_the_same_alone_in_a_batch_and_from_the_cache(name, compiled, tiny_model, monkeypatch):
    monkeypatch.setattr("steerline_server.engines.torch.shared.attention_choice._chunk_rows", lambda *_: 8)
    monkeypatch.setattr("steerline_server.engines.torch.attention.weights._SCORES_AT_ONCE", 200)
    if not compiled:  # which leaves the code that a GPU runs
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.setattr(onednn, "supports", lambda *_: False)
    served, vectors = served_with_vectors(tiny_model(name))
    cold, _ = served_with_vectors(tiny_model(name), prefix_cache_bytes=0)
    reference = Reference(tiny_model(name))
    prompts = [STEM, [*STEM[:12], 5, 6, 7, 8], [*STEM[:15], 9, 9]]
    cases = [[], [sl.Steer("a-k", [3], site="k", positions="2:6")], [sl.Steer("a-v", [1], site="v", positions="10:")]]
    positions = [11, 13, 14, 15]
    items = [item(served, prompt, steers, positions=positions) for prompt in prompts for steers in cases]
    expected = [
        reference.attention(prompt, steers, vectors)[:, :, positions, :16] for prompt in prompts for steers in cases
    ]

    work_alone = 0
    for each, weights in zip(items, expected, strict=True):
        assert_close(weights_of(cold, each)[0], weights)
        work_alone += cold.work
    assert_close(weights_of(served, *items), expected)
    work_together = served.work
    assert_close(weights_of(served, *items), expected)
    assert served.work < work_together < work_alone / 2


def assert_rows_equal(frame, expected, positions, layers, heads):
    """Compares one prompt's rows, and their order, with the reference's [layers, heads, queries, keys]."""
    places = [(position, layer, head) for position in positions for layer in layers for head in heads]
    assert frame.select("position", "layer", "head").rows() == places
    rows = [expected[layer, head, position, : position + 1] for position, layer, head in places]
    assert frame["weights"].list.len().to_list() == [len(row) for row in rows]
    assert_close(frame["weights"].explode().to_numpy(), np.concatenate(rows))


def test_the_table_has_the_rows_that_are_asked_for(client, reference, vectors):
    prompts = ["the cat sat on the mat", "the cat sat in the park. Is it so?"]
    steers = [sl.Steer("a", [0], positions="2:")]
    asked = {"layers": [1, 3], "heads": [2, 0], "positions": "0,-2:", "steers": steers, "vectors": vectors}
    frame = client.attention(prompts, **asked)
    sums = client.attention(prompts, keys="1:3,last", **asked)
    for row, prompt in enumerate(prompts):
        ids = reference.encode(prompt)
        positions = [0, len(ids) - 2, len(ids) - 1]
        expected = reference.attention(prompt, steers, vectors)
        rows = frame.filter(pl.col("row") == row)
        assert_rows_equal(rows, expected, positions, layers=[1, 3], heads=[2, 0])
        assert rows["token_id"].to_list() == [ids[position] for position in rows["position"]]
        assert rows["token"].to_list() == [reference.tokenizer.decode([token]) for token in rows["token_id"]]
        on_keys = expected[..., [1, 2, -1]].sum(-1)[rows["layer"], rows["head"], rows["position"]]
        assert_close(sums.filter(pl.col("row") == row)["weight"].to_numpy(), on_keys)


@pytest.mark.parametrize(
    ("asked", "error"),
    [
        ({"heads": [4]}, "head 4 is out of range; this model's heads are 0-3"),
        ({"layers": [4]}, "layer 4"),
        ({"positions": "40"}, "position 40 is out of range"),
        ({"keys": "40"}, "position 40 is out of range"),
        ({"keys": "@subject"}, "has no span @subject"),
    ],
)
def test_what_the_model_or_a_prompt_lacks_is_refused(client, asked, error):
    with pytest.raises(sl.SteerlineError, match=error):
        client.attention(["the cat sat"], **asked)


def test_a_small_budget_cuts_a_prompt_by_positions_and_layers_and_a_limit_refuses_it(tiny_model, reference):
    # An item may have 1,500 bytes. One position of the longer prompt has 4 layers of 640, and of the shorter, of 96.
    limits = ["--limit", "result_bytes=6000", "--limit", "capture_bytes=60000"]
    prompts = [[*STEM, *STEM], STEM[:6]]
    with forked_client(tiny_model(), *limits) as client:
        frame = client.attention([sl.Prompt(token_ids=ids) for ids in prompts], positions="all")
        with pytest.raises(sl.SteerlineError, match=r"117120 bytes of weights are over the limit.*capture_bytes"):
            client.attention([sl.Prompt(token_ids=STEM * 3)], positions="all")
    for row, ids in enumerate(prompts):
        rows = frame.filter(pl.col("row") == row)
        assert_rows_equal(rows, reference.attention(ids), range(len(ids)), EVERY_LAYER, heads=range(4))


def test_a_hybrids_other_layers_and_a_row_too_long_for_a_message_are_refused(tmp_path):
    tiny.save("lfm2", tmp_path, max_position_embeddings=1 << 20)
    too_long = sl.Prompt(token_ids=[5] * (MOST_WEIGHTS_IN_A_ROW + 1))
    with forked_client(tmp_path, "--limit", f"prompt_tokens={1 << 20}") as client:
        with pytest.raises(sl.SteerlineError, match=r"layer 0 of .* has no attention .* among the layers 1,3"):
            client.attention(["the cat"], layers="0-3")
        with pytest.raises(sl.SteerlineError, match="900001 weights, and a message holds a row of up to 900000; give"):
            client.attention([too_long], layers=[1])


def test_the_longest_row_fits_a_message():
    row = pa.table({"weights": pa.array([np.ones(MOST_WEIGHTS_IN_A_ROW, np.float32)])})
    assert len(list(wire.table_to_wire(row))) == 1
