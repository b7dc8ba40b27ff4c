"""How well an SAE fits the served model: which way it is centred, and the variance that it explains."""

import numpy as np
import pytest

import steerline as sl
from steerline_data.sae_settings import SaeSettings
from support.random_saes import random_sae
from support.reference import encoded

TEXTS = ["the cat sat on the mat", "Is it so? Yes, the dog ran in the park.", "Answer: 12 rating"]
WIDTH = 64
LAYER = 1
CENTRING = np.eye(WIDTH) - 1 / WIDTH


def exact_sae(trained_centred):
    """Returns an SAE that gives back the states it was trained on, from each coordinate's positive and negative part.

    One that saw only centred states answers to a state's mean at random, as a real one does.
    """
    encoder = np.eye(WIDTH)
    decoder = np.eye(WIDTH)
    if trained_centred:
        encoder = CENTRING + np.random.default_rng(0).normal(size=WIDTH) / 8
        decoder = CENTRING
    weights = {"w_enc": np.hstack([encoder, -encoder]), "w_dec": np.vstack([decoder, -decoder])}
    weights |= {"b_in": np.zeros(WIDTH), "b_enc": np.zeros(2 * WIDTH), "threshold": np.zeros(2 * WIDTH)}
    return sl.Sae(weights, SaeSettings(site="resid_post", layer=LAYER, center=None))


def with_centring(sae, center):
    return sl.Sae(sae.weights, sae.settings.model_copy(update={"center": center}))


def strongest(client, sae):
    return client.capture(TEXTS, encode=sae, positions="1:").scan().collect()["activations"].list.first().to_numpy()


@pytest.mark.parametrize("trained_centred", [True, False])
def test_an_sae_that_does_not_say_is_centred_the_way_that_reconstructs_better(client, trained_centred):
    sae = exact_sae(trained_centred)
    activations = strongest(client, sae)
    np.testing.assert_allclose(activations, strongest(client, with_centring(sae, trained_centred)), atol=1e-5)
    assert abs(activations - strongest(client, with_centring(sae, not trained_centred))).max() > 0.01
    explained = client.capture(TEXTS, encode=sae, positions="all").summary()["variance_explained"]
    assert explained.to_list() == pytest.approx([1] * 20, abs=1e-4)


def test_an_sae_that_explains_nothing_is_not_centred(client):
    sae = random_sae("resid_post", LAYER, WIDTH)
    np.testing.assert_allclose(strongest(client, with_centring(sae, None)), strongest(client, sae), atol=1e-5)


@pytest.mark.parametrize("kind", range(5))
def test_each_state_s_error_is_that_of_its_reconstruction(client, reference, kind):
    sae = random_sae("resid_post", LAYER, WIDTH, kind)
    expected = []
    for state in reference.states(TEXTS[0])[LAYER]:
        features, scale = encoded(sae, state)
        reconstruction = (features @ sae.weights["w_dec"] + sae.weights["b_dec"]) * scale
        if sae.settings.center or sae.settings.normalize == "layer_norm":
            reconstruction = reconstruction + state.mean()
        expected.append(np.square(state - reconstruction).sum())
    table = client.capture(TEXTS[:1], encode=sae, positions="all").scan().collect()
    np.testing.assert_allclose(table["squared_error"], expected, rtol=1e-3)


def test_the_share_of_variance_is_near_the_usual_one(client, reference):
    sae = exact_sae(trained_centred=False)
    weights = sae.weights | {"w_dec": sae.weights["w_dec"] * 0.6}
    states = np.concatenate([reference.states(text)[LAYER, 1:] for text in TEXTS])
    usual = 1 - np.square(0.4 * states).sum() / np.square(states - states.mean(0)).sum()
    summary = client.capture(TEXTS, encode=sl.Sae(weights, sae.settings), positions="all").summary()
    assert summary["variance_explained"][0] == pytest.approx(usual, abs=0.05)


def test_show_points_out_an_sae_of_another_model(client, steerline, tmp_path):
    client.dump(TEXTS, tmp_path, encode=random_sae("resid_post", LAYER, WIDTH), positions="all")
    assert "was it trained on another model" in steerline("show", tmp_path).stdout


def test_the_default_limits_take_a_7b_model_s_sae_and_many_ablated_features(client, reference):
    assert client.info().limits["vector_bytes"] > 2 * 4096 * 65536 * 4
    sae = random_sae("resid_post", LAYER, WIDTH)
    steers = [sl.Steer(sae=sae, feature=feature, op="clamp", alpha=0) for feature in range(24)]
    logprobs = client.score(TEXTS[:1], [" Yes", " No"], steers=steers)["logprobs"][0]
    np.testing.assert_allclose(logprobs, reference.logprobs(TEXTS[0], [" Yes", " No"], steers), atol=1e-3, rtol=0)


def test_a_clamp_acts_on_position_0_only_where_that_is_named(client):
    sae = random_sae("resid_post", 1, 64)

    def states(positions):
        steers = [sl.Steer(sae=sae, feature=3, op="clamp", alpha=40, positions=positions)] if positions else []
        return client.capture([[0, 5, 6]], layers=[1], positions="all", steers=steers).to_numpy().reshape(3, -1)

    def moved(positions):
        return (abs(states(positions) - states(None)).max(axis=1) > 1e-3).tolist()

    assert moved("all") == [False, True, True]
    assert moved("0,all") == [True, True, True]
