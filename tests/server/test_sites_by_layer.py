"""Models whose layers differ in their sites, against the reference: hybrids, Gemma 4, and those with some experts."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers as tf

import steerline as sl
from steerline_data.sites import COMPONENTS, QKV, Site
from steerline_server.engines.generation import MonitorDirection
from steerline_server.engines.readouts.states import StateValues
from steerline_server.engines.torch.models import block_sites
from steerline_server.engines.torch.models.architectures import site_candidates
from steerline_server.engines.torch.models.qkv import QkvLayout
from steerline_server.engines.torch.models.site_trial import find_sites
from support import tiny, vision_models
from support.attribution_reference import estimated_changes
from support.forked import forked_client
from support.in_process import InProcess, assert_greedy
from support.random_steers import STEM
from support.reference import Reference, assert_scores_equal, assert_states_equal, projection

NOWHERE = (0, 0, 0, 0)
EVERY_SECOND = {"q": (0, 64, 0, 64), "k": (0, 32, 0, 32), "v": (0, 32, 0, 32), "heads": (0, 64, 0, 64)}
THE_LAST = {"q": (0, 0, 0, 64), "k": (0, 0, 0, 32), "v": (0, 0, 0, 32), "heads": (0, 0, 0, 64)}
TWO_WIDTHS = {"q": (64, 128, 64, 128), "heads": (64, 128, 64, 128)}
SHARED_KEYS = TWO_WIDTHS | {"k": (32, 64, 0, 0), "v": (32, 64, 0, 0), "neurons": (96, 96, 192, 192)}
# Each layer's width, for the sites that a model does not have alike at all layers.
WIDTHS = {
    "qwen3_5": THE_LAST,
    "qwen3_5-vision": THE_LAST,
    "qwen3_5_moe": EVERY_SECOND | {"neurons": NOWHERE},
    "lfm2": EVERY_SECOND,
    "jamba": EVERY_SECOND | {"neurons": (96, 0, 96, 0)},
    "gemma4": SHARED_KEYS,
    "gemma4-vision": SHARED_KEYS,
    "gemma4-moe": TWO_WIDTHS | {"k": (32, 0, 32, 0), "v": (32, 0, 32, 0), "neurons": NOWHERE},
    "llama4": {"neurons": (96, 0, 96, 0)},
}
PROMPT = STEM[:12]  # longer than the tiny models' windows and chunks
SOURCE = [*PROMPT[:7], 40, *PROMPT[8:]]
CHOICES = [" Yes", " No"]


def every_site(info):
    return [site for component in info.site_widths for site in info.sites("all", component)]


def steer_with_its_vector(served, vectors, site):
    """Returns a steer of the site's last head, or of all of it. Its vector goes to the engine and to `vectors`."""
    name = f"{site.component}{site.layer}"
    rows = np.random.default_rng(site.order).normal(size=(tiny.LAYERS, served.info.width(site))) / 2
    vector_set = sl.Vectors({name: rows}, site=site.component)
    served.sets.append(vector_set)
    vectors.update(vector_set.items())
    heads = served.info.by_layer.heads_at(site.layer, site.component)
    return sl.Steer(name, [site.layer], site=site.component, heads=[heads - 1] if heads else (), positions="3:,answer")


@pytest.mark.parametrize("name", WIDTHS)
def test_each_layer_has_its_own_sites_which_are_read_steered_and_monitored_as_in_the_reference(
    name, tiny_model, tmp_path
):
    if name.endswith("-vision"):
        folder = vision_models.save(name.removesuffix("-vision"), tmp_path, tiny_model())
    else:
        folder = tiny_model(name)
    served = InProcess(folder, None)
    reference = Reference(folder)
    assert list(served.info.site_widths) == [site for site in COMPONENTS if WIDTHS[name].get(site) != NOWHERE]
    assert served.info.layer_widths == {site: widths for site, widths in WIDTHS[name].items() if widths != NOWHERE}

    sites = every_site(served.info)
    vectors = {}
    steers = [steer_with_its_vector(served, vectors, site) for site in sites]
    for case in ([], steers):
        items = [served.item(PROMPT, [case], layers=[site.layer], site=site.component) for site in sites]
        for site, output in zip(sites, served.run(items), strict=True):
            expected = reference.states(PROMPT, case, vectors, site.component, [site.layer])
            assert_states_equal(output.of(StateValues).values[:, 0], expected[0])

    monitored = Site(3, "heads")
    direction = vectors["heads3"][3]
    monitor = MonitorDirection(monitored, direction / np.linalg.norm(direction))
    [tokens] = served.generate([served.generation(PROMPT, steers, count=3, monitors=[monitor])])
    assert_greedy(reference, PROMPT, steers, vectors, tokens)
    ids = PROMPT + [token.id for token in tokens[:-1]]
    [states] = reference.run(ids, len(PROMPT), steers, vectors, "heads", layers=[3]).states
    expected = [projection(state, direction) for state in states[len(PROMPT) - 1 :]]
    assert [token.readings[0] for token in tokens] == pytest.approx(expected, abs=1e-3)


def sites_found(folder, candidates=None):
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    return find_sites(model, candidates or site_candidates(model)).widths.keys()


@pytest.mark.parametrize("ignored", ["late_addend", "late_factor"])
def test_gemma_4s_sums_fail_without_what_its_blocks_do_after_the_mlp(ignored, tiny_model):
    entry = replace(block_sites.ON_PLAIN_PATH["gemma4_text"], **{ignored: None})
    assert sites_found(tiny_model("gemma4"), [entry]).isdisjoint({"attn_out", "resid_mid", "mlp_out"})


def test_gates_that_are_taken_for_queries_fail_the_trial(tiny_model, monkeypatch):
    part = QkvLayout._part

    def with_gates_for_queries(layout, component, outputs):
        if component == "q":
            return outputs.unflatten(-1, (layout.query_heads, 2, -1)).select(-2, 1)
        return part(layout, component, outputs)

    monkeypatch.setattr(QkvLayout, "_part", with_gates_for_queries)
    assert sites_found(tiny_model("qwen3_5")) & {*QKV, "heads"} == {"heads"}


# Through a server


@pytest.fixture(scope="module")
def hybrid(tiny_model):
    """LFM2, with attention in layers 1 and 3."""
    with forked_client(tiny_model("lfm2")) as client:
        yield client


@pytest.fixture(scope="module")
def gemma(tiny_model):
    with forked_client(tiny_model("gemma4")) as client:
        yield client


@pytest.fixture(scope="module")
def at_heads():
    return sl.Vectors({"v": np.random.default_rng(0).normal(size=(tiny.LAYERS, 64))}, site="heads")


def test_info_names_the_layers_of_each_site(hybrid):
    info = hybrid.info()
    assert info.layer_widths == {site: list(widths) for site, widths in EVERY_SECOND.items()}
    assert info.layers_with("heads") == info.attention_layers == [1, 3]
    assert info.layers_with("neurons") == [0, 1, 2, 3]


def test_a_site_at_a_layer_that_lacks_it_is_refused_with_the_layers_that_have_it(hybrid, at_heads):
    steer = sl.Steer("v", [1, 2], site="heads")
    monitor = sl.Monitor("v", 2, site="heads")
    calls = [
        lambda: hybrid.capture([PROMPT], layers="1-2", site="heads"),
        lambda: hybrid.score([PROMPT], CHOICES, steers=[steer], vectors=at_heads),
        lambda: hybrid.sweep([PROMPT], CHOICES, at_heads, alphas=[1], layers=[2], site="heads"),
        lambda: hybrid.patch([PROMPT], [SOURCE], CHOICES, site="heads", layers=[2]),
        lambda: hybrid.patch([PROMPT], [SOURCE], CHOICES, site="heads", cells={"cell": [(2, 0)]}),
        lambda: list(hybrid.generate(PROMPT, monitors=[monitor], vectors=at_heads)),
    ]
    for call in calls:
        with pytest.raises(sl.SteerlineError, match=r"layer 2 of .* no site 'heads'; choose among the layers 1,3"):
            call()


def test_all_layers_are_those_that_have_the_site(hybrid, at_heads, tiny_model, tmp_path):
    reference = Reference(tiny_model("lfm2"))
    captured = hybrid.capture([PROMPT], site="k")
    assert_states_equal(captured.to_numpy()[0], reference.states(PROMPT, site="k")[:, -1])
    assert hybrid.capture([PROMPT], site="k", out=tmp_path / "dump").manifest.request["layers"] == [1, 3]
    assert hybrid.attention([PROMPT], heads=[0])["layer"].to_list() == [1, 3]
    assert hybrid.patch([PROMPT], [SOURCE], CHOICES, site="v", by=["layer"])["layer"].drop_nulls().to_list() == [1, 3]

    for sweep in (partial(hybrid.sweep, vectors=at_heads, alphas=[1]), partial(hybrid.sweep, op="zero")):
        assert sweep([PROMPT], CHOICES, site="heads")["layer"].drop_nulls().to_list() == [1, 3]
    everywhere = sl.Steer("v", "all", site="heads")
    [row] = hybrid.score([PROMPT], CHOICES, steers=[everywhere], vectors=at_heads).to_dicts()
    assert_scores_equal(row, reference.logprobs(PROMPT, CHOICES, [everywhere], at_heads))


def test_one_table_takes_no_states_of_two_widths(gemma, at_heads):
    with pytest.raises(
        sl.SteerlineError, match="4 x 16 numbers at the layers 0,2, and 4 x 32 numbers at the layers 1,3"
    ):
        gemma.capture([PROMPT], site="heads")
    with pytest.raises(sl.SteerlineError, match=r"the layers 0-1, and 192 .* 2-3; choose the layers of one kind"):
        gemma.patch([PROMPT], [SOURCE], CHOICES, site="neurons", by=["layer", "neuron"], method="gradient")
    with pytest.raises(sl.SteerlineError, match="has the width 64, and 'heads' has 128 at layer 1"):
        gemma.score([PROMPT], CHOICES, steers=[sl.Steer("v", [1], site="heads")], vectors=at_heads)


def test_heads_of_two_widths_are_patched_in_one_grid_exactly_and_by_estimate(gemma, tiny_model):
    reference = Reference(tiny_model("gemma4"))
    _, choices = reference.split(PROMPT, CHOICES)
    patch = partial(gemma.patch, [PROMPT], [SOURCE], CHOICES, site="heads", by=["layer", "head"], heads=[3, 1])
    exact = patch().filter(run="patched")
    estimated = patch(method="gradient", verify=0).filter(run="estimated")
    assert exact["layer"].to_list() == estimated["layer"].to_list() == [0, 0, 1, 1, 2, 2, 3, 3]

    for row, estimate in zip(exact.to_dicts(), estimated["change"], strict=True):
        layer = row["layer"]
        [of_source] = torch.tensor(reference.states(SOURCE, site="heads", layers=[layer]))

        def put_in(patched_layer, states, row=row, of_source=of_source):
            if patched_layer == row["layer"]:
                by_head = states[: len(PROMPT)].view(len(PROMPT), 4, -1)
                by_head[:, row["head"]] = of_source.view(by_head.shape)[:, row["head"]]

        logprobs = []
        for choice in choices:
            run = reference.run([*PROMPT, *choice[:-1]], len(PROMPT), site="heads", patch=put_in, layers=[layer])
            logprobs.append(run.logprobs[len(PROMPT) - 1 :][range(len(choice)), choice].sum())
        assert_scores_equal(row, np.array(logprobs))
        products = estimated_changes(reference, PROMPT, SOURCE, choices, "heads", layers=[layer])
        assert estimate == pytest.approx(products.reshape(len(PROMPT), 4, -1)[:, row["head"]].sum(), abs=1e-4)
