"""What is peculiar to the sites q, k and v. test_sites.py compares every family's with the reference."""

import numpy as np
import pytest
import torch
import transformers as tf

import steerline as sl
from steerline_data.sites import QKV
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.readouts.states import StateValues
from steerline_server.engines.torch.models.architectures import site_candidates
from steerline_server.engines.torch.models.site_trial import find_sites
from support import tiny
from support.in_process import assert_greedy, reference_logprobs
from support.random_steers import STEM, served_with_vectors
from support.reference import Reference, assert_scores_equal, assert_states_equal

EVERY_LAYER = range(tiny.LAYERS)
HEAD_WIDTH = 16
CHOICES = [[9], [10, 11]]


def states_at_each_site(served, steers):
    """Returns the states [layers, tokens, width] of q, k, v and then the stream."""
    items = [served.item(STEM, [steers], layers=EVERY_LAYER, site=site) for site in (*QKV, "resid_post")]
    return [output.of(StateValues).values.swapaxes(0, 1) for output in served.run(items)]


def steers_of_single_heads(kv_heads):
    return [
        sl.Steer("a-q", [0], site="q", heads=[2], alpha=3),
        sl.Steer("a-k", [1], site="k", heads=[kv_heads - 1], alpha=3, positions="2:9"),
        sl.Steer(layers=[2], site="v", heads=[0], op="zero"),
    ]


@pytest.mark.parametrize(
    ("name", "changes", "kv_heads"),
    [
        ("qwen3", {}, 2),  # whose three projections our kernels join
        ("opt", {}, 4),
        ("gpt2", {}, 4),
        ("phi3", {}, 2),
        ("gpt_neox", {}, 4),
        ("gpt_bigcode", {}, 1),
        ("gpt_bigcode", {"multi_query": False, "num_key_value_heads": 4}, 4),
        ("falcon-grouped", {}, 2),
        ("falcon-alibi", {}, 4),
        ("bloom", {}, 16),
    ],
)
def test_each_layout_gives_the_references_heads(name, changes, kv_heads, tmp_path):
    tiny.save(name, tmp_path, **changes)
    served, vectors = served_with_vectors(tmp_path)
    reference = Reference(tmp_path)
    assert served.info.kv_heads == kv_heads
    steers = steers_of_single_heads(kv_heads)
    for site, ours in zip((*QKV, "resid_post"), states_at_each_site(served, steers), strict=True):
        assert_states_equal(ours, reference.states(STEM, steers, vectors, site))


@pytest.mark.parametrize("name", ["qwen3", "gpt_neox", "falcon-grouped"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_as_close_to_float32_as_transformers_own(name, dtype, tiny_model):
    served, vectors = served_with_vectors(tiny_model(name), dtype=dtype)
    exact = Reference(tiny_model(name))
    rounded = Reference(tiny_model(name), getattr(torch, dtype))
    steers = steers_of_single_heads(served.info.kv_heads)
    for site, ours in zip((*QKV, "resid_post"), states_at_each_site(served, steers), strict=True):
        expected = exact.states(STEM, steers, vectors, site)
        its_own = rounded.states(STEM, steers, vectors, site)
        assert np.abs(ours - expected).mean() <= 1.5 * np.abs(its_own - expected).mean()


def sites_of(model):
    return set(find_sites(model.eval(), site_candidates(model)).widths)


@pytest.mark.parametrize(("name", "wrong_order"), [("gpt2", "by group"), ("phi3", "by group"), ("gpt_neox", "in turn")])
def test_a_wrong_order_fails_the_trial(name, wrong_order, tiny_model, monkeypatch):
    model = tf.AutoModelForCausalLM.from_pretrained(tiny_model(name))
    monkeypatch.setattr("steerline_server.engines.torch.models.qkv_trial._FUSED_ORDERS", (wrong_order,))
    assert sites_of(model) & {*QKV, "heads"} == {"heads"}


@pytest.mark.parametrize("mistaken", ["kqv", "vkq", "qvk"])
def test_parts_that_are_taken_for_one_another_fail_the_trial(mistaken, tiny_model, monkeypatch):
    model = tf.AutoModelForCausalLM.from_pretrained(tiny_model("gpt2"))
    assert sites_of(model) >= set(QKV)
    monkeypatch.setattr("steerline_server.engines.torch.models.qkv.QKV", tuple(mistaken))
    assert sites_of(model).isdisjoint(QKV)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("site", ["k", "v"])
def test_tokens_that_give_only_keys_and_values_are_steered_and_the_cache_keeps_them_apart(
    name, site, tiny_model, monkeypatch
):
    monkeypatch.setattr("steerline_server.engines.torch.shared.attention_choice._chunk_rows", lambda *_: 8)
    served, vectors = served_with_vectors(tiny_model(name))
    reference = Reference(tiny_model(name))
    # In the last layer, all but the prompt's last token are KV-only.
    early = [sl.Steer(f"a-{site}", [3], site=site, positions="2:12", alpha=9)]
    everywhere = [sl.Steer(f"a-{site}", [1, 3], site=site, heads=[1], op="replace", alpha=4)]
    cases = [early, [], everywhere]
    expected = [reference_logprobs(reference, STEM, CHOICES, case, vectors) for case in cases]
    assert np.abs(expected[0] - expected[1]).max() > 0.01

    for _ in ("cold", "warm"):
        for case, logprobs in zip(cases, expected, strict=True):
            [output] = served.run([served.item(STEM, [case], CHOICES)])
            np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs[0], logprobs, atol=1e-3, rtol=0)
    assert served.work <= 2  # the last token, and the longer choice's first
    [output] = served.run([served.item(STEM, cases, CHOICES)])
    np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs, expected, atol=1e-3, rtol=0)
    for case, tokens in zip(cases, served.generate([served.generation(STEM, case, 5) for case in cases]), strict=True):
        assert_greedy(reference, STEM, case, vectors, tokens)


@pytest.mark.parametrize(("site", "heads"), [("q", 4), ("k", 2), ("v", 2)])
def test_a_patch_by_head_has_the_sites_own_heads(site, heads, client, reference):
    source = STEM[::-1]
    table = client.patch([STEM], [source], [" Yes", " No"], site=site, by=["layer", "head"], layers=[1])
    rows = table.filter(run="patched").to_dicts()
    assert [row["head"] for row in rows] == list(range(heads))
    source_states = torch.tensor(reference.states(source, site=site)[1])
    _, endings = reference.split(STEM, [" Yes", " No"])
    for row in rows:
        columns = slice(row["head"] * HEAD_WIDTH, (row["head"] + 1) * HEAD_WIDTH)

        def patch(layer, states, columns=columns):
            if layer == 1:
                states[:, columns] = source_states[:, columns]

        logprobs = reference.run(STEM, len(STEM), site=site, patch=patch).logprobs[-1]
        assert_scores_equal(row, np.array([logprobs[token] for [token] in endings]))


def test_a_dump_of_keys_gives_a_probe_for_each_key_value_head_in_a_space_of_its_own(client, reference, tmp_path):
    texts = [f"{number} sat on the {'cat' if number % 2 else 'dog'}" for number in range(30)]
    dump = client.dump(texts, out=tmp_path / "keys", site="k", heads=[1], layers=[2], positions="last")
    assert dump.manifest.model_heads == client.info().kv_heads == 2
    fitted = sl.fit(dump, [number % 2 for number in range(30)], name="cat")
    assert fitted.best_heads(1) == {2: [1]}
    assert not fitted["cat"][2, :HEAD_WIDTH].any()

    steer = sl.Steer("cat", [2], site="k", heads=[1], alpha=5)
    captured = client.capture([STEM], site="k", heads=[1], layers=[2], positions="all", steers=[steer], vectors=fitted)
    states = captured.scan().collect()["activation"].to_numpy()
    assert_states_equal(states, reference.states(STEM, [steer], fitted, "k")[2, :, HEAD_WIDTH:])
    with pytest.raises(sl.SteerlineError, match="comes from the keys, and 'v' is in the values"):
        client.capture([STEM], steers=[sl.Steer("cat", [2], site="v")], vectors=fitted)
    with pytest.raises(sl.SteerlineError, match="head 2 is out of range; this model's key-value heads are 0-1"):
        client.capture([STEM], site="k", heads=[2])
