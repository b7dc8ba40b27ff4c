"""The suite that both engines pass, and what can go wrong only where vLLM batches the calls."""

import numpy as np
import pytest

import steerline as sl
from conformance.cases import CaseConformance
from conformance.generation import GATED, GenerationConformance, assert_greedy, generate, together
from conformance.scores import CHOICES, TEXTS, Conformance
from conformance.sites import SITES, SiteConformance
from support.random_saes import random_sae
from support.reference import assert_scores_equal


class StreamSuite(Conformance, CaseConformance, GenerationConformance):
    """All but the tests that need every site at every layer."""

    def test_what_vllm_cannot_do_is_refused_by_name(self, served):
        client = served.client
        sae = random_sae("resid_post", 1, 64)
        feature = sl.Monitor(sae=sae, feature=1)
        gated = sl.Steer(["a", "b"], [1], op="project_out", when={"vector": "a", "above": 0})
        for call, cause in [
            (
                lambda: client.capture(TEXTS, site="k"),
                f"has no site 'k'; its sites are {', '.join(SITES)}; use the torch",
            ),
            (lambda: client.attention(TEXTS), "does not support 'attention'"),
            (lambda: client.train(TEXTS), "does not support 'gradients'"),
            (lambda: client.capture(TEXTS, encode=sae), "does not support 'features'"),
            (lambda: list(client.generate(TEXTS[0], monitors=[feature])), "does not support 'features'"),
            (lambda: client.loss(TEXTS, sae=sae, features=[1], alphas=[0], op="clamp"), "cannot clamp an SAE"),
            (lambda: client.patch(TEXTS, TEXTS, CHOICES[0], method="gradient"), "does not support 'gradients'"),
            (lambda: client.loss(TEXTS, steers=[sl.Steer(sae=sae, feature=1, op="clamp")]), "cannot clamp an SAE"),
            (lambda: client.loss(TEXTS, steers=[gated], vectors=served.vectors), "cannot project out a subspace under"),
        ]:
            with pytest.raises(sl.SteerlineError, match=f"the vllm engine {cause}"):
                call()

    def test_a_grid_that_adds_features_equals_the_reference(self, served):
        sae = random_sae("resid_post", 1, 64)
        _, *rows = served.client.sweep(TEXTS[:1], CHOICES[0], sae=sae, features=[3, 1], alphas=[4]).to_dicts()
        for feature, row in zip([3, 1], rows, strict=True):
            steers = [sl.Steer(sae=sae, feature=feature, alpha=4)]
            assert_scores_equal(row, served.reference.logprobs(TEXTS[0], CHOICES[0], steers))

    def test_scores_and_generations_that_share_steps_keep_their_own_logprobs(self, served):
        prompt = served.reference.encode(TEXTS[0])

        def generate_tokens():
            return generate(served, prompt, [GATED], max_tokens=30, logprobs=2)

        def score_three_times():
            tables = [served.client.score(TEXTS, CHOICES[1]) for _ in range(3)]
            return tables[-1]

        tokens, *scores = together([generate_tokens, score_three_times, score_three_times])
        for token, expected in zip(tokens, assert_greedy(served, prompt, [GATED], tokens)[1], strict=True):
            assert list(token.top_logprobs) == np.argsort(-expected)[:2].tolist()
        for table in scores:
            assert_scores_equal(table.row(1, named=True), served.reference.logprobs(TEXTS[1], CHOICES[1]))

    def test_an_overflow_is_an_error_for_its_own_call_and_no_other(self, served):
        wild = {"steers": [sl.Steer("a", [0], alpha=3e37)], "vectors": served.vectors}
        with pytest.raises(sl.SteerlineError, match="NaN"):
            served.client.score([[token] * 200 for token in range(2, 10)], CHOICES[0], **wild)
        for temperature in (0, 1):
            with pytest.raises(sl.SteerlineError, match="NaN"):
                list(served.client.generate(TEXTS[0], temperature=temperature, top_k=5, top_p=0.9, **wild))
        for text, row in zip(TEXTS, served.client.score(TEXTS, CHOICES[1]).to_dicts(), strict=True):
            assert_scores_equal(row, served.reference.logprobs(text, CHOICES[1]))

    def test_a_temperature_that_vllm_refuses_is_the_caller_s_error(self, served):
        with pytest.raises(sl.SteerlineError, match=r"^on the vllm engine, temperature"):
            generate(served, TEXTS[0], temperature=3)


class Suite(StreamSuite, SiteConformance):
    pass
