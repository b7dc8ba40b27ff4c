"""What every engine must do on every architecture. A test module imports this and supplies the fixture `served`."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steerline as sl
from support.reference import Reference, assert_scores_equal, assert_states_equal, chosen

TEXTS = [
    "the cat sat on the mat and the dog ran in the park, quickly. Is it so? Answer:",
    "the cat sat on the mat and the dog slept. Is it so? Answer:",
    "a short one. Answer:",
]
OPERATORS = [("add", "absolute"), ("add", "relative"), ("project_out", "absolute")]
OPERATORS += [("clamp", "absolute"), ("clamp", "relative")]
POSITIONS = ["all", "prompt", "last", "answer", "-2", "1:", "0,3:5", "0,all", ":3,answer"]
CHOICES = [[" Yes", " No"], [" Yes", " No way", " No chance at all", " perhaps"], [" the cat", " the dog"], ["1", "2"]]


@dataclass
class Served:
    client: sl.Client
    reference: Reference
    vectors: sl.Vectors
    examples: int = 25


def steers(length, layers):
    """Each acts on a prompt of `length` tokens or more."""
    anywhere = st.integers(-length, length - 1)
    return st.builds(
        lambda operator, **fields: sl.Steer(op=operator[0], scale=operator[1], **fields),
        operator=st.sampled_from(OPERATORS),
        vector=st.sampled_from("ab"),
        layers=st.just("all") | st.lists(st.integers(0, layers - 1), min_size=1, max_size=3, unique=True),
        alpha=st.sampled_from([0.0, 0.3, -0.6, 1.0]),
        keep_norm=st.booleans(),
        positions=st.sampled_from(POSITIONS[:4]) | anywhere.map(str) | anywhere.map(lambda at: f"0,{at}:"),
        from_layer=st.none() | st.integers(0, layers - 1),
    ).map(lambda steer: steer if chosen(steer, length, length) else replace(steer, positions=f"0,{steer.positions}"))


@st.composite
def batches(draw, layers):
    """Prompts that start alike, repeat or have one token, under steers that they partly share."""
    stem = draw(st.lists(st.integers(2, 300), min_size=12, max_size=45))
    common = draw(st.lists(steers(1, layers), max_size=2))
    prompts = []
    for _ in range(draw(st.integers(2, 7))):
        ids = stem[: draw(st.sampled_from([1, 5, 12, 45]))] + draw(st.lists(st.integers(2, 4), max_size=3))
        own = common[: draw(st.integers(0, 2))] + draw(st.lists(steers(len(ids), layers), max_size=2))
        prompts.append(sl.Prompt(token_ids=ids, choices=draw(st.sampled_from(CHOICES)), steers=own))
    return prompts + draw(st.lists(st.sampled_from(prompts), max_size=2))


class Conformance:
    def test_every_item_of_a_random_batch_equals_the_reference(self, served):
        client, reference, vectors = served.client, served.reference, served.vectors
        depth = client.info().layers

        @settings(max_examples=served.examples)
        @given(batches(depth), st.lists(st.integers(0, depth - 1), min_size=1, max_size=4, unique=True), st.booleans())
        def check(prompts, layers, every_token):
            scores = client.score(prompts, vectors=vectors)
            for prompt, row in zip(prompts, scores.to_dicts(), strict=True):
                assert_scores_equal(row, reference.logprobs(prompt.token_ids, prompt.choices, prompt.steers, vectors))
            # Without choices, the pass may stop at the deepest layer.
            bare = [sl.Prompt(token_ids=prompt.token_ids, steers=prompt.steers) for prompt in prompts]
            ours = client.capture(bare, layers=layers, positions="all" if every_token else "last", vectors=vectors)
            expected = [reference.states(p.token_ids, p.steers, vectors)[layers].swapaxes(0, 1) for p in prompts]
            assert_states_equal(ours.to_numpy(), np.concatenate([e if every_token else e[-1:] for e in expected]))

        check()

    @pytest.mark.parametrize("positions", POSITIONS)
    def test_each_operator_at_each_positions_equals_the_reference(self, served, positions):
        each = [sl.Steer("a", [1], op=op, scale=scale, alpha=0.7, positions=positions) for op, scale in OPERATORS]
        prompts = [sl.Prompt(TEXTS[0], steers=[steer]) for steer in each]
        scores = served.client.score(prompts, CHOICES[2], vectors=served.vectors)
        for steer, row in zip(each, scores.to_dicts(), strict=True):
            assert_scores_equal(row, served.reference.logprobs(TEXTS[0], CHOICES[2], [steer], served.vectors))

    @pytest.mark.parametrize("positions", POSITIONS)
    def test_positions_change_exactly_the_rows_that_they_name_by_the_dose(self, served, positions):
        steer = sl.Steer("a", [2], alpha=0.25, scale="relative", positions=positions)
        prompts = [sl.Prompt(TEXTS[0]), sl.Prompt(TEXTS[0], steers=[steer])]
        states = served.client.capture(prompts, layers=[2], positions="all", vectors=served.vectors).to_numpy()
        plain, moved = np.split(states[:, 0], 2)
        dose = np.zeros(len(plain))
        dose[chosen(steer, len(plain), len(plain))] = 0.25
        np.testing.assert_allclose(
            np.linalg.norm(moved - plain, axis=1) / np.linalg.norm(plain, axis=1), dose, atol=1e-4
        )
        assert bool(dose[0]) == positions.startswith("0,")

    @pytest.mark.parametrize(
        ("choices", "positions", "operator", "logprobs"),
        [(0, "last", 1, False), (0, "all", 2, True), (2, "answer", 3, False), (3, "1:", 0, False)],
    )
    def test_a_sweep_equals_the_reference(self, served, choices, positions, operator, logprobs):
        (op, scale), choices, last = OPERATORS[operator], CHOICES[choices], served.client.info().layers - 1
        grid = {"op": op, "scale": scale, "positions": positions}
        table = served.client.sweep(
            TEXTS[1:], choices, served.vectors, alphas=[-0.5, 1], layers=[0, last], logprobs=logprobs, **grid
        )
        assert len(table.unique(["row", "vector", "layer", "alpha"])) == len(table) == 2 * (1 + 2 * 2 * 2)
        for row in table.to_dicts():
            steer = [sl.Steer(row["vector"], [row["layer"]], alpha=row["alpha"], **grid)] if row["vector"] else []
            assert (row["logprobs"] is None) == (row["mass"] is None) == (bool(steer) and not logprobs)
            assert_scores_equal(row, served.reference.logprobs(TEXTS[1 + row["row"]], choices, steer, served.vectors))

    def test_long_prompts_equal_the_reference_among_short_ones_and_after_steered_ones(self, served):
        long = np.random.default_rng(0).integers(2, 300, 700).tolist()
        prompts = [long[:3], long, long[:300] + long[:5], long[:140]]
        for steer in ([sl.Steer("a", [0], alpha=0.5, scale="relative")], [], []):
            ours = served.client.capture(
                prompts, positions="-3:", choices=CHOICES[0], steers=steer, vectors=served.vectors
            )
            expected = [served.reference.run(p, len(p), steer, served.vectors)[0][:, -3:] for p in prompts]
            assert_states_equal(ours.to_numpy(), np.concatenate(expected, axis=1).swapaxes(0, 1))
            assert_scores_equal(
                ours.scores.row(2, named=True), served.reference.logprobs(prompts[2], CHOICES[0], steer, served.vectors)
            )

    def test_means_and_projections_equal_those_of_the_states(self, served):
        expected = served.reference.states(TEXTS[0])
        assert_states_equal(served.client.capture(TEXTS, pool="mean").to_numpy()[0], expected[:, 1:].mean(1))
        assert_states_equal(served.client.capture(TEXTS, pool="mean", positions="0:").to_numpy()[0], expected.mean(1))
        ours = served.client.capture(TEXTS, project=["b", "a"], vectors=served.vectors).to_numpy()[0]
        rows = np.stack([served.vectors["b"], served.vectors["a"]], axis=1)
        projections = np.einsum("lh,lvh->lv", expected[:, -1], rows / np.linalg.norm(rows, axis=-1, keepdims=True))
        assert (abs(ours - projections) <= 1e-4 * np.linalg.norm(expected[:, -1], axis=-1, keepdims=True)).all()

    def test_a_strong_steer_changes_a_chat_prompt(self, served):
        chat = [[{"role": "user", "content": TEXTS[2]}]]
        steer = sl.Steer("a", [1], alpha=2, scale="relative")
        plain, moved = (served.client.score(chat, CHOICES[3], steers=s, vectors=served.vectors) for s in ([], [steer]))
        assert abs(np.array(plain["logprobs"][0]) - np.array(moved["logprobs"][0])).max() > 0.05
