"""`predict` and `evaluate`: a fitted probe on other states, against scikit-learn on the same data."""

import json
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from polars.testing import assert_frame_equal
from scipy import sparse, stats
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import steerline as sl
from steerline.probing import metrics
from steerline_data.store.manifest import Manifest
from support.random_saes import FEATURES, random_sae

pytestmark = pytest.mark.filterwarnings("ignore::steerline_data.errors.ChanceWarning")
METHODS = ["mean", "pca", "logistic", "ridge"]
PENALTIES = np.logspace(-1, 6, 15)
EARLIER_RELEASE = Path(__file__).parents[1] / "fixtures/releases/098b7c4"


def dump_of(readings, labels, layers, request, position=3, **manifest):
    """Returns a dump in memory. `readings` has a row for each prompt and layer, and `labels` one for each prompt."""
    count = len(next(iter(readings.values()))) // len(layers)
    rows = np.arange(count).repeat(len(layers))
    columns = {
        "row": rows,
        "id": rows.astype(str),
        "layer": np.tile(layers, count),
        "position": np.broadcast_to(position, count)[rows],
        "token_id": np.zeros_like(rows),
        **readings,
        **{name: np.array(values)[rows] for name, values in labels.items()},
    }
    about = {"kind": "dump", "model": "m", "revision": "r", "dtype": "float32", "input_hash": "", "rows": count}
    return sl.Results(Manifest(request=request, **about | manifest), pa.table(columns))


def states_dump(states, labels, request=None, **more):
    """Takes `states` [prompts, layers, width]."""
    request = {"layers": list(range(states.shape[1]))} | (request or {})
    activation = pa.FixedSizeListArray.from_arrays(states.ravel(), states.shape[2])
    return dump_of({"activation": activation}, labels, request["layers"], request, **more)


def features_dump(matrix, labels, sae="mine", vectors_hash="a"):
    """Takes a sparse `matrix` [prompts, features]."""
    readings = {
        "features": pa.ListArray.from_arrays(matrix.indptr, matrix.indices.astype(np.int32)),
        "activations": pa.ListArray.from_arrays(matrix.indptr, matrix.data.astype(np.float32)),
    }
    return dump_of(readings, labels, [2], {"layers": [], "encode": sae}, vectors_hash=vectors_hash)


def planted(seed, count=60, shift=0.0):
    """Returns states [count, 3 layers, 8] far from the origin, and their sides, of which a third are positive."""
    side = np.arange(count) % 3 == 0
    noise = np.random.default_rng(seed).normal(size=(count, 3, 8)) * np.linspace(0.5, 1.5, 8)
    signal = (side + shift)[:, None, None] * np.linspace(-1, 2, 8)
    return (7 + noise + signal).astype(np.float32), side


OLD, OLD_SIDE = planted(0)
NEW, NEW_SIDE = planted(1, count=400, shift=0.4)  # more than a probe reads at once, and off the old threshold
NEW_DUMP = states_dump(NEW, {"side": NEW_SIDE})


def by_sklearn(method, old, target, new, scaler=None):
    """Returns the outputs for `new` [examples, width] of scikit-learn's model of `old`, and what it predicts."""
    old = old.astype(float)
    scaler = scaler or StandardScaler()
    if method == "ridge":
        numbers = make_pipeline(scaler, RidgeCV(PENALTIES)).fit(old, target).predict(new.astype(float))
        return numbers, numbers
    if method == "logistic":
        model = make_pipeline(scaler, LogisticRegression(class_weight="balanced")).fit(old, target)
        return model.decision_function(new.astype(float)), model.predict(new)
    if method == "pca":
        component = PCA(1).fit(old)
        old, new = component.transform(old), component.transform(new.astype(float))
    nearest = NearestCentroid().fit(old, target)
    negative, positive = nearest.centroids_
    margins = (new - (positive + negative) / 2) @ (positive - negative) / np.linalg.norm(positive - negative)
    return margins, nearest.predict(new)


def outputs(predictions, **place):
    rows = predictions.filter(**place) if place else predictions
    return rows["margin" if "margin" in rows.columns else "predicted"].to_numpy()


def through_a_file(probe, path):
    probe.save(path)
    return sl.Fitted.load(path)


@pytest.fixture(scope="module")
def probe():
    return sl.fit(states_dump(OLD, {"side": OLD_SIDE}), "side", folds=2)


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_probe_predicts_and_scores_as_scikit_learn_does(method, tmp_path):
    fitted = sl.fit(states_dump(OLD, {"side": OLD_SIDE}), "side", method, folds=2)
    loaded = through_a_file(fitted, tmp_path / "probe.safetensors")
    assert_frame_equal(loaded.scores, fitted.scores)
    predictions = loaded.predict(NEW_DUMP)
    scores = loaded.evaluate(NEW_DUMP, target="side")
    for layer, row in enumerate(scores.iter_rows(named=True)):
        expected, predicted = by_sklearn(method, OLD[:, layer], OLD_SIDE, NEW[:, layer])
        np.testing.assert_allclose(outputs(predictions, layer=layer), expected, atol=1e-5)
        assert predictions.filter(layer=layer)["side"].to_list() == NEW_SIDE.tolist()
        if method == "ridge":
            assert row["r2"] == pytest.approx(r2_score(NEW_SIDE, predicted), abs=1e-5)
            assert row["held_out_r2"] == fitted.scores["score"][layer]
            continue
        assert predictions.filter(layer=layer)["predicted"].to_list() == predicted.tolist()
        assert row["auroc"] == pytest.approx(roc_auc_score(NEW_SIDE, expected))
        assert row["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(NEW_SIDE, predicted))
        assert row["predicted_positive"] == pytest.approx(predicted.mean())
        held_out = fitted.scores.select("auroc", "score").row(layer)
        assert (row["held_out_auroc"], row["held_out_balanced_accuracy"]) == held_out


def test_a_ridge_probe_of_numbers_takes_numbers():
    old, new = OLD[:, 0, 0] * 3 + OLD_SIDE, NEW[:, 0, 0] * 3 + NEW_SIDE
    fitted = sl.fit(states_dump(OLD[:, :1], {}), old, "ridge", folds=2)
    dump = states_dump(NEW[:, :1], {"word": np.where(NEW_SIDE, "yes", "no")})
    _, predicted = by_sklearn("ridge", OLD[:, 0], old, NEW[:, 0])
    assert fitted.evaluate(dump, new)["r2"].item() == pytest.approx(r2_score(new, predicted), abs=1e-5)
    with pytest.raises(sl.SteerlineError, match="fitted to numbers"):
        fitted.evaluate(dump, "word")


def test_the_threshold_is_not_refitted_and_a_reversal_is_shown_as_it_is(probe):
    far, side = planted(2, shift=5)
    sets = {"moved": states_dump(far, {"side": side}), "reversed": states_dump(NEW, {"side": ~NEW_SIDE})}
    scores = probe.evaluate(sets, "side")
    moved, reversed_ = scores.partition_by("set")
    assert moved["auroc"].min() > 0.9
    assert moved.select("balanced_accuracy", "predicted_positive").rows() == [(0.5, 1.0)] * 3
    assert reversed_["auroc_high"].max() < 0.1

    aurocs, _ = sl.plot(scores).axes
    drawn = {line.get_label().strip(): list(line.get_ydata()) for line in aurocs.lines}
    assert drawn["reversed"] == reversed_["auroc"].to_list()
    assert drawn["held out at fitting"] == probe.scores["auroc"].to_list()


@pytest.mark.parametrize(
    ("fitted_as", "given_as", "positive"),
    [
        (("cat", "dog"), (" Cat", "DOG"), None),
        ((0, 1), (0, 1), None),
        ((0, 1), (False, True), None),
        ((1, 0), ("yes", "no"), None),
        (("cat", "dog"), (0, 1), 0),
        ((1, 0), (0, 1), 0),
    ],
)
def test_the_positive_label_means_what_it_meant_at_fitting(fitted_as, given_as, positive):
    """Each pair is the positive side's label and then the other's."""
    fitted = sl.fit(states_dump(OLD[:, :1], {}), np.where(OLD_SIDE, *fitted_as), positive=fitted_as[0], folds=2)
    scores = fitted.evaluate(NEW_DUMP, np.where(NEW_SIDE, *given_as).tolist(), positive=positive)
    assert scores["auroc"].item() > 0.9
    assert scores["positive"].item() == str(given_as[0]).strip().lower()


@pytest.mark.parametrize(
    ("labels", "positive", "cause"),
    [
        ((1, 2), None, "fitted to 'true' as the positive side.*--positive"),
        (("cat", "dog"), None, "other labels"),
        ((1, 0), "cat", "no label 'cat'"),
        ((1, 1), None, "two labels.*`predict`"),
    ],
)
def test_labels_are_not_guessed(probe, labels, positive, cause):
    with pytest.raises(sl.SteerlineError, match=cause):
        probe.evaluate(NEW_DUMP, np.where(NEW_SIDE, *labels), positive=positive)


@pytest.mark.parametrize(
    ("request_", "manifest", "cause"),
    [
        ({}, {"model": "n", "revision": "s"}, "fitted on m, and the dump is of another model, n"),
        ({}, {"revision": "s"}, "m at revision r.*m at revision s"),
        ({"site": "resid_pre"}, {}, "site 'resid_post', and the dump is of 'resid_pre'"),
        ({"pool": "mean", "positions": "all"}, {}, "another pooling.*without --pool"),
        ({"layers": [5, 6, 7]}, {}, "for layers 0-2, and the dump has layers 5-7"),
        ({"project": ["v"]}, {}, "made with project"),
        ({"lens": 5}, {}, "made with lens"),
        ({"encode": "mine"}, {}, "holds the features of the SAE 'mine'"),
        ({}, {"kind": "score"}, "results of score"),
        ({}, {"position": 0}, "every state is at position 0"),
    ],
)
def test_a_dump_of_other_states_is_refused(probe, request_, manifest, cause):
    dump = states_dump(NEW, {"side": NEW_SIDE}, request_, **manifest)
    with pytest.raises(sl.SteerlineError, match=cause):
        probe.predict(dump)
    with pytest.raises(sl.SteerlineError, match=f"set 'odd': .*{cause}"):
        probe.evaluate({"sound": NEW_DUMP, "odd": dump}, "side")


def test_a_moved_model_is_the_same_and_a_fine_tune_is_taken_on_request(probe):
    expected = probe.predict(NEW_DUMP)
    assert_frame_equal(probe.predict(states_dump(NEW, {"side": NEW_SIDE}, model="moved/m")), expected)
    fine_tuned = states_dump(NEW, {"side": NEW_SIDE}, model="n", revision="s")
    assert_frame_equal(probe.for_any_model().predict(fine_tuned), expected)
    with pytest.raises(sl.SteerlineError, match="8 wide and the dump's states are 4"):
        probe.for_any_model().predict(states_dump(NEW[..., :4], {}))


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        ({"positions": "-2"}, "positions '-2', and the probe's at 'last'"),
        ({"bos": True}, "with a start token"),
        ({"template_options": {"enable_thinking": True}}, "template options {'enable_thinking': True}"),
        ({"steers": [{"vector": "v"}]}, "under other steers"),
        ({"layers": [2, 9, 0]}, "lacks the probe's layers 1"),
    ],
)
def test_a_difference_that_may_be_under_test_is_named(probe, request_, said):
    with pytest.warns(match=f"set 'odd': .*{said}"):
        probe.evaluate({"odd": states_dump(NEW, {"side": NEW_SIDE}, request_)}, "side")


def test_states_at_position_0_get_no_prediction_and_no_say(probe):
    position = np.arange(len(NEW)) % 7
    dump = states_dump(NEW, {"side": NEW_SIDE, "margin": position}, position=position)
    with pytest.warns(match="58 of 400 states are at position 0"):
        predictions = probe.predict(dump).filter(layer=0)
        scores = probe.evaluate(dump, "side")
    assert predictions["predicted"].is_null().to_list() == (position == 0).tolist()
    assert predictions["margin_kept"].to_list() == position.tolist()
    without = states_dump(NEW[position > 0], {"side": NEW_SIDE[position > 0]})
    assert_frame_equal(scores, probe.evaluate(without, "side"))


def test_the_threshold_follows_its_rows(probe, tmp_path):
    expected = probe.predict(NEW_DUMP)
    path = tmp_path / "probe.safetensors"
    probe.save(path)
    converted = sl.Vectors.load(path, layers=[1], name="other").for_any_model()
    for narrowed in (probe.only_layers(1).renamed("other"), through_a_file(converted, path)):
        assert_frame_equal(narrowed.predict(NEW_DUMP), expected.filter(layer=1))
        assert_frame_equal(narrowed.scores, probe.scores.filter(layer=1))


@pytest.mark.filterwarnings("ignore:layer 0 is left out")
@pytest.mark.parametrize(
    ("change", "ending"),
    [
        (lambda probe: -probe, "safetensors"),
        (lambda probe: probe + probe, "safetensors"),
        (lambda probe: probe.drop_embeddings(), "safetensors"),
        (lambda probe: sl.Vectors({"side": probe["side"] * [[1], [2], [1]]}, probe.metadata), "safetensors"),
        (lambda probe: probe, "gguf"),
    ],
    ids=["negated", "summed", "moved down", "one row doubled under the same metadata", "gguf"],
)
def test_a_changed_probe_has_no_threshold_and_gives_only_its_auroc(probe, change, ending, tmp_path):
    changed = through_a_file(change(probe), tmp_path / f"side.{ending}")
    with pytest.raises(sl.SteerlineError, match="has no threshold"):
        changed.predict(NEW_DUMP)
    with pytest.warns(match="only its AUROC is given"):
        scores = changed.evaluate(NEW_DUMP, "side")
    expected = [roc_auc_score(NEW_SIDE, NEW[:, layer] @ changed["side"][layer]) for layer in changed.layers("side")]
    np.testing.assert_allclose(scores["auroc"], expected, atol=1e-4)
    assert "balanced_accuracy" not in scores.columns


def test_a_file_of_an_earlier_release_gives_its_auroc():
    stored = sl.Fitted.load(EARLIER_RELEASE / "stream.safetensors")
    dump = sl.load(EARLIER_RELEASE / "dump")
    side = np.arange(dump.manifest.rows) % 2
    with pytest.warns(match="lacks the probe's layers"), pytest.warns(match="only its AUROC is given"):
        scores = stored.evaluate(dump, side)
    expected = roc_auc_score(side, dump.to_numpy()[:, 0].astype(float) @ stored["cat"][2])
    assert scores.select("layer", "auroc").rows() == [(2, pytest.approx(expected))]


def test_a_damaged_record_is_refused_and_the_set_still_opens(probe, tmp_path):
    record = json.loads(probe.metadata["steerline_probe"])
    record["parts"][0]["bias"] = "high"
    path = tmp_path / "probe.safetensors"
    sl.Vectors(probe, probe.metadata | {"steerline_probe": json.dumps(record)}).save(path)
    with pytest.raises(sl.SteerlineError, match=r"probe.safetensors: .*damaged.*parts.0.bias"):
        sl.Fitted.load(path)
    assert sl.Vectors.load(path) == probe


def test_each_head_has_its_own_threshold_in_whatever_order_a_dump_has_them(tmp_path):
    def of_heads(states, heads):
        """Takes the states as 4 heads that are 2 wide."""
        chosen = states[:, :1].reshape(len(states), 1, 4, 2)[:, :, heads].reshape(len(states), 1, -1)
        return states_dump(chosen, {}, {"site": "heads", "heads": heads}, model_heads=4)

    fitted = sl.fit(of_heads(OLD, [3, 0, 1]), OLD_SIDE, "logistic", folds=2)
    loaded = through_a_file(fitted, tmp_path / "heads.safetensors")
    with pytest.warns(match="lacks the probe's heads 1"):
        predictions = loaded.predict(of_heads(NEW, [0, 2, 3]))
    assert set(predictions["head"]) == {0, 3}
    for head in (0, 3):
        columns = slice(2 * head, 2 * head + 2)
        expected, _ = by_sklearn("logistic", OLD[:, 0, columns], OLD_SIDE, NEW[:, 0, columns])
        np.testing.assert_allclose(outputs(predictions, head=head), expected, atol=1e-5)
    with pytest.raises(sl.SteerlineError, match="for heads 0-1,3, and the dump has heads 2"):
        loaded.predict(of_heads(NEW, [2]))

    scores = loaded.evaluate(of_heads(NEW, [0, 1, 2, 3]), NEW_SIDE).sort("head")
    held_out, new = (axes.images[0] for axes in sl.plot(scores).axes if axes.images)
    assert new.get_array().tolist() == [scores["auroc"].to_list()]
    assert held_out.get_clim() == new.get_clim()


TOKEN_IDS = np.random.default_rng(0).integers(2, 300, (40, 4)).tolist()
SIDES = np.arange(20) % 2 == 0


@pytest.mark.parametrize(("site", "unit"), [("resid_post", False), ("heads", True)])
def test_what_extract_returns_predicts_from_the_midpoint(client, reference, site, unit, tmp_path):
    states = np.array([reference.states(ids, site=site)[:, -1] for ids in TOKEN_IDS])  # [prompts, layers, width]
    pairs = list(zip(TOKEN_IDS[0:20:2], TOKEN_IDS[1:20:2], strict=True))
    extracted = through_a_file(client.extract(pairs, site=site, unit=unit), tmp_path / "v.safetensors")
    in_memory = client.capture(TOKEN_IDS[20:], site=site)
    in_a_folder = client.capture(TOKEN_IDS[20:], site=site, out=tmp_path / "dump")
    expected, predicted = by_sklearn("mean", states[:20, 2], SIDES, states[20:, 2])
    for dump in (in_memory, in_a_folder):
        np.testing.assert_allclose(outputs(extracted.predict(dump), layer=2), expected, atol=1e-4)
        accuracy = extracted.evaluate(dump, SIDES)["balanced_accuracy"][2]
        assert accuracy == pytest.approx(balanced_accuracy_score(SIDES, predicted))
    if site == "heads":
        with pytest.raises(sl.SteerlineError, match="all of a layer's heads together"):
            extracted.predict(client.capture(TOKEN_IDS[20:], site=site, heads=[1]))


def test_a_steered_capture_is_read_alike_in_memory_and_from_a_folder(client, vectors, tmp_path):
    steered = {"layers": [2], "steers": [sl.Steer("a", [1])], "vectors": vectors}
    fitted = sl.fit(client.capture(TOKEN_IDS[:20], **steered), SIDES, folds=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        in_memory = fitted.predict(client.capture(TOKEN_IDS[20:], **steered))
        from_a_folder = fitted.predict(client.capture(TOKEN_IDS[20:], out=tmp_path / "new", **steered))
    assert_frame_equal(in_memory, from_a_folder, abs_tol=1e-4)


def test_the_positive_label_may_be_named_by_another_word_for_it(probe):
    dump = states_dump(NEW, {"side": NEW_SIDE.astype(int)})
    assert_frame_equal(probe.evaluate(dump, "side", positive=False), probe.evaluate(dump, "side", positive=0))


def test_a_score_on_the_fitted_prompts_is_called_too_high(client):
    dump = client.capture(TOKEN_IDS[:20], layers=[1])
    with pytest.warns(match="prompts that the probe was fitted to"):
        sl.fit(dump, SIDES, folds=2).evaluate(dump, SIDES)


def test_intervals_hold_the_true_value_though_a_prompt_has_many_states():
    """Each of 40 prompts has one to eight states that are all alike, so that counting states would be far too sure."""
    rng = np.random.default_rng(0)
    truths = {"auroc": stats.norm.cdf(2 / 2**0.5), "accuracy": stats.norm.cdf(1), "r2": 0.5}
    held = dict.fromkeys(truths, 0)
    for _ in range(200):
        prompt = np.arange(40).repeat(rng.integers(1, 9, 40))
        positive = prompt % 2 == 0
        noise, signal = rng.normal(size=(2, 40))[:, prompt]
        margins = noise + np.where(positive, 1, -1)
        estimates = {
            "auroc": metrics.auroc(positive, margins, prompt),
            "accuracy": metrics.balanced_accuracy(positive, margins, prompt),
            "r2": metrics.r_squared(signal + noise, signal, prompt),
        }
        for name, estimate in estimates.items():
            held[name] += estimate.low <= truths[name] <= estimate.high
    assert all(180 <= count < 200 for count in held.values()), held


def test_copies_in_one_group_do_not_narrow_an_interval(probe):
    copies = np.arange(30).repeat(10)
    once = probe.evaluate(states_dump(NEW[:30], {}), NEW_SIDE[:30])
    tenfold = probe.evaluate(states_dump(NEW[copies], {}), NEW_SIDE[copies], groups=copies)
    assert_frame_equal(tenfold.drop("states"), once.drop("states"), abs_tol=1e-4)


def planted_features(seed, count, width=30, spacing=1):
    """Returns sparse activations [count, width * spacing], and sides that features 7 and 20, times `spacing`, tell."""
    rng = np.random.default_rng(seed)
    side = np.arange(count) % 2 == 0
    dense = rng.random((count, width)) * (rng.random((count, width)) < 0.2)
    dense[:, 7] += 2 * side * (rng.random(count) < 0.9)
    dense[:, 20] += ~side * (rng.random(count) < 0.6)
    dense[0] = 0
    compact = sparse.csr_matrix(dense.astype(np.float32))
    return sparse.csr_matrix((compact.data, compact.indices * spacing, compact.indptr)), side


@pytest.mark.parametrize("method", METHODS)
def test_a_probe_of_features_names_those_that_carry_it_and_predicts_as_on_dense_ones(method, tmp_path):
    old, old_side = planted_features(0, 120)
    new, new_side = planted_features(1, 80, width=40)  # ten of whose features the fit never saw
    fitted = sl.fit(features_dump(old, {"side": old_side}), "side", method, folds=2)
    loaded = through_a_file(fitted, tmp_path / "probe.safetensors")
    assert_frame_equal(loaded.features, fitted.features)
    first, second = loaded.features.head(2).iter_rows(named=True)
    assert (first["feature"], second["feature"]) == (7, 20)
    assert first["weight"] > 0 > second["weight"]
    assert first["correlation"] == pytest.approx(np.corrcoef(old.toarray()[:, 7], old_side)[0, 1])
    assert first["active"] == (old.toarray()[:, 7] > 0).mean()
    assert loaded.features["share"].sum() == pytest.approx(1)

    typical = np.sqrt((old.data.astype(float) ** 2).mean())
    scaler = FunctionTransformer(lambda activations: activations / typical)
    expected, _ = by_sklearn(method, old.toarray(), old_side, new.toarray()[:, :30], scaler)
    dump = features_dump(new, {"side": new_side})
    np.testing.assert_allclose(outputs(loaded.predict(dump)), expected, atol=1e-5)
    assert loaded.evaluate(dump, "side")["r2" if method == "ridge" else "auroc"].item() > 0.6


def test_pca_of_sparse_pairs_is_that_of_dense_ones():
    matrix, side = planted_features(0, 60)
    pair = np.arange(60) // 2
    of_features = sl.fit(features_dump(matrix, {}), side, "pca", groups=pair, folds=2)
    dense = matrix.toarray()
    [component] = PCA(1).fit(dense - dense.reshape(30, 2, -1).mean(axis=1)[pair]).components_
    np.testing.assert_allclose(abs(of_features.features.sort("feature")["weight"]), abs(component), atol=1e-5)


@pytest.mark.parametrize("method", ["pca", "logistic", "ridge"])
def test_many_rare_features_are_never_made_dense_and_drown_nothing(method, monkeypatch):
    """As a dense array, the features that are ever active would take 90 MB, and all million of them 8 GB."""
    monkeypatch.setattr("steerline.probes._WIDEST_SQUARE", 100)
    monkeypatch.setattr("steerline.probes._RIDGE_PENALTIES", [1.0, 100.0])
    told, side = planted_features(0, 1000, spacing=33_333)
    told.resize(1000, 1_000_000)
    rare = sparse.random(1000, 1_000_000, density=1.2e-5, format="csr", random_state=np.random.default_rng(0))
    dump = features_dump(told + rare, {"side": side})
    sl.fit(features_dump(told[:20], {}), side[:20], method, folds=2)  # so that no import is measured
    tracemalloc.start()
    fitted = sl.fit(dump, "side", method, groups=np.arange(1000) // 2, folds=2)
    fitted.predict(dump)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6
    assert fitted.features["feature"][0] == 7 * 33_333
    assert fitted.features["share"][0] > 0.5


@pytest.mark.parametrize(
    ("sae", "hashes", "cause"),
    [
        ("other", "a+b", "holds those of 'other'"),
        ("mine", "c", "another SAE than the probe's"),
        ("mine", "a+c", "may name two SAEs"),
    ],
)
def test_a_dump_that_may_be_of_another_sae_is_refused(sae, hashes, cause):
    matrix, side = planted_features(0, 20)
    fitted = sl.fit(features_dump(matrix, {}, vectors_hash="a+b"), side, folds=2)
    with pytest.raises(sl.SteerlineError, match=cause):
        fitted.predict(features_dump(matrix, {}, sae, hashes))


def test_a_probe_of_a_served_sae_reads_only_that_sae_and_never_steers(client, vectors, tmp_path):
    sae = random_sae("resid_post", 1, 64, name="mine")
    old = client.capture(TOKEN_IDS[:20], encode=sae)
    new = client.capture(TOKEN_IDS[20:], encode=sae, vectors=vectors, out=tmp_path / "new")
    path = tmp_path / "probe.safetensors"
    fitted = through_a_file(sl.fit(old, SIDES, folds=2), path)

    def dense(dump):
        activations = np.zeros((20, FEATURES))
        for row, features, strengths in dump.scan().select("row", "features", "activations").collect().rows():
            activations[row, features] = strengths
        return activations

    expected, _ = by_sklearn("mean", dense(old), SIDES, dense(new))
    np.testing.assert_allclose(outputs(fitted.predict(new), layer=1), expected, atol=1e-5)
    with pytest.raises(sl.SteerlineError, match=r"two SAEs|another SAE"):
        fitted.predict(client.capture(TOKEN_IDS[20:], encode=random_sae("resid_post", 1, 64, kind=1, name="mine")))
    with pytest.raises(sl.SteerlineError, match="the dump holds states"):
        fitted.predict(client.capture(TOKEN_IDS[20:], layers=[1]))

    with pytest.raises(sl.SteerlineError, match="must be a list of Vectors, not FeatureProbe"):
        client.score(["a"], [" b", " c"], steers=[sl.Steer("direction", [1])], vectors=fitted)
    with pytest.raises(sl.SteerlineError, match="no direction among states"):
        sl.Vectors.load(path)
    with pytest.raises(sl.SteerlineError, match="this set is of an SAE's features"):
        fitted.save(tmp_path / "probe.gguf")

    tensors = safetensors.numpy.load_file(path)
    metadata = fitted.metadata | {"steerline_feature_probe": "1"}
    safetensors.numpy.save_file(tensors | {"weight": tensors["weight"] * 2}, path, metadata)
    with pytest.raises(sl.SteerlineError, match="not those that were fitted"):
        sl.Fitted.load(path)
