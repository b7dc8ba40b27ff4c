"""Cases, spans, subspaces and loss, which every engine takes. A test module supplies the fixture `served`."""

import numpy as np
import pytest

import steerline as sl
from conformance.scores import CHOICES, TEXTS
from support.random_saes import random_sae
from support.reference import assert_scores_equal, kl


def cases_for(served):
    sae = random_sae("resid_post", 1, served.client.info().hidden)
    return {
        "span of two": [sl.Steer(["a", "b"], [1, 2], op="project_out")],
        "replaced": [sl.Steer("a", [0], op="replace", positions="3"), sl.Steer("b", [3], alpha=2, positions="-2:")],
        "feature": [sl.Steer(sae=sae, feature=3, alpha=4, positions="1:")],
        "nothing": [],
    }


def assert_kl_equal(served, ours, expected):
    if "kl" in served.client.info().readouts:
        np.testing.assert_allclose(ours, expected, atol=1e-3, rtol=0)
    else:
        assert ours is None


class CaseConformance:
    def test_cases_over_a_background_equal_the_reference(self, served):
        cases, background = cases_for(served), [sl.Steer("b", [1], alpha=0.2, scale="relative")]
        table = served.client.sweep(TEXTS, CHOICES[2], served.vectors, cases=cases, background=background)
        assert table.select("row", "case").rows() == [(row, case) for row in range(3) for case in (None, *cases)]
        for row in table.to_dicts():
            text, steers = TEXTS[row["row"]], [*background, *cases.get(row["case"], ())]
            assert_scores_equal(row, served.reference.logprobs(text, CHOICES[2], steers, served.vectors))
            ids = served.reference.split(text, CHOICES[2])[0]
            nexts = [served.reference.run(ids, len(ids), one, served.vectors)[1][-1] for one in (background, steers)]
            assert_kl_equal(served, row["kl"], kl(*nexts))

    def test_loss_equals_the_reference_by_text_and_by_token(self, served):
        cases, asked = cases_for(served), {"vectors": served.vectors}
        means = served.client.loss(TEXTS[1:], cases=cases, **asked)
        tokens = served.client.loss(TEXTS[1:], cases=cases, on="-4:", per_token=True, **asked)
        assert means.select("row", "case").rows() == [(row, case) for row in range(2) for case in (None, *cases)]
        for row, own in zip(means.to_dicts(), tokens.iter_slices(4), strict=True):
            ids = served.reference.encode(TEXTS[1 + row["row"]])
            base, logprobs = (
                served.reference.run(ids, len(ids), steers, served.vectors)[1][:-1]
                for steers in ([], cases.get(row["case"], ()))
            )
            picked = logprobs[range(len(ids) - 1), ids[1:]]
            assert (row["tokens"], row["nll"]) == (len(ids) - 1, pytest.approx(-picked.mean(), abs=1e-3))
            assert_kl_equal(served, row["kl"], kl(base, logprobs).mean())
            assert own.select("position", "token_id").rows() == list(enumerate(ids))[-4:]
            np.testing.assert_allclose(own["logprob"], picked[-4:], atol=1e-3, rtol=0)
            assert own["greedy"].to_list() == (logprobs.argmax(-1) == ids[1:])[-4:].tolist()
            assert_kl_equal(served, own["kl"][-1], kl(base, logprobs)[-1])

    def test_a_greedy_continuation_is_greedy_in_its_loss(self, served):
        [ids] = served.client.complete([[5, 6]], max_tokens=5, temperature=0, ignore_eos=True)["token_ids"]
        assert served.client.loss([[5, 6, *ids]], on="2:", per_token=True)["greedy"].to_list() == [True] * 5

    def test_a_span_steers_each_prompts_own_tokens(self, served):
        prompts = [sl.Prompt(token_ids=range(2, 12), spans={"x": span}) for span in ((2, 5), (6, 8), (2, 5))]
        table = served.client.sweep(prompts, CHOICES[0], served.vectors, alphas=[1], layers=[1], positions="@x[1:]")
        for row in table.drop_nulls("case").to_dicts():
            steer = sl.Steer(row["vector"], [1], positions=["3:5", "7", "3:5"][row["row"]])
            assert_scores_equal(row, served.reference.logprobs(range(2, 12), CHOICES[0], [steer], served.vectors))
