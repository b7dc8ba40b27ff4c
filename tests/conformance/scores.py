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
# Each is an op and a scale.
OPERATORS = [
    ("add", "absolute"),
    ("add", "relative"),
    ("project_out", "absolute"),
    ("clamp", "absolute"),
    ("clamp", "relative"),
]
POSITIONS = ["all", "prompt", "last", "answer", "-2", "1:", "0,3:5", "0,all", ":3,answer"]
CHOICES = [[" Yes", " No"], [" Yes", " No way", " No chance at all", " perhaps"], [" the cat", " the dog"], ["1", "2"]]


@dataclass
class Served:
    client: sl.Client
    reference: Reference
    vectors: sl.Vectors
    examples: int = 25  # how many random batches to draw


def steers(length, layers):
    """Returns a strategy for steers, each of which acts on a prompt of `length` tokens or more."""

    def build(operator, **fields):
        op, scale = operator
        steer = sl.Steer(op=op, scale=scale, **fields)
        if chosen(steer, length, length):
            return steer
        return replace(steer, positions=f"0,{steer.positions}")  # it covered position 0 alone, and spared that

    any_position = st.integers(-length, length - 1)
    any_layer = st.integers(0, layers - 1)
    return st.builds(
        build,
        operator=st.sampled_from(OPERATORS),
        vector=st.sampled_from("ab"),
        layers=st.just("all") | st.lists(any_layer, min_size=1, max_size=3, unique=True),
        alpha=st.sampled_from([0.0, 0.3, -0.6, 1.0]),
        keep_norm=st.booleans(),
        positions=st.sampled_from(POSITIONS[:4]) | any_position.map(str) | any_position.map("0,{}:".format),
        from_layer=st.none() | any_layer,
    )


@st.composite
def batches(draw, layers):
    """Draws prompts that start alike, repeat or have one token, under steers that they partly share."""
    stem = draw(st.lists(st.integers(2, 300), min_size=12, max_size=45))
    common_steers = draw(st.lists(steers(1, layers), max_size=2))
    prompts = []
    for _ in range(draw(st.integers(2, 7))):
        stem_length = draw(st.sampled_from([1, 5, 12, 45]))
        ids = stem[:stem_length] + draw(st.lists(st.integers(2, 4), max_size=3))
        common_count = draw(st.integers(0, 2))
        prompt_steers = common_steers[:common_count] + draw(st.lists(steers(len(ids), layers), max_size=2))
        prompts.append(sl.Prompt(token_ids=ids, choices=draw(st.sampled_from(CHOICES)), steers=prompt_steers))
    repeats = draw(st.lists(st.sampled_from(prompts), max_size=2))
    return prompts + repeats


def assert_batch_scores_equal(served, prompts):
    scores = served.client.score(prompts, vectors=served.vectors)
    for prompt, row in zip(prompts, scores.to_dicts(), strict=True):
        expected = served.reference.logprobs(prompt.token_ids, prompt.choices, prompt.steers, served.vectors)
        assert_scores_equal(row, expected)


def assert_batch_states_equal(served, prompts, layers, every_token):
    # Without choices, the pass may stop at the deepest layer.
    bare = [sl.Prompt(token_ids=prompt.token_ids, steers=prompt.steers) for prompt in prompts]
    positions = "all" if every_token else "last"
    ours = served.client.capture(bare, layers=layers, positions=positions, vectors=served.vectors)
    expected = []
    for prompt in prompts:
        states = served.reference.states(prompt.token_ids, prompt.steers, served.vectors)
        by_token = states[layers].swapaxes(0, 1)  # [tokens, layers, hidden]
        expected.append(by_token if every_token else by_token[-1:])
    assert_states_equal(ours.to_numpy(), np.concatenate(expected))


class Conformance:
    def test_every_item_of_a_random_batch_equals_the_reference(self, served):
        depth = served.client.info().layers
        layer_lists = st.lists(st.integers(0, depth - 1), min_size=1, max_size=4, unique=True)

        @settings(max_examples=served.examples)
        @given(batches(depth), layer_lists, st.booleans())
        def check(prompts, layers, every_token):
            assert_batch_scores_equal(served, prompts)
            assert_batch_states_equal(served, prompts, layers, every_token)

        check()

    @pytest.mark.parametrize("positions", POSITIONS)
    def test_each_operator_at_each_positions_equals_the_reference(self, served, positions):
        operators = [sl.Steer("a", [1], op=op, scale=scale, alpha=0.7, positions=positions) for op, scale in OPERATORS]
        prompts = [sl.Prompt(TEXTS[0], steers=[steer]) for steer in operators]
        scores = served.client.score(prompts, CHOICES[2], vectors=served.vectors)
        for steer, row in zip(operators, scores.to_dicts(), strict=True):
            assert_scores_equal(row, served.reference.logprobs(TEXTS[0], CHOICES[2], [steer], served.vectors))

    @pytest.mark.parametrize("positions", POSITIONS)
    def test_positions_change_exactly_the_rows_that_they_name_by_the_dose(self, served, positions):
        steer = sl.Steer("a", [2], alpha=0.25, scale="relative", positions=positions)
        prompts = [sl.Prompt(TEXTS[0]), sl.Prompt(TEXTS[0], steers=[steer])]
        states = served.client.capture(prompts, layers=[2], positions="all", vectors=served.vectors).to_numpy()
        plain, moved = np.split(states[:, 0], 2)
        dose = np.zeros(len(plain))
        dose[chosen(steer, len(plain), len(plain))] = 0.25
        shifts = np.linalg.norm(moved - plain, axis=1) / np.linalg.norm(plain, axis=1)
        np.testing.assert_allclose(shifts, dose, atol=1e-4)
        assert bool(dose[0]) == positions.startswith("0,")

    @pytest.mark.parametrize(
        ("choices", "positions", "op", "scale", "logprobs"),
        [
            (CHOICES[0], "last", "add", "relative", False),
            (CHOICES[0], "all", "project_out", "absolute", True),
            (CHOICES[2], "answer", "clamp", "absolute", False),
            (CHOICES[3], "1:", "add", "absolute", False),
        ],
    )
    def test_a_sweep_equals_the_reference(self, served, choices, positions, op, scale, logprobs):
        texts = TEXTS[1:]
        layers = [0, served.client.info().layers - 1]
        fields = {"op": op, "scale": scale, "positions": positions}
        table = served.client.sweep(
            texts, choices, served.vectors, alphas=[-0.5, 1], layers=layers, logprobs=logprobs, **fields
        )
        points = 2 * 2 * 2  # vectors, layers and alphas
        assert len(table.unique(["row", "vector", "layer", "alpha"])) == len(table) == len(texts) * (1 + points)
        for row in table.to_dicts():
            is_baseline = row["vector"] is None
            has_logprobs = is_baseline or logprobs
            assert (row["logprobs"] is not None) == has_logprobs
            assert (row["mass"] is not None) == has_logprobs
            case = [] if is_baseline else [sl.Steer(row["vector"], [row["layer"]], alpha=row["alpha"], **fields)]
            assert_scores_equal(row, served.reference.logprobs(texts[row["row"]], choices, case, served.vectors))

    def test_long_prompts_equal_the_reference_among_short_ones_and_after_steered_ones(self, served):
        reference = served.reference
        long = np.random.default_rng(0).integers(2, 300, 700).tolist()
        prompts = [long[:3], long, long[:300] + long[:5], long[:140]]
        steer = sl.Steer("a", [0], alpha=0.5, scale="relative")
        for case in ([steer], [], []):  # the last finds in the cache what the one before it left
            ours = served.client.capture(
                prompts, positions="-3:", choices=CHOICES[0], steers=case, vectors=served.vectors
            )
            last_states = [reference.states(prompt, case, served.vectors)[:, -3:] for prompt in prompts]
            assert_states_equal(ours.to_numpy(), np.concatenate(last_states, axis=1).swapaxes(0, 1))
            logprobs = reference.logprobs(prompts[2], CHOICES[0], case, served.vectors)
            assert_scores_equal(ours.scores.row(2, named=True), logprobs)

    def test_means_and_projections_equal_those_of_the_states(self, served):
        def of_first_text(**fields):
            return served.client.capture(TEXTS, **fields).to_numpy()[0]

        states = served.reference.states(TEXTS[0])  # [layers, tokens, hidden]
        assert_states_equal(of_first_text(pool="mean"), states[:, 1:].mean(1))
        assert_states_equal(of_first_text(pool="mean", positions="0:"), states.mean(1))

        last_states = states[:, -1]
        vectors = np.stack([served.vectors["b"], served.vectors["a"]], axis=1)  # [layers, vectors, hidden]
        directions = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
        projections = np.einsum("lh,lvh->lv", last_states, directions)
        errors = abs(of_first_text(project=["b", "a"], vectors=served.vectors) - projections)
        assert (errors <= 1e-4 * np.linalg.norm(last_states, axis=-1, keepdims=True)).all()

    def test_a_strong_steer_changes_a_chat_prompt(self, served):
        def logprobs(case):
            chat = [{"role": "user", "content": TEXTS[2]}]
            scores = served.client.score([chat], CHOICES[3], steers=case, vectors=served.vectors)
            return np.array(scores["logprobs"][0])

        plain = logprobs([])
        moved = logprobs([sl.Steer("a", [1], alpha=2, scale="relative")])
        assert abs(plain - moved).max() > 0.05
