"""Direct effects, estimated patches, edges and circuits in the engine, against hooks and autograd in every family."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import steerline as sl
from steerline_data.edges import Edge
from steerline_data.patching import Match
from steerline_data.sites import Site
from steerline_server.calls.pairs import item_of
from steerline_server.engines.edge_graph import EdgeGraph
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.attribution import (
    CircuitMeasures,
    Circuits,
    EdgeScores,
    EstimatedGrid,
    EstimatePatches,
    Pair,
    PatchEstimates,
    RunCircuits,
    ScoredPrompt,
    ScoreEdges,
)
from steerline_server.engines.readouts.choices import ChoiceLogprobs
from steerline_server.engines.readouts.logit_attribution import DirectEffects, LogitAttribution
from steerline_server.engines.tokens import common_prefix
from steerline_server.engines.torch.gradients import attention
from steerline_server.engines.torch.kernels import onednn
from steerline_server.limits import OverLimit
from support import tiny
from support.attribution_reference import direct_effects, estimated_changes
from support.edge_reference import PairGraphs
from support.in_process import InProcess, reference_logprobs
from support.peculiarities import IGNORED
from support.quantising import save_quantised
from support.random_saes import random_sae
from support.reference import Reference

PROMPT = tuple(np.random.default_rng(0).integers(2, 300, 13).tolist())  # longer than the tiny models' windows
SOURCE = (*PROMPT[:9], 40, *PROMPT[10:])
SHORT = (PROMPT[:5], (41, *PROMPT[1:5]))  # a pair that shares its prompt's start with the first, and differs at once
TOKENS = ((9,), (10,), (11,))
WORDS = ((9,), (10, 11, 12), (10, 13), (14, 15))
PLAIN = ["falcon", "phi3-longrope", "llama4", "gemma4", "lfm2", "minimax", "mamba", "jamba", "qwen3_next"]
# These lack `attn_out`, or `heads` in some layer.
WITHOUT_DIRECT_EFFECTS = ["opt-350m", "lfm2", "minimax", "mamba", "jamba", "qwen3_next"]
COARSE = {"tolerance": 0.1}  # for half precision and 8 bits


def assert_close(ours, expected, tolerance=2e-4):
    """Allows an error of a share of the norm, as test_gradients.py does."""
    assert np.shape(ours) == np.shape(expected)
    assert np.linalg.norm(np.subtract(ours, expected)) < tolerance * np.linalg.norm(expected)


def pair_of(served, prompt, source, choices=TOKENS, steers=(), values=None):
    case = served.case(steers)
    start = 0 if served.info.rope_switch else common_prefix(prompt, source)
    return Pair(ScoredPrompt(prompt, case, choices), ScoredPrompt(source, case, choices), start, values)


def results_of(served, readouts, result_type, pause=lambda: None):
    return [output.of(result_type) for output in served.run(list(map(item_of, readouts)), pause)]


# Direct effects


def assert_direct_effects_equal(served, reference, tolerance=2e-4):
    prompts = [PROMPT, SOURCE, PROMPT[:1]]
    choices = [(9, 10), (9, 10, 11), (12, 9)]
    readouts = [LogitAttribution(len(prompt) - 1, tokens, 0) for prompt, tokens in zip(prompts, choices, strict=True)]
    items = [Item(prompt, CaseList([()]), (readout,)) for prompt, readout in zip(prompts, readouts, strict=True)]
    for prompt, tokens, output in zip(prompts, choices, served.run(items), strict=True):
        ours = output.of(DirectEffects)
        parts = np.array([ours.embedding, *np.column_stack([ours.heads, ours.mlps]).ravel(), ours.biases])
        expected, whole = direct_effects(reference, list(prompt), tokens)
        assert_close(parts, expected, tolerance)
        assert parts.sum() == pytest.approx(whole, abs=tolerance * np.abs(expected).sum())  # with no help from `rest`


@pytest.mark.parametrize("name", [*IGNORED, *PLAIN])
def test_direct_effects_equal_the_references_and_sum_to_the_whole_or_are_refused(name, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    if name == "gemma4":
        with pytest.raises(sl.SteerlineError, match="does not support 'logit_attribution': its site 'heads' is not"):
            served.info.require("logit_attribution")
    elif name not in WITHOUT_DIRECT_EFFECTS:
        assert_direct_effects_equal(served, Reference(tiny_model(name)))
        served.info.require("logit_attribution")
    else:
        with pytest.raises(sl.SteerlineError, match=f"{name}.* does not support 'logit_attribution': it has no site"):
            served.info.require("logit_attribution")


def test_blooms_parts_sum_to_the_whole_though_its_modules_add_the_stream_themselves(tiny_model, vectors):
    readout = LogitAttribution(len(PROMPT) - 1, (9, 10), held_bytes=0)
    [output] = InProcess(tiny_model("bloom"), vectors).run([Item(PROMPT, CaseList([()]), (readout,))])
    ours = output.of(DirectEffects)
    logits = Reference(tiny_model("bloom")).logits(PROMPT)[-1]
    total = ours.embedding + ours.heads.sum() + ours.mlps.sum() + ours.biases
    assert total == pytest.approx(logits[9] - logits[10], abs=1e-4)


def test_a_model_that_does_something_unknown_to_its_logits_is_refused_direct_effects(tiny_model, vectors, monkeypatch):
    forward = Reference(tiny_model("falcon")).model.__class__.forward

    def doubles_its_logits(model, *args, **named):
        output = forward(model, *args, **named)
        output.logits = 2 * output.logits
        return output

    monkeypatch.setattr("transformers.FalconForCausalLM.forward", doubles_its_logits)
    with pytest.raises(sl.SteerlineError, match="its logits are not the sum of what its heads and MLPs add"):
        InProcess(tiny_model("falcon"), vectors).info.require("logit_attribution")


# Estimated patches


def estimating(served, pair, site, integrated=False, layers=(0, 1, 2, 3)):
    """Returns the readout of every position, and of every head or neuron where the site has those."""
    parts = served.info.heads_at(Site(layers[0], site)) or 1
    grid = EstimatedGrid(site, layers, parts, range(parts), by_part=True, by_position=True, integrated=integrated)
    positions = range(pair.start, len(pair.prompt.tokens))
    return EstimatePatches(pair, grid, [Match(position, position, None) for position in positions])


def assert_estimates_equal(served, reference, site, choices=TOKENS, steers=(), integrated=False, tolerance=2e-4):
    pairs = [pair_of(served, prompt, source, choices, steers) for prompt, source in [(PROMPT, SOURCE), SHORT]]
    layers = served.info.layers_with(site)
    readouts = [estimating(served, pair, site, integrated, layers) for pair in pairs]
    for pair, ours in zip(pairs, results_of(served, readouts, PatchEstimates), strict=True):
        prompt, source = list(pair.prompt.tokens), list(pair.source.tokens)
        products = estimated_changes(
            reference, prompt, source, choices, site, steers, served.vectors, integrated, layers=layers
        )
        by_part = products.reshape(len(layers), len(prompt), readouts[0].grid.part_count, -1).sum(3)
        assert_close(ours.changes, by_part[:, pair.start :].swapaxes(1, 2), tolerance)
        if tolerance < 1e-3:
            for scores, ids in ((ours.prompt, prompt), (ours.source, source)):
                expected = reference_logprobs(reference, ids, choices, steers, served.vectors)
                np.testing.assert_allclose(scores.logprobs[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [*IGNORED, "falcon", "llama4"])
def test_estimates_equal_autograds_at_every_site_of_every_family(name, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    reference = Reference(tiny_model(name))
    for site in served.info.site_widths:
        assert_estimates_equal(served, reference, site, TOKENS[:2])


@pytest.mark.parametrize(
    "name", ["bloom", "gemma4", "lfm2", "minimax", "mamba", "jamba", "qwen3_next", "phi3-longrope"]
)
def test_estimates_in_the_stream_are_the_slope_of_a_small_patch_in_any_model(name, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    reference = Reference(tiny_model(name))
    [ours] = results_of(served, [estimating(served, pair_of(served, PROMPT, SOURCE), "resid_post")], PatchEstimates)
    source_states = torch.tensor(reference.states(SOURCE))

    def log_odds(patched_layer, share):
        def patch(layer, states):
            if layer == patched_layer:
                states[9] = torch.lerp(states[9], source_states[layer, 9], share)

        logprobs = reference.run(list(PROMPT), len(PROMPT), patch=patch).logprobs[-1]
        return logprobs[9] - np.logaddexp(logprobs[10], logprobs[11])

    slopes = [(log_odds(layer, 0.002) - log_odds(layer, -0.002)) / 0.004 for layer in range(tiny.LAYERS)]
    assert_close(ours.changes[:, 0, 9 - len(PROMPT)], slopes, tolerance=0.03)


@pytest.mark.parametrize("integrated", [False, True])
@pytest.mark.parametrize("choices", [WORDS, TOKENS[:1], WORDS[1:2]], ids=["words", "one token", "one word"])
@pytest.mark.parametrize("name", ["gemma2", "falcon"])
def test_any_choices_can_be_estimated_by_either_method(name, choices, integrated, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    assert_estimates_equal(served, Reference(tiny_model(name)), "heads", choices, integrated=integrated)


@pytest.mark.parametrize("integrated", [False, True])
@pytest.mark.parametrize("name", ["llama", "granite", "falcon"])
def test_the_gradient_passes_through_every_kind_of_steer(name, integrated, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    steers = [
        sl.Steer("a", [0], site="resid_pre", op="project_out"),
        sl.Steer("a", [1], alpha=0.3, scale="relative", keep_norm=True, positions="1:"),
        sl.Steer("b", [2], site="attn_out", op="clamp", alpha=2, positions="answer"),
        sl.Steer(None, [2], site="mlp_out", op="zero", positions="last"),
        sl.Steer(["a", "b"], [2], op="project_out", when={"vector": "b", "above": 0}),
    ]
    assert_estimates_equal(served, Reference(tiny_model(name)), "resid_post", WORDS[:2], steers, integrated)


def test_the_gradient_passes_through_a_features_clamp_that_a_score_has_used_before(tiny_model, vectors):
    sae = random_sae("resid_post", 1, tiny.HIDDEN)
    served = InProcess(tiny_model(), vectors)
    served.sets = [sae]
    steers = [sl.Steer(sae=sae, feature=feature, op="clamp", alpha=2) for feature in range(4)]
    served.run([served.item(PROMPT, [steers], TOKENS)])
    assert_estimates_equal(served, Reference(tiny_model()), "resid_pre", steers=steers)


# Edges and circuits


def edges_of(graph):
    return [
        (graph.writers[writer], target, group.input_name)
        for group in graph.groups
        for target in group.targets
        for writer in range(group.writer_count)
    ]


def assert_circuits_equal(served, reference, choices=TOKENS, values=None, integrated=False, tolerance=2e-4):
    graph = EdgeGraph(served.info)
    edges = edges_of(graph)
    pairs = [pair_of(served, *texts, choices, values=values) for texts in [SHORT, (PROMPT, SOURCE), (SOURCE, PROMPT)]]
    expected = PairGraphs(reference, PROMPT, SOURCE, choices, not graph.mlp_reads_attention, values)
    ends = [expected.prompt_measure, expected.source_measure]

    ours = results_of(served, [ScoreEdges(pair, graph.edge_count, integrated) for pair in pairs], EdgeScores)[1]
    scores = expected.scores(integrated)
    assert scores.keys() == set(edges)
    assert_close(ours.scores * np.sign(ends[1] - ends[0]), [scores[edge] for edge in edges], tolerance)

    order = np.random.default_rng(0).permutation(len(edges))
    circuits = Circuits(graph.numbers([Edge(*edges[number]) for number in order]), [len(edges), 0, len(edges) // 2])
    ours = results_of(served, [RunCircuits(pair, circuits) for pair in pairs], CircuitMeasures)[1]
    with_half = expected.measure_with({edges[number] for number in order[: len(edges) // 2]})
    assert_close([ours.prompt, ours.source, *ours.circuits], [*ends, ends[1], ends[0], with_half], tolerance)


@pytest.mark.parametrize("name", IGNORED)
def test_edges_scores_and_circuits_equal_the_graph_written_out_in_every_family(name, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    lacking = {"opt-350m": "attn_out", "deepseek_v3": "q"}.get(name)
    if not lacking:
        served.info.require("edges")
        assert_circuits_equal(served, Reference(tiny_model(name)))
    else:
        with pytest.raises(sl.SteerlineError, match=f"does not support 'circuit': it has no site '{lacking}'"):
            served.info.require("edges")


@pytest.mark.parametrize(("name", "choices", "values"), [("gpt2", WORDS[:3], None), ("olmo2", TOKENS, (1, 5, 2))])
def test_integrated_scores_follow_words_and_values(name, choices, values, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors)
    assert_circuits_equal(served, Reference(tiny_model(name)), choices, values, integrated=True)


def test_the_plain_path_refuses_circuits_and_says_why(tiny_model, vectors):
    with pytest.raises(sl.SteerlineError, match=r"does not support 'circuit': that needs the shared path.*'falcon'"):
        InProcess(tiny_model("falcon"), vectors).info.require("edges")


def test_gpt2_has_the_number_of_edges_that_the_literature_gives(tiny_model, vectors):
    info = replace(InProcess(tiny_model("gpt2"), vectors).info, layers=12, heads=12, kv_heads=12)
    assert EdgeGraph(info).edge_count == 32_491


# All three


def assert_all_equal(served, reference, tolerance=2e-4):
    assert_direct_effects_equal(served, reference, tolerance)
    assert_estimates_equal(served, reference, "k", steers=[sl.Steer("b", [1], site="mlp_out")], tolerance=tolerance)
    if served.info.path == "shared":
        assert_circuits_equal(served, reference, tolerance=tolerance)


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["gemma3", "gpt2", "falcon"])
def test_half_precision_gives_the_same_within_its_rounding(name, half, tiny_model, vectors):
    assert_all_equal(InProcess(tiny_model(name), vectors, half), Reference(tiny_model(name)), **COARSE)


@pytest.mark.parametrize("products", ["onednn", "torch-linear"])
@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_the_other_products_give_the_same(name, products, tiny_model, vectors, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    if products == "torch-linear":
        monkeypatch.setattr(onednn, "supports", lambda *_: False)
    served = InProcess(tiny_model(name), vectors, device="cpu")
    assert served.info.kernels[0] == products
    assert_all_equal(served, Reference(tiny_model(name)))


@pytest.mark.parametrize("name", ["llama", "gpt2", "falcon"])
def test_weights_that_stay_in_half_precision_give_the_same(name, tiny_model, vectors, tmp_path):
    tiny.save(name, tmp_path)
    Reference(tmp_path).model.bfloat16().save_pretrained(tmp_path)
    assert_all_equal(InProcess(tmp_path, vectors, device="cpu"), Reference(tmp_path))


def test_a_model_in_4_bits_gives_what_its_own_weights_do(tiny_model, vectors, tmp_path, monkeypatch):
    reference = save_quantised(tiny_model("qwen2"), tmp_path, bits=4)
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    served = InProcess(tmp_path, vectors)
    served.info.require("edges")
    assert_all_equal(served, reference)


def test_a_model_in_8_bits_does_within_the_rounding_of_its_layers_inputs(tiny_model, vectors, tmp_path):
    reference = save_quantised(tiny_model("qwen2"), tmp_path, bits=8)
    served = InProcess(tmp_path, vectors)
    assert_direct_effects_equal(served, reference, **COARSE)
    assert_estimates_equal(served, reference, "mlp_out", steers=[sl.Steer("b", [1], site="mlp_out")], **COARSE)
    assert_circuits_equal(served, reference, **COARSE)


@pytest.mark.parametrize("name", ["gpt_oss", "falcon"])
def test_with_no_memory_to_spare_each_block_is_run_again_and_gives_the_same(name, tiny_model, vectors, monkeypatch):
    def work_of_estimates(served):
        results_of(served, [estimating(served, pair_of(served, PROMPT, SOURCE), "heads")], PatchEstimates)
        return served.work

    work_with_room = work_of_estimates(InProcess(tiny_model(name), vectors))
    monkeypatch.setattr("steerline_server.engines.torch.engine.attribution_budget", lambda *_: 0)
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 100)
    served = InProcess(tiny_model(name), vectors)
    assert_all_equal(served, Reference(tiny_model(name)))
    assert work_of_estimates(served) > work_with_room
    with pytest.raises(OverLimit, match=r"its gradients would take \d+ MiB, and the limit is 0; .* the 4 tokens from"):
        served.engine.check_gradient_fits(estimating(served, pair_of(served, PROMPT, SOURCE), "heads"))


def test_the_tokens_before_the_first_difference_run_once_and_have_no_gradient(tiny_model, vectors):
    served = InProcess(tiny_model(), vectors)
    pairs = [pair_of(served, PROMPT, (*PROMPT[:9], token, *PROMPT[10:])) for token in (40, 41)]
    results_of(served, [estimating(served, pair, "heads") for pair in pairs], PatchEstimates)
    assert served.work == 9 + 2 * 4 * 3  # for each pair, four tokens of the source, and of the prompt there and back


@pytest.mark.parametrize("name", ["llama", "falcon"])
def test_a_batch_in_a_pause_is_neither_steered_nor_read_and_changes_nothing(name, tiny_model, vectors):
    served = InProcess(tiny_model(name), vectors, prefix_cache_bytes=0)
    steers = [sl.Steer("a", [1], site="mlp_out")]
    readouts = [estimating(served, pair_of(served, PROMPT, SOURCE, steers=steers), "v", integrated=True)]
    if name == "llama":
        graph = EdgeGraph(served.info)
        pair = pair_of(served, PROMPT, SOURCE)
        readouts += [ScoreEdges(pair, graph.edge_count, False), RunCircuits(pair, Circuits(np.arange(200), [200]))]
    score = served.item(PROMPT, choices=TOKENS)
    [alone] = served.run([score])
    items = list(map(item_of, readouts))
    undisturbed = served.run(items)
    in_pauses = []

    outputs = served.run([*items, score], pause=lambda: in_pauses.extend(served.engine.run([score], lambda: None)[0]))
    assert len(in_pauses) > 4
    for output in [*in_pauses, outputs[-1]]:
        np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs, alone.of(ChoiceLogprobs).logprobs, atol=1e-5)
    assert_close(outputs[0].of(PatchEstimates).changes, undisturbed[0].of(PatchEstimates).changes, 1e-6)
    if name == "llama":
        assert_close(outputs[1].of(EdgeScores).scores, undisturbed[1].of(EdgeScores).scores, 1e-6)
        assert_close(outputs[2].of(CircuitMeasures).circuits, undisturbed[2].of(CircuitMeasures).circuits, 1e-6)


def test_in_float16_a_pair_has_the_same_scores_beside_one_whose_gradient_is_far_larger(tiny_model, vectors):
    served = InProcess(tiny_model(), vectors, "float16")
    edge_count = EdgeGraph(served.info).edge_count
    small, large = (
        ScoreEdges(pair_of(served, PROMPT, SOURCE, values=(0, step, 2 * step)), edge_count, False) for step in (1, 1e7)
    )
    [alone] = results_of(served, [small], EdgeScores)
    beside, scaled = results_of(served, [small, large], EdgeScores)
    assert_close(beside.scores, alone.scores, 0.01)
    assert_close(scaled.scores / 1e7, alone.scores, 0.01)


def test_the_scheduler_is_told_all_the_work_of_pairs_though_their_prompts_are_the_same(tiny_model, vectors):
    served = InProcess(tiny_model(), vectors)
    pairs = [pair_of(served, PROMPT, (first, *PROMPT[1:]), WORDS) for first in (40, 41, 42)]
    for make_readout in (
        lambda pair: estimating(served, pair, "heads"),
        lambda pair: estimating(served, pair, "heads", integrated=True),
        lambda pair: ScoreEdges(pair, EdgeGraph(served.info).edge_count, integrated=True),
        lambda pair: RunCircuits(pair, Circuits(np.arange(9), [1, 3, 9])),
    ):
        items = [item_of(make_readout(pair)) for pair in pairs]
        served.run(items)
        assert served.engine.costs.of(items).work == pytest.approx(served.work + len(PROMPT))
