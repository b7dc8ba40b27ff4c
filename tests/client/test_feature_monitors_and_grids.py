"""An SAE's features where vectors go: in a monitor, and in a grid."""

import numpy as np
import pytest
from polars.testing import assert_frame_equal

import steerline as sl
from conformance.generation import ids_of, together
from support import tiny
from support.forked import forked_client
from support.random_saes import FEATURES, KINDS, random_sae
from support.reference import Reference, assert_scores_equal, encoded

TEXTS = ["the cat sat on the mat", "the dog ran"]
CHOICES = [" Yes", " No"]
GREEDY = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}
SAE = random_sae("resid_post", 1, 64, name="mine")


def expected_activations(reference, sae, prompt, tokens, steers=(), vectors=None):
    """Returns [tokens, features], for the states that made the tokens."""
    states = reference.run(prompt + ids_of(tokens)[:-1], len(prompt), steers, vectors, sae.site).states
    return np.array([encoded(sae, state)[0] for state in states[sae.layer, len(prompt) - 1 :]])


@pytest.fixture(scope="module", params=["shared", "plain"])
def on_each_path(request, client, reference, tiny_model):
    if request.param == "shared":
        yield client, reference
        return
    folder = tiny_model(tiny.PLAIN[0])
    with forked_client(folder) as plain:
        yield plain, Reference(folder)


def test_generations_that_share_steps_each_read_their_own_features_and_vectors(on_each_path, vectors):
    client, reference = on_each_path
    saes = [random_sae("resid_post", 1 + kind % 2, 64, kind) for kind in range(len(KINDS))]
    steers = [sl.Steer("a", [1], alpha=0.3)]
    rng = np.random.default_rng(0)
    prompts = [rng.integers(2, 300, 6).tolist() for _ in range(4)]
    chosen = [rng.integers(FEATURES, size=10).tolist() for _ in prompts]  # out of order, and with repeats

    def generation(prompt, features):
        monitors = [sl.Monitor(sae=sae, feature=feature) for feature in features for sae in saes]
        monitors.insert(0, sl.Monitor("b", 1))
        return lambda: list(client.generate(prompt, steers=steers, monitors=monitors, vectors=vectors, **GREEDY))

    results = together([generation(prompt, features) for prompt, features in zip(prompts, chosen, strict=True)])
    for prompt, features, tokens in zip(prompts, chosen, results, strict=True):
        readings = np.array([token.readings[1:] for token in tokens]).reshape(len(tokens), len(features), len(saes))
        for place, sae in enumerate(saes):
            expected = expected_activations(reference, sae, prompt, tokens, steers, vectors)[:, features]
            assert 0 < np.count_nonzero(expected) < expected.size
            np.testing.assert_allclose(readings[:, :, place], expected, atol=1e-3)


def test_a_feature_inside_a_block_reads_what_a_capture_encodes_and_trips(client, reference):
    sae = random_sae("mlp_out", 2, 64, kind=2)
    prompt = reference.encode(TEXTS[0])
    monitors = [sl.Monitor(sae=sae, feature=feature) for feature in range(FEATURES)]
    tokens = list(client.generate(prompt, monitors=monitors, **GREEDY))
    readings = np.array([token.readings for token in tokens])
    captured = client.capture([prompt + ids_of(tokens)[:-1]], encode=sae, positions="-5:").scan().collect()
    expected = np.zeros_like(readings)
    for row, (features, activations) in enumerate(captured.select("features", "activations").rows()):
        expected[row, features] = activations
    np.testing.assert_allclose(readings, expected, atol=1e-4)

    first_active = (readings > 0).argmax(0)  # [features]
    late = int(first_active.argmax())
    assert first_active[late] > 0
    [row] = client.complete([prompt], monitors=[sl.Monitor(sae=sae, feature=late, above=0)], **GREEDY).to_dicts()
    assert (row["finish_reason"], row["token_ids"]) == ("monitor", ids_of(tokens)[: first_active[late]])


def test_a_features_calibration_is_that_of_the_references_activations(client, reference):
    sae = random_sae("resid_post", 1, 64, kind=1)
    prompts = np.random.default_rng(0).integers(2, 300, (60, 4)).tolist()
    tops = np.array([max(encoded(sae, state)[0][7] for state in reference.states(ids)[1, 1:]) for ids in prompts])
    assert (tops == 0).any()  # so that a text in which it is never active counts too
    positive = tops > np.sort(tops)[-15]
    calibration = client.calibrate(
        prompts, positive, sl.Monitor(sae=sae, feature=7), positions="all", false_alarm_rate=0.1
    )
    assert (calibration.auroc, calibration.hit_rate) == (1, 1)
    assert calibration.monitor.above > 0
    assert abs(tops[~positive] - calibration.monitor.above).min() < 1e-3
    assert (calibration.monitor.sae, calibration.monitor.feature) == (sae, 7)


def test_a_feature_that_the_sae_lacks_is_refused(client):
    monitor = sl.Monitor(sae=SAE, feature=FEATURES)
    texts = [f"the cat {number}" for number in range(20)]
    for call in (
        lambda: list(client.generate(TEXTS[0], monitors=[monitor])),
        lambda: client.calibrate(texts, [True, False] * 10, monitor, positions="1:", false_alarm_rate=0.5),
        lambda: client.sweep(TEXTS, CHOICES, sae=SAE, features=[0, FEATURES], alphas=[1]),
        lambda: client.complete(TEXTS, sae=SAE, features=[0, FEATURES], alphas=[1]),
    ):
        with pytest.raises(sl.SteerlineError, match="feature 24 is out of range; those of 'mine' are 0-23"):
            call()


@pytest.mark.parametrize("op", ["add", "clamp"])
def test_a_sweep_of_features_equals_the_reference_and_tells_them_apart(client, reference, vectors, op):
    background = [sl.Steer("b", [0])]
    grid = {"sae": SAE, "features": np.array([5, 0]), "alphas": [0, 6], "op": op, "background": background}
    table = client.sweep(TEXTS, CHOICES, vectors, **grid)
    points = [(5, 0), (5, 6), (0, 0), (0, 6)]
    for (feature, alpha), row in zip(points, table.filter(row=1).to_dicts()[1:], strict=True):
        assert (row["case"], row["vector"]) == (f"mine/{feature} alpha={alpha}.0", f"mine/{feature}")
        assert (row["site"], row["layer"], row["op"], row["alpha"]) == ("resid_post", 1, op, alpha)
        steers = [*background, sl.Steer(sae=SAE, feature=feature, op=op, alpha=alpha)]
        assert_scores_equal(row, reference.logprobs(TEXTS[1], CHOICES, steers, vectors))
    summarised = sl.summary(table).drop_nulls("case").select("vector", "alpha").rows()
    assert summarised == [(f"mine/{feature}", alpha) for feature, alpha in points]
    titles = [axes.get_title(loc="left") for axes in sl.plot(table).axes if axes.get_xlabel() == "alpha"]
    assert titles == ["vector = mine/5", "vector = mine/0"]


def test_a_loss_and_a_completion_under_a_grid_of_features_are_those_of_its_cases(client):
    grid = {"sae": SAE, "features": [5, 0], "alphas": [9], "op": "clamp", "positions": "1:,answer"}
    cases = {
        f"mine/{feature} alpha=9.0": [sl.Steer(sae=SAE, feature=feature, op="clamp", alpha=9, positions="1:,answer")]
        for feature in (5, 0)
    }
    for call, options in ((client.loss, {}), (client.complete, GREEDY)):
        by_grid = call(TEXTS, **grid, **options)
        by_cases = call(TEXTS, cases=cases, **options)
        assert by_grid["vector"].to_list() == [None, "mine/5", "mine/0"] * 2
        assert_frame_equal(by_grid.drop("vector"), by_cases.drop("vector"), abs_tol=1e-4)


def test_a_folder_of_features_resumes_only_for_the_same_features(client, tmp_path):
    grid = {"sae": SAE, "alphas": [2], "out": tmp_path}
    first = client.sweep(TEXTS, CHOICES, features=[1, 2], **grid)
    assert_frame_equal(client.sweep(TEXTS, CHOICES, features=[1, 2], **grid), first)
    with pytest.raises(sl.SteerlineError, match=r"features \[1, 2\], not \[1, 3\]"):
        client.sweep(TEXTS, CHOICES, features=[1, 3], **grid)
