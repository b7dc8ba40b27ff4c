"""Cases, spans, subspaces and loss, which every engine takes. A test module supplies the fixture `served`."""

import numpy as np
import pytest

import steerline as sl
from conformance.scores import CHOICES, TEXTS
from support.pieces import chat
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


def assert_kl_equal(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=1e-3, rtol=0)


def assert_prompted_cases_equal_the_reference(served, choices):
    client = served.client
    prompt = chat("the cat sat", prefill="the dog ran")
    steers = [sl.Steer("a", [1], positions="reply")]
    background = [sl.Steer("b", [client.info().layers - 1], positions="2:,answer")]
    cases = {"prompted": {"system": "No"}, "steered": steers, "both": {"system": "the park", "steers": steers}}
    options = {"cases": cases, "background": background, "vectors": served.vectors}
    swept = client.sweep([prompt], choices, **options).to_dicts()
    by_token = client.loss([prompt], on="@reply", per_token=True, **options)
    by_text = client.loss([prompt], on="@reply", **options).to_dicts()

    baseline = None
    runs = [(None, None), ("prompted", "No"), ("steered", None), ("both", "the park")]
    for (name, system), score, loss in zip(runs, swept, by_text, strict=True):
        leading = [{"role": "system", "content": system}] if system else []
        own = sl.Prompt(messages=[*leading, *prompt.messages], prefill=prompt.prefill)
        [tokens] = client.tokenize([own], pieces=True)
        ids = tokens.token_ids
        reply = np.array(tokens.spans["reply"])
        acting = list(background)
        if name in ("steered", "both"):
            acting.append(sl.Steer("a", [1], positions=f"{reply[0] - 1}:,answer"))
        logprobs = served.reference.run(ids, len(ids), acting, served.vectors).logprobs[reply[0] - 1 :]
        baseline = logprobs if baseline is None else baseline
        kls = [kl(plain, changed) for plain, changed in zip(baseline, logprobs, strict=True)]
        of_reply = logprobs[np.arange(len(reply)), np.array(ids)[reply]]

        assert (score["case"], loss["case"], loss["tokens"]) == (name, name, len(reply))
        assert_scores_equal(score, served.reference.logprobs(ids, choices, acting, served.vectors))
        assert_kl_equal(score["kl"], kls[-1])
        np.testing.assert_allclose(loss["nll"], -of_reply.mean(), atol=1e-3, rtol=0)
        assert_kl_equal(loss["kl"], np.mean(kls[:-1]))
        rows = by_token.filter(by_token["case"].eq_missing(name))
        assert rows["position"].to_list() == reply.tolist()
        np.testing.assert_allclose(rows["logprob"], of_reply, atol=1e-3, rtol=0)
        for ours, expected in zip(rows["kl"], kls[:-1], strict=True):
            assert_kl_equal(ours, expected)


class CaseConformance:
    def test_a_system_prompt_and_a_steer_at_the_reply_equal_the_reference(self, served):
        assert_prompted_cases_equal_the_reference(served, CHOICES[2])

    def test_cases_over_a_background_equal_the_reference(self, served):
        reference = served.reference
        choices = CHOICES[2]
        cases = cases_for(served)
        background = [sl.Steer("b", [1], alpha=0.2, scale="relative")]
        table = served.client.sweep(TEXTS, choices, served.vectors, cases=cases, background=background)
        assert table.select("row", "case").rows() == [(row, case) for row in range(3) for case in (None, *cases)]
        for row in table.to_dicts():
            text = TEXTS[row["row"]]
            steers = [*background, *cases.get(row["case"], ())]
            assert_scores_equal(row, reference.logprobs(text, choices, steers, served.vectors))
            context, _ = reference.split(text, choices)
            baseline = reference.run(context, len(context), background, served.vectors).logprobs[-1]
            steered = reference.run(context, len(context), steers, served.vectors).logprobs[-1]
            assert_kl_equal(row["kl"], kl(baseline, steered))

    def test_loss_equals_the_reference_by_text_and_by_token(self, served):
        texts = TEXTS[1:]
        cases = cases_for(served)
        by_text = served.client.loss(texts, cases=cases, vectors=served.vectors)
        by_token = served.client.loss(texts, cases=cases, on="-4:", per_token=True, vectors=served.vectors)
        assert by_text.select("row", "case").rows() == [(row, case) for row in range(2) for case in (None, *cases)]
        for row, last_four in zip(by_text.to_dicts(), by_token.iter_slices(4), strict=True):
            ids = served.reference.encode(texts[row["row"]])
            steers = cases.get(row["case"], ())
            # Each is [tokens - 1, vocabulary], and predicts ids[1:].
            baseline = served.reference.run(ids, len(ids), [], served.vectors).logprobs[:-1]
            steered = served.reference.run(ids, len(ids), steers, served.vectors).logprobs[:-1]
            token_logprobs = steered[range(len(ids) - 1), ids[1:]]
            is_greedy = steered.argmax(-1) == ids[1:]
            token_kl = kl(baseline, steered)

            assert row["tokens"] == len(ids) - 1
            assert row["nll"] == pytest.approx(-token_logprobs.mean(), abs=1e-3)
            assert_kl_equal(row["kl"], token_kl.mean())
            assert last_four.select("position", "token_id").rows() == list(enumerate(ids))[-4:]
            np.testing.assert_allclose(last_four["logprob"], token_logprobs[-4:], atol=1e-3, rtol=0)
            assert last_four["greedy"].to_list() == is_greedy[-4:].tolist()
            assert_kl_equal(last_four["kl"][-1], token_kl[-1])

    def test_a_greedy_continuation_is_greedy_in_its_loss(self, served):
        [ids] = served.client.complete([[5, 6]], max_tokens=5, temperature=0, ignore_eos=True)["token_ids"]
        assert served.client.loss([[5, 6, *ids]], on="2:", per_token=True)["greedy"].to_list() == [True] * 5

    def test_a_span_steers_each_prompts_own_tokens(self, served):
        prompts = [sl.Prompt(token_ids=range(2, 12), spans={"x": span}) for span in ((2, 5), (6, 8), (2, 5))]
        table = served.client.sweep(prompts, CHOICES[0], served.vectors, alphas=[1], layers=[1], positions="@x[1:]")
        positions_by_prompt = ["3:5", "7", "3:5"]  # each span, less its first token
        for row in table.drop_nulls("case").to_dicts():
            steer = sl.Steer(row["vector"], [1], positions=positions_by_prompt[row["row"]])
            assert_scores_equal(row, served.reference.logprobs(range(2, 12), CHOICES[0], [steer], served.vectors))
