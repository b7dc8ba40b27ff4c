"""Every site, operator and readout against the reference, on both paths."""

from dataclasses import replace

import numpy as np
import pytest

import steerline as sl
from steerline_data.sites import COMPONENTS, Site
from steerline_server.engines.edits.edit import CaseList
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

PARALLEL = {"gpt_neox", "gptj", "phi", "cohere", "cohere2", "stablelm", "falcon"}
EXPERTS = {"olmoe", "granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss"}
CHOICES = [[9], [10, 11, 12], [10, 13]]


def refuse(model):
    raise CannotShare("the test wants the plain path")


@pytest.mark.parametrize("name", [*IGNORED, "falcon"])
def test_a_family_has_its_sites_whose_two_sums_hold_and_which_equal_the_reference(name, tiny_model):
    (served, rows), reference = served_with_vectors(tiny_model(name)), Reference(tiny_model(name))
    lacks = {"resid_mid"} if name in PARALLEL else {"neurons"} if name in EXPERTS else set()
    if name == "opt-350m":  # which norms the stream itself, so that nothing is only added to it
        lacks = {"attn_out", "resid_mid", "mlp_out"}
    assert list(served.info.site_widths) == [site for site in COMPONENTS if site not in lacks]
    steers = [sl.Steer(f"a-{site}", [1], site=site, positions="3:") for site in served.info.site_widths]
    for case in ([], steers):
        items = {site: served.item(STEM, [case], layers=range(4), site=site) for site in served.info.site_widths}
        states = {
            site: one.of(StateValues).values for site, one in zip(items, served.run(list(items.values())), strict=True)
        }
        for site, ours in states.items():
            assert_states_equal(ours, reference.states(STEM, case, rows, site).swapaxes(0, 1))
        if not case and name != "opt-350m":
            mid = states["resid_pre"] + states["attn_out"]
            assert_states_equal(mid, states.get("resid_mid", mid))
            assert_states_equal(mid + states["mlp_out"], states["resid_post"])


@pytest.mark.parametrize(
    ("name", "sites"),
    [("bloom", COMPONENTS), ("mamba", ("resid_pre", "resid_post")), ("qwen3_5", ("resid_pre", "resid_post"))],
)
def test_a_model_of_no_known_family_has_the_sites_that_pass_the_check(name, sites, tiny_model):
    assert tuple(InProcess(tiny_model(name), None).info.site_widths) == sites


def test_a_site_that_a_wrong_entry_names_is_not_offered(tiny_model, monkeypatch):
    monkeypatch.setitem(FAMILIES, "gemma2", replace(FAMILIES["gemma2"], block=FAMILIES["llama"].block))
    assert not {"attn_out", "resid_mid", "mlp_out"} & InProcess(tiny_model("gemma2"), None).info.site_widths.keys()


@pytest.fixture(
    scope="module",
    params=["llama", "gemma2", "gpt2", "granite", "gpt_neox", "mixtral", "llama-plain", "granite-plain", "falcon"],
)
def deep(request, tmp_path_factory):
    """With enough layers for some to pass with nothing forking or ending in them."""
    name, _, plain = request.param.partition("-")
    changes = {"layer_types": ["sliding_attention", "full_attention"] * 5} if name == "gemma2" else {}
    tiny.save(name, folder := tmp_path_factory.mktemp(name), num_hidden_layers=10, **changes)
    with pytest.MonkeyPatch.context() as patched:
        if plain:
            patched.setattr("steerline_server.engines.torch.engine.family_of", refuse)
        patched.setattr("steerline_server.engines.torch.shared.decoder._chunk_rows", lambda *_: 24)
        served, rows = served_with_vectors(folder)
    assert served.info.path == ("plain" if plain or name == "falcon" else "shared")
    widths = list(served.info.site_widths.items())
    saes = [random_sae(widths[kind][0], 2 * kind, widths[kind][1], kind) for kind in range(len(KINDS))]
    served.sets += saes

    def steers(rng, most=3):
        return [random_steer(rng, served.info, saes) for _ in range(rng.integers(most + 1))]

    return served, Reference(folder), rows, steers


def prompts_of(rng):
    return [STEM[: rng.choice([4, 9, 20])] + [2] * rng.integers(3) for _ in range(2)]


def test_random_cases_give_the_references_scores_and_kl(deep):
    served, reference, rows, steers = deep
    for rng in map(np.random.default_rng, range(8)):
        background, prompts = steers(rng, 1), prompts_of(rng)
        cases = [background, *([*background, *steers(rng)] for _ in range(3))]
        choices = Choices(tuple(map(tuple, CHOICES[: rng.choice([1, 3])])), kl=True)
        outputs = served.run([Item(tuple(prompt), CaseList(map(served.case, cases)), (choices,)) for prompt in prompts])
        for prompt, output in zip(prompts, outputs, strict=True):
            expected = [reference_logprobs(reference, prompt, choices.tokens, case, rows) for case in cases]
            np.testing.assert_allclose(output.of(ChoiceLogprobs).logprobs, expected, atol=1e-3, rtol=0)
            nexts = np.array([reference.run(prompt, len(prompt), case, rows)[1][-1] for case in cases])
            np.testing.assert_allclose(output.of(ChoiceLogprobs).kl[:, 0], kl(nexts[0], nexts), atol=1e-3, rtol=0)


def test_random_steers_give_the_references_states_at_a_random_site(deep):
    served, reference, rows, steers = deep
    for rng in map(np.random.default_rng, range(100, 115)):
        site, layers = str(rng.choice(list(served.info.site_widths))), rng.choice(10, 2, replace=False).tolist()
        asked = [(prompt, steers(rng), range(rng.integers(len(prompt)), len(prompt))) for prompt in prompts_of(rng)]
        outputs = served.run([served.item(p, [case], layers=layers, positions=at, site=site) for p, case, at in asked])
        for (prompt, case, at), output in zip(asked, outputs, strict=True):
            assert_states_equal(
                output.of(StateValues).values, reference.states(prompt, case, rows, site)[layers][:, at].swapaxes(0, 1)
            )


def test_random_cases_give_the_references_logprobs_and_kl_for_every_token(deep, monkeypatch):
    monkeypatch.setattr("steerline_server.engines.torch.readouts.head._LOGITS_AT_ONCE", 14 * tiny.VOCABULARY)
    served, reference, rows, steers = deep
    for rng in map(np.random.default_rng, range(200, 208)):
        [prompt, _], cases = prompts_of(rng), [steers(rng) for _ in range(rng.integers(1, 4))]
        at = np.sort(rng.choice(np.arange(1, len(prompt)), rng.integers(1, len(prompt)), replace=False))
        scored = OwnTokens(at.tolist(), kl=True)
        [output] = served.run([Item(tuple(prompt), CaseList(map(served.case, cases)), (scored,))])
        logprobs = np.array([reference.run(prompt, len(prompt), case, rows)[1][at - 1] for case in cases])
        tokens = np.array(prompt)[at]
        np.testing.assert_allclose(
            output.of(TokenLogprobs).logprobs, logprobs[:, range(len(at)), tokens], atol=1e-3, rtol=0
        )
        np.testing.assert_allclose(output.of(TokenLogprobs).kl, kl(logprobs[0], logprobs), atol=1e-3, rtol=0)
        assert (output.of(TokenLogprobs).greedy == (logprobs.argmax(-1) == tokens)).all()


def test_random_steers_give_the_references_greedy_tokens_readings_and_gates(deep):
    served, reference, rows, steers = deep
    rng, sites = np.random.default_rng(300), list(served.info.site_widths)
    asked = [
        (STEM[: rng.choice([4, 9])], steers(rng), str(rng.choice(sites)), int(rng.integers(10))) for _ in range(14)
    ]
    generations = []
    for prompt, case, site, layer in asked:
        direction = rows[f"a-{site}"][layer] / np.linalg.norm(rows[f"a-{site}"][layer])
        generations.append(served.generation(prompt, case, 5, probes=[(Site(layer, site), direction)]))
    for (prompt, case, site, layer), made, tokens in zip(asked, generations, served.generate(generations), strict=True):
        assert_greedy(reference, prompt, case, rows, tokens)
        states = reference.run([*prompt, *(token.id for token in tokens[:-1])], len(prompt), case, rows, site)[0][layer]
        for position, token in enumerate(tokens, len(prompt) - 1):
            expected, norm = projection(states[position], rows[f"a-{site}"][layer]), np.linalg.norm(states[position])
            assert token.readings[0] == pytest.approx(expected, abs=1e-4 * float(norm))
            acted = {edit.steer for edit, did in zip(made.case, token.acted, strict=True) if did}
            assert acted == {steer for at, steer in reference.acted if at == position}
