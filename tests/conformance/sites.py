"""The sites that every engine has, patching, and the lens. Needs the same fixture as `Conformance`."""

from functools import partial

import numpy as np
import pytest
import torch

import steerline as sl
from conformance.generation import generate, ids_of, together
from conformance.scores import CHOICES
from support.reference import assert_scores_equal, assert_states_equal, projection

SITES = ["resid_pre", "heads", "attn_out", "resid_mid", "mlp_out", "resid_post"]
PROMPT = np.random.default_rng(3).integers(2, 300, 70).tolist()  # longer than a step of vLLM's in the tests


class SiteVectors:
    """Two vectors for the stream's sites, `a` and `b`, and two for the heads, `a-heads` and `b-heads`."""

    def __init__(self, stream_vectors, heads_width):
        rng = np.random.default_rng(1)
        rows = {f"{name}-heads": rng.normal(size=(4, heads_width)) / 3 for name in "ab"}
        self.sets = [stream_vectors, sl.Vectors(rows, site="heads")]
        self.by_name = {name: vector for vectors in self.sets for name, vector in vectors.items()}


def vector_at(site, name):
    return f"{name}-heads" if site == "heads" else name


def steers_at(site, layer, last_head):
    """Returns steers of one site that give another result in any other order."""
    a = vector_at(site, "a")
    b = vector_at(site, "b")
    steers = [
        sl.Steer(a, [layer], site=site, alpha=0.4, scale="relative", positions="5:,answer"),
        sl.Steer(b, [layer], site=site, op="clamp", alpha=1.5, keep_norm=True, when={"vector": a, "above": 0.1}),
    ]
    if site == "heads":  # under tensor parallelism, the first head and the last are on different workers
        gate = {"vector": b, "below": 0}
        steers.insert(0, sl.Steer(layers=[layer], site=site, heads=[1], op="zero", positions="-20:"))
        steers.append(sl.Steer(a, [layer], site=site, heads=[last_head, 0], scale="relative", alpha=-0.6, when=gate))
    return steers


def steers_everywhere(last_head, sites=SITES):
    return [steer for site in sites for steer in steers_at(site, 1, last_head)]


def of_heads(states, heads, head_count):
    """Takes [..., all heads side by side], and returns the chosen heads, side by side."""
    by_head = states.reshape(*states.shape[:-1], head_count, -1)
    return by_head[..., heads, :].reshape(*states.shape[:-1], -1)


def lens_logits(reference, states):
    """Returns the logits [states, vocabulary] that the model gives when these are its last block's output."""
    last_layer = len(reference.layers) - 1

    def put_in(layer, own_states):
        if layer == last_layer:
            own_states[:] = torch.tensor(states)

    logits = []
    with reference.model.register_forward_hook(lambda model, args, output: logits.append(output.logits[0])):
        reference.run([5] * len(states), len(states), patch=put_in)
    return logits[0]


def patched_logprobs(served, source, site, cells, positions, steers=()):
    """Returns the logprobs of `CHOICES[0]` after `PROMPT`, with the source's states at each (layer, head)."""
    reference = served.reference
    head_count = served.client.info().heads
    source_states = torch.tensor(reference.states(source, steers, served.vectors, site))

    def patch(layer, states):
        for head in [head for cell_layer, head in cells if cell_layer == layer]:
            own = states.view(len(states), head_count, -1)
            own[positions, head] = source_states[layer].view(own.shape)[positions, head]

    _, endings = reference.split(PROMPT, CHOICES[0])
    logprobs = reference.run(PROMPT, len(PROMPT), steers, served.vectors, site, patch).logprobs
    return logprobs[-1, [token for [token] in endings]]


class SiteConformance:
    @pytest.fixture
    @staticmethod
    def site_vectors(served):
        return SiteVectors(served.vectors, served.client.info().site_widths["heads"])

    @pytest.mark.parametrize("site", SITES)
    def test_a_site_is_steered_and_captured_as_in_the_reference(self, served, site_vectors, site):
        reference = served.reference
        last_head = served.client.info().heads - 1
        cases = [[], steers_at(site, 0, last_head), steers_at(site, 3, last_head), steers_everywhere(last_head)]
        prompts = [sl.Prompt(token_ids=PROMPT, steers=case) for case in cases]
        ours = served.client.capture(prompts, site=site, positions="all", choices=CHOICES[2], vectors=site_vectors.sets)
        by_prompt = np.split(ours.to_numpy(), len(cases))
        for case, states, scores in zip(cases, by_prompt, ours.scores.to_dicts(), strict=True):
            assert_states_equal(states, reference.states(PROMPT, case, site_vectors.by_name, site).swapaxes(0, 1))
            assert_scores_equal(scores, reference.logprobs(PROMPT, CHOICES[2], case, site_vectors.by_name))

    def test_a_steer_finds_nothing_in_the_cache_from_the_same_steer_at_another_site(self, served, site_vectors):
        steers = [sl.Steer("a", [1], site=site) for site in SITES if site != "heads"]
        steers += [sl.Steer(layers=[1], site="heads", heads=[head], op="zero") for head in (0, 1)]
        for steer in steers:
            [row] = served.client.score([PROMPT], CHOICES[0], steers=[steer], vectors=site_vectors.sets).to_dicts()
            assert_scores_equal(row, served.reference.logprobs(PROMPT, CHOICES[0], [steer], site_vectors.by_name))

    def test_chosen_heads_are_captured_pooled_and_projected(self, served, site_vectors):
        count = served.client.info().heads
        heads = [count - 1, 0]
        capture = partial(served.client.capture, [PROMPT], site="heads", heads=heads, vectors=site_vectors.sets)
        states = of_heads(served.reference.states(PROMPT, site="heads"), heads, count)  # [layers, tokens, two heads]
        assert_states_equal(capture().to_numpy()[0], states[:, -1])
        assert_states_equal(capture(pool="mean").to_numpy()[0], states[:, 1:].mean(1))
        vectors = of_heads(site_vectors.by_name["a-heads"], heads, count)
        expected = [projection(state, vector) for state, vector in zip(states[:, -1], vectors, strict=True)]
        np.testing.assert_allclose(capture(project=["a-heads"]).to_numpy().ravel(), expected, atol=1e-3, rtol=0)

    def test_generations_are_steered_gated_and_monitored_at_every_site(self, served, site_vectors):
        reference = served.reference
        steers = steers_everywhere(served.client.info().heads - 1)
        monitors = [sl.Monitor(vector_at(site, "b"), 1, site=site) for site in SITES]
        prompts = [PROMPT[: 22 + 4 * index] for index in range(8)]
        options = {"vectors": site_vectors.sets, "monitors": monitors, "max_tokens": 6}
        generations = together([partial(generate, served, prompt, steers, **options) for prompt in prompts])
        for prompt, tokens in zip(prompts, generations, strict=True):
            ids = prompt + ids_of(tokens)[:-1]
            first = len(prompt) - 1
            for index, monitor in enumerate(monitors):
                states, logprobs = reference.run(ids, len(prompt), steers, site_vectors.by_name, monitor.site)
                for token, state in zip(tokens, states[1, first:], strict=True):
                    expected = projection(state, site_vectors.by_name[monitor.vector][1])
                    assert abs(token.readings[index] - expected) < 1e-4 * np.linalg.norm(state)
            assert ids_of(tokens) == logprobs[first:].argmax(-1).tolist()
            for position, token in enumerate(tokens, first):
                assert token.steers == sorted(steer for at, steer in reference.acted if at == position)
        assert (
            len({tuple(token.steers) for tokens in generations for token in tokens}) > 1
        )  # the gates do open and shut

    def test_a_gate_on_the_prompt_alone_is_not_reported_for_later_tokens(self, served):
        steer = sl.Steer("a", [1], positions="prompt", when={"vector": "b", "above": -1e6})
        tokens = generate(served, PROMPT[:9], [steer], max_tokens=4)
        assert [token.steers for token in tokens] == [[0], [], [], []]

    @pytest.mark.parametrize("site", SITES)
    def test_a_patch_of_each_layer_equals_the_reference(self, served, site):
        source = [*PROMPT[:2], 301, *PROMPT[3:]]
        steers = [sl.Steer("a", [1], alpha=0.1 * (1 + turn), positions="10:") for turn in range(4)]
        options = {"site": site, "positions": ":60", "steers": steers, "vectors": served.vectors}
        table = served.client.patch([PROMPT], [source], CHOICES[0], by="layer", **options)
        patched = table.filter(run="patched")
        assert patched["layer"].to_list() == [0, 1, 2, 3]
        for row in patched.to_dicts():
            cells = [(row["layer"], head) for head in range(served.client.info().heads)]
            assert_scores_equal(row, patched_logprobs(served, source, site, cells, slice(60), steers))

    def test_patches_of_single_heads_and_of_sets_equal_the_reference_for_each_source(self, served):
        """The patches of two sources are at the same places, so only their states keep them apart in a cache."""
        cells = {"apart": [(2, 1), (0, 0), (2, 0)], "alone": [(1, served.client.info().heads - 1)]}
        for source in (PROMPT[::-1], sorted(PROMPT)):
            table = served.client.patch([PROMPT], [source], CHOICES[0], site="heads", cells=cells, by=[])
            patched = table.filter(run="patched")
            assert patched["cell"].to_list() == list(cells)
            for row in patched.to_dicts():
                assert_scores_equal(row, patched_logprobs(served, source, "heads", cells[row["cell"]], slice(None)))

    @pytest.mark.parametrize("pool", [None, "mean"])
    def test_the_lens_of_states_equals_the_reference(self, served, pool):
        table = served.client.capture([PROMPT], site="resid_mid", positions="1:", pool=pool, lens=3).scan().collect()
        states = served.reference.states(PROMPT, site="resid_mid")[:, 1:].swapaxes(0, 1)  # [positions, layers, hidden]
        rows = states.mean(0) if pool else states.reshape(-1, states.shape[-1])
        logprobs = lens_logits(served.reference, rows).log_softmax(-1)
        ours = table["top_logprobs"].to_list()
        np.testing.assert_allclose(ours, logprobs.topk(3).values, atol=1e-3, rtol=0)
        np.testing.assert_allclose(
            ours, logprobs.gather(1, torch.tensor(table["top_ids"].to_list())), atol=1e-3, rtol=0
        )

    def test_the_lens_of_a_direction_equals_the_reference(self, served, site_vectors):
        with pytest.raises(sl.SteerlineError, match="the lens reads the residual stream, and vector 'a-heads'"):
            served.client.lens(site_vectors.sets[1], 5)
        vectors = served.vectors["a"]
        states = vectors / np.sqrt((vectors**2).mean(1, keepdims=True))
        scores = (lens_logits(served.reference, states) - lens_logits(served.reference, -states)) / 2
        table = served.client.lens(served.vectors, 5).filter(vector="a")
        assert table["top_ids"].to_list() == scores.topk(5).indices.tolist()
        np.testing.assert_allclose(table["top_logits"].to_list(), scores.topk(5).values, atol=1e-3, rtol=0)
