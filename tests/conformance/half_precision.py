"""What every engine must do in bfloat16 and in float16. The yardstick is transformers' own error in that dtype."""

import numpy as np
import torch

import steerline as sl
from conformance.generation import generate, ids_of
from support.reference import Reference, kl

PROMPTS = np.random.default_rng(0).integers(2, 300, (24, 12)).tolist()
CHOICES = [" Yes", " No"]
STEERS = [sl.Steer("a", [1], alpha=0.3, scale="relative")]


def assert_as_close_as_transformers(ours, own, exact):
    """`own` is from transformers in the same dtype, and `exact` from it in float32."""
    assert 0 < np.linalg.norm(np.subtract(ours, exact)) <= 1.5 * np.linalg.norm(np.subtract(own, exact))


def references(served):
    """Returns the reference in the server's dtype, and in float32."""
    dtype = getattr(torch, served.client.info().dtype)
    assert dtype != torch.float32
    return Reference(served.reference.model.name_or_path, dtype), served.reference


class HalfPrecisionConformance:
    """A test module supplies the fixture `served`, whose reference is in float32."""

    def test_a_steered_score_and_its_kl_are_as_close_to_float32_as_transformers_own(self, served):
        def scores(reference):
            return [reference.logprobs(prompt, CHOICES, STEERS, served.vectors) for prompt in PROMPTS]

        def divergences(reference, prompt):
            plain, steered = (reference.run(prompt, len(prompt), one, served.vectors)[1] for one in ([], STEERS))
            return kl(plain, steered)

        table = served.client.sweep(PROMPTS, CHOICES, served.vectors, cases={"steered": STEERS}, logprobs=True)
        steered = table.drop_nulls("case")
        both = references(served)
        assert_as_close_as_transformers(steered["logprobs"].to_list(), *map(scores, both))
        if "kl" in served.client.info().readouts:
            # A loss has the KL after each token but the last, and a sweep after that one.
            losses = served.client.loss(PROMPTS, cases={"steered": STEERS}, vectors=served.vectors, per_token=True)
            earlier = losses.drop_nulls("case")["kl"].to_numpy().reshape(len(PROMPTS), -1)
            expected = [[divergences(reference, prompt) for prompt in PROMPTS] for reference in both]
            assert_as_close_as_transformers(np.column_stack([earlier, steered["kl"]]), *expected)

    def test_a_steered_generation_is_as_close_to_float32_as_transformers_own(self, served):
        """Rounding may decide between two likely tokens, so the references follow the tokens that we chose."""
        both = references(served)
        ours, own, exact = [], [], []
        for prompt in PROMPTS[:6]:
            tokens = generate(served, prompt, STEERS, logprobs=0)
            ids = ids_of(tokens)
            runs = [reference.run(prompt + ids[:-1], len(prompt), STEERS, served.vectors) for reference in both]
            rounded, precise = (logprobs[len(prompt) - 1 :] for _, logprobs in runs)
            chosen = range(len(ids)), ids
            assert (precise.max(-1) - precise[chosen]).max() <= 2 * abs(rounded - precise).max()
            ours.append([token.logprob for token in tokens])
            own.append(rounded[chosen])
            exact.append(precise[chosen])
        assert_as_close_as_transformers(ours, own, exact)

    def test_a_steer_smaller_than_the_dtypes_step_moves_the_stream_by_its_dose(self, served):
        """A stream that was rounded to the nearest number would lose most of it."""
        dose = torch.finfo(getattr(torch, served.client.info().dtype)).eps / 16
        plain, moved = (
            served.client.capture(
                PROMPTS, layers=[1], positions="1:", steers=[steer], vectors=served.vectors
            ).to_numpy()[:, 0]
            for steer in (sl.Steer("a", [1], alpha=alpha, scale="relative") for alpha in (0, dose))
        )
        direction = served.vectors["a"][1] / np.linalg.norm(served.vectors["a"][1])
        shifts = (moved - plain) @ direction / np.linalg.norm(plain, axis=1)
        assert 0.75 * dose < shifts.mean() < 1.25 * dose
