"""What every engine must do in bfloat16 and in float16. The yardstick is transformers' own error in that dtype."""

import numpy as np
import torch

import steerline as sl
from conformance.generation import generate, ids_of, logprobs_of
from support.reference import Reference, kl

PROMPTS = np.random.default_rng(0).integers(2, 300, (24, 12)).tolist()
CHOICES = [" Yes", " No"]
STEERS = [sl.Steer("a", [1], alpha=0.3, scale="relative")]


def assert_as_close_as_transformers(ours, theirs, exact):
    """`theirs` is from transformers in the same dtype as ours, and `exact` from transformers in float32."""
    our_error = np.linalg.norm(np.subtract(ours, exact))
    their_error = np.linalg.norm(np.subtract(theirs, exact))
    assert 0 < our_error <= 1.5 * their_error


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

        def divergences(reference):
            """Returns the KL after each token, [prompts, tokens]."""
            by_prompt = []
            for prompt in PROMPTS:
                baseline = reference.run(prompt, len(prompt), [], served.vectors).logprobs
                steered = reference.run(prompt, len(prompt), STEERS, served.vectors).logprobs
                by_prompt.append(kl(baseline, steered))
            return by_prompt

        cases = {"steered": STEERS}
        swept = served.client.sweep(PROMPTS, CHOICES, served.vectors, cases=cases, logprobs=True).drop_nulls("case")
        in_half, in_float32 = references(served)
        assert_as_close_as_transformers(swept["logprobs"].to_list(), scores(in_half), scores(in_float32))
        # A loss has the KL after each token but the last, and a sweep after that one.
        losses = served.client.loss(PROMPTS, cases=cases, vectors=served.vectors, per_token=True)
        earlier = losses.drop_nulls("case")["kl"].to_numpy().reshape(len(PROMPTS), -1)
        ours = np.column_stack([earlier, swept["kl"]])
        assert_as_close_as_transformers(ours, divergences(in_half), divergences(in_float32))

    def test_a_steered_generation_is_as_close_to_float32_as_transformers_own(self, served):
        """Rounding may decide between two likely tokens, so the references follow the tokens that we chose."""

        def predictions(reference, prompt, ids):
            """Returns the logprobs [generated tokens, vocabulary] from which each of the ids is drawn."""
            return reference.run(prompt + ids[:-1], len(prompt), STEERS, served.vectors).logprobs[len(prompt) - 1 :]

        in_half, in_float32 = references(served)
        ours = []
        theirs = []
        exact = []
        for prompt in PROMPTS[:6]:
            tokens = generate(served, prompt, STEERS, logprobs=0)
            ids = ids_of(tokens)
            rounded = predictions(in_half, prompt, ids)
            precise = predictions(in_float32, prompt, ids)
            steps = range(len(ids))
            shortfalls = precise.max(-1) - precise[steps, ids]  # how far each of our tokens is from the likeliest
            assert shortfalls.max() <= 2 * abs(rounded - precise).max()
            ours.append(logprobs_of(tokens))
            theirs.append(rounded[steps, ids])
            exact.append(precise[steps, ids])
        assert_as_close_as_transformers(ours, theirs, exact)

    def test_a_steer_smaller_than_the_dtypes_step_moves_the_stream_by_its_dose(self, served):
        """A stream that was rounded to the nearest number would lose most of it."""

        def states(alpha):
            steers = [sl.Steer("a", [1], alpha=alpha, scale="relative")]
            captured = served.client.capture(PROMPTS, layers=[1], positions="1:", steers=steers, vectors=served.vectors)
            return captured.to_numpy()[:, 0]

        dtype = getattr(torch, served.client.info().dtype)
        dose = torch.finfo(dtype).eps / 16
        plain = states(0)
        moved = states(dose)
        direction = served.vectors["a"][1] / np.linalg.norm(served.vectors["a"][1])
        shifts = (moved - plain) @ direction / np.linalg.norm(plain, axis=1)
        assert 0.75 * dose < shifts.mean() < 1.25 * dose
