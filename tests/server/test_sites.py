"""Every site, operator and readout against the reference, on both paths."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest

import steerline as sl
from steerline_data.sites import COMPONENTS, QKV, Site
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.generation import MonitorDirection
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.readouts.own_tokens import OwnTokens, TokenLogprobs
from steerline_server.engines.readouts.states import StateValues
from steerline_server.engines.torch.models.architectures import FAMILIES, CannotShare
from support import tiny
from support.in_process import InProcess, assert_greedy, reference_logprobs
from support.peculiarities import IGNORED
from support.random_saes import KINDS, random_sae
from support.random_steers import STEM, random_steer, served_with_vectors
from support.reference import Reference, assert_states_equal, kl, projection

# The families whose attention and MLP read the same stream, and those whose MLP is a mixture of experts.
PARALLEL = {"gpt_neox", "gptj", "phi", "cohere", "cohere2", "stablelm", "falcon"}
EXPERTS = {"olmoe", "granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss"}
CHOICES = [[9], [10, 11, 12], [10, 13]]
DEPTH = 10  # the layers of a `DeepModel`


def missing_sites(name):
    if name == "opt-350m":  # which norms the stream itself, so that nothing is only added to it
        return {"attn_out", "resid_mid", "mlp_out"}
    if name == "deepseek_v3":  # whose attention makes them from latents
        return set(QKV)
    if name in PARALLEL:
        return {"resid_mid"}
    if name in EXPERTS:
        return {"neurons"}
    return set()


def assert_the_two_sums_hold(states):
    """Attention's output takes the stream to `resid_mid`, and the MLP's from there to `resid_post`."""
    after_attention = states["resid_pre"] + states["attn_out"]
    if "resid_mid" in states:
        assert_states_equal(after_attention, states["resid_mid"])
    assert_states_equal(after_attention + states["mlp_out"], states["resid_post"])


@pytest.mark.parametrize("name", [*IGNORED, "falcon"])
def test_a_family_has_its_sites_whose_two_sums_hold_and_which_equal_the_reference(name, tiny_model):
    served, vectors = served_with_vectors(tiny_model(name))
    reference = Reference(tiny_model(name))
    sites = list(served.info.site_widths)
    assert sites == [site for site in COMPONENTS if site not in missing_sites(name)]
    assert served.info.layer_widths == ({"neurons": (96, 0, 0, 0)} if name == "deepseek_v3" else {})
    layers = {site: served.info.layers_with(site) for site in sites}

    def checked_states(steers):
        """Returns each site's states [tokens, layers, width], which it has compared with the reference."""
        outputs = served.run([served.item(STEM, [steers], layers=layers[site], site=site) for site in sites])
        states = {}
        for site, output in zip(sites, outputs, strict=True):
            states[site] = output.of(StateValues).values
            assert_states_equal(
                states[site], reference.states(STEM, steers, vectors, site, layers[site]).swapaxes(0, 1)
            )
        return states

    unsteered = checked_states([])
    if name != "opt-350m":
        assert_the_two_sums_hold(unsteered)
    steered_layers = {site: [1] if 1 in layers[site] else [0] for site in sites}
    checked_states([sl.Steer(f"a-{site}", steered_layers[site], site=site, positions="3:") for site in sites])


@pytest.mark.parametrize(
    ("name", "sites"),
    [("bloom", COMPONENTS), ("mamba", ("resid_pre", "resid_post")), ("qwen3_5", COMPONENTS)],
)
def test_a_model_of_no_known_family_has_the_sites_that_pass_the_check(name, sites, tiny_model):
    assert tuple(InProcess(tiny_model(name), None).info.site_widths) == sites


def test_a_site_that_a_wrong_entry_names_is_not_offered(tiny_model, monkeypatch):
    monkeypatch.setitem(FAMILIES, "gemma2", replace(FAMILIES["gemma2"], block=FAMILIES["llama"].block))
    offered = InProcess(tiny_model("gemma2"), None).info.site_widths
    assert {"attn_out", "resid_mid", "mlp_out"}.isdisjoint(offered)


@dataclass
class DeepModel:
    """A model with enough layers for some to pass with nothing forking or ending in them."""

    served: InProcess
    reference: Reference
    vectors: dict
    saes: list

    def random_steers(self, rng, most=3):
        count = rng.integers(most + 1)
        return [random_steer(rng, self.served.info, self.saes) for _ in range(count)]

    def random_site(self, rng):
        return str(rng.choice(list(self.served.info.site_widths)))

    def item(self, prompt, cases, readout):
        return Item(tuple(prompt), CaseList(map(self.served.case, cases)), (readout,))

    def expected_logprobs(self, prompt, cases):
        """Returns the reference's logprobs [cases, tokens, vocabulary]."""
        return np.array([self.reference.run(prompt, len(prompt), case, self.vectors).logprobs for case in cases])


def refuse_to_share(model):
    raise CannotShare("the test wants the plain path")


@pytest.fixture(
    scope="module",
    params=["llama", "gemma2", "gpt2", "granite", "gpt_neox", "mixtral", "llama-plain", "granite-plain", "falcon"],
)
def deep(request, tmp_path_factory):
    name = request.param.removesuffix("-plain")
    forced_plain = request.param.endswith("-plain")
    settings = {"num_hidden_layers": DEPTH}
    if name == "gemma2":
        settings["layer_types"] = ["sliding_attention", "full_attention"] * (DEPTH // 2)
    folder = tmp_path_factory.mktemp(name)
    tiny.save(name, folder, **settings)

    with pytest.MonkeyPatch.context() as patched:
        if forced_plain:
            patched.setattr("steerline_server.engines.torch.start.family_of", refuse_to_share)
        patched.setattr("steerline_server.engines.torch.shared.attention_choice._chunk_rows", lambda *_: 24)
        served, vectors = served_with_vectors(folder)
    assert served.info.path == ("plain" if forced_plain or name == "falcon" else "shared")

    saes = []  # one of each kind, each at another site and layer
    sites = [site for site in served.info.site_widths if site not in QKV]
    for kind in range(len(KINDS)):
        site = sites[kind]
        saes.append(random_sae(site, layer=2 * kind, width=served.info.site_widths[site], kind=kind))
    served.sets += saes
    return DeepModel(served, Reference(folder), vectors, saes)


def two_random_prompts(rng):
    """Returns prompts that start alike, and may be the same."""
    return [STEM[: rng.choice([4, 9, 20])] + [2] * rng.integers(3) for _ in range(2)]


def test_random_cases_give_the_references_scores_and_kl(deep):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        background = deep.random_steers(rng, most=1)
        prompts = two_random_prompts(rng)
        cases = [background] + [background + deep.random_steers(rng) for _ in range(3)]
        choices = CHOICES[: rng.choice([1, 3])]
        readout = Choices(tuple(map(tuple, choices)), kl=True)

        outputs = deep.served.run([deep.item(prompt, cases, readout) for prompt in prompts])
        for prompt, output in zip(prompts, outputs, strict=True):
            ours = output.of(ChoiceLogprobs)
            expected = [reference_logprobs(deep.reference, prompt, choices, case, deep.vectors) for case in cases]
            np.testing.assert_allclose(ours.logprobs, expected, atol=1e-3, rtol=0)
            next_token = deep.expected_logprobs(prompt, cases)[:, -1]  # [cases, vocabulary]
            np.testing.assert_allclose(ours.kl[:, 0], kl(next_token[0], next_token), atol=1e-3, rtol=0)


def test_random_steers_give_the_references_states_at_a_random_site(deep):
    for seed in range(100, 115):
        rng = np.random.default_rng(seed)
        site = deep.random_site(rng)
        layers = rng.choice(DEPTH, 2, replace=False).tolist()
        items = []
        expected = []
        for prompt in two_random_prompts(rng):
            steers = deep.random_steers(rng)
            positions = range(rng.integers(len(prompt)), len(prompt))
            items.append(deep.served.item(prompt, [steers], layers=layers, positions=positions, site=site))
            states = deep.reference.states(prompt, steers, deep.vectors, site)
            expected.append(states[layers][:, positions].swapaxes(0, 1))  # [positions, layers, width]

        for output, states in zip(deep.served.run(items), expected, strict=True):
            assert_states_equal(output.of(StateValues).values, states)


def test_random_cases_give_the_references_logprobs_and_kl_for_every_token(deep, monkeypatch):
    monkeypatch.setattr("steerline_server.engines.torch.readouts.head._LOGITS_AT_ONCE", 14 * tiny.VOCABULARY)
    for seed in range(200, 208):
        rng = np.random.default_rng(seed)
        prompt, _ = two_random_prompts(rng)
        cases = [deep.random_steers(rng) for _ in range(rng.integers(1, 4))]
        position_count = rng.integers(1, len(prompt))
        positions = np.sort(rng.choice(np.arange(1, len(prompt)), position_count, replace=False))
        tokens = np.array(prompt)[positions]

        [output] = deep.served.run([deep.item(prompt, cases, OwnTokens(positions.tolist(), kl=True))])
        ours = output.of(TokenLogprobs)
        predictions = deep.expected_logprobs(prompt, cases)[:, positions - 1]  # [cases, positions, vocabulary]
        np.testing.assert_allclose(ours.logprobs, predictions[:, range(len(tokens)), tokens], atol=1e-3, rtol=0)
        np.testing.assert_allclose(ours.kl, kl(predictions[0], predictions), atol=1e-3, rtol=0)
        assert (ours.greedy == (predictions.argmax(-1) == tokens)).all()


class MonitoredGeneration(NamedTuple):
    prompt: list[int]
    steers: list[sl.Steer]
    site: str  # at which the monitor reads along that site's vector `a`
    layer: int


def test_random_steers_give_the_references_greedy_tokens_readings_and_gates(deep):
    rng = np.random.default_rng(300)
    requests = []
    generations = []
    for _ in range(14):
        prompt = STEM[: rng.choice([4, 9])]
        steers = deep.random_steers(rng)
        site = deep.random_site(rng)
        layer = int(rng.integers(DEPTH))
        vector = deep.vectors[f"a-{site}"][layer]
        monitor = MonitorDirection(Site(layer, site), vector / np.linalg.norm(vector))
        requests.append(MonitoredGeneration(prompt, steers, site, layer))
        generations.append(deep.served.generation(prompt, steers, count=5, monitors=[monitor]))

    for request, generation, tokens in zip(requests, generations, deep.served.generate(generations), strict=True):
        assert_greedy(deep.reference, request.prompt, request.steers, deep.vectors, tokens)
        assert_readings_and_gates_equal(deep, request, generation.case, tokens)


def assert_readings_and_gates_equal(deep, request, edits, tokens):
    prompt, steers, site, layer = request
    ids = prompt + [token.id for token in tokens[:-1]]
    states = deep.reference.run(ids, len(prompt), steers, deep.vectors, site).states[layer]
    for position, token in enumerate(tokens, len(prompt) - 1):
        reading = projection(states[position], deep.vectors[f"a-{site}"][layer])
        assert token.readings[0] == pytest.approx(reading, abs=1e-4 * float(np.linalg.norm(states[position])))
        acted = {edit.steer for edit, did_act in zip(edits, token.acted, strict=True) if did_act}
        assert acted == {steer for acted_at, steer in deep.reference.acted if acted_at == position}
