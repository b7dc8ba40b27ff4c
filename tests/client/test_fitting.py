"""`fit` and `extract`."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import steerline as sl
from steerline import probes
from steerline.chance import chance_warning
from steerline.extraction import Contrast
from steerline.near_copies import near_copies_by_state, near_copies_by_text
from steerline_data import schemas
from steerline_data.folds import split_by_group
from steerline_data.store.manifest import Manifest

METHODS = ["mean", "pca", "logistic", "ridge"]


def dump_of(states, **labels):
    """Returns a dump of `states` [prompts, layers, width], each at position 3, with a kept column for each label."""
    count, layers, width = states.shape
    rows = np.arange(count).repeat(layers)
    columns = {
        "row": rows,
        "id": rows.astype(str),
        "layer": np.tile(np.arange(layers), count),
        "position": np.full(len(rows), 3),
        "token_id": np.zeros_like(rows),
        "activation": pa.FixedSizeListArray.from_arrays(states.astype(np.float32).ravel(), width),
        "site": ["resid_post"] * len(rows),
    }
    table = pa.table(columns, schema=schemas.activations(width))
    for name, values in labels.items():
        table = table.append_column(name, pa.array(np.array(values)[rows]))
    about = {"model": "m", "revision": "r", "dtype": "float32", "input_hash": "", "rows": count}
    return sl.Results(Manifest(kind="dump", request={"layers": list(range(layers))}, **about), table)


@pytest.mark.parametrize("method", METHODS)
def test_a_planted_direction_is_found_in_its_layer_alone_at_its_own_length(method):
    side = np.arange(300) % 3 == 0
    states = np.random.default_rng(0).normal(size=(300, 2, 12)) + 7
    planted = np.linspace(-3, 3, 12)
    states[side, 1] += planted
    fitted = sl.fit(dump_of(states, side=np.where(side, "warm", "cold")), "side", method, positive="warm")
    score_in_noise, score_where_planted = fitted.scores["score"]
    chance = 0 if method == "ridge" else 0.5
    assert abs(score_in_noise - chance) < 0.1
    assert score_where_planted > 0.85
    assert fitted.site == "resid_post"
    assert np.linalg.norm(fitted["side"][1] - planted) < 0.35 * np.linalg.norm(planted)


def test_ridge_gives_the_move_for_one_unit_of_the_target():
    rng = np.random.default_rng(0)
    rating = rng.normal(size=4000) * 3
    states = rng.normal(size=(4000, 1, 6)) + rating[:, None, None] * [2, 0, 0, 0, 0, 0]
    fitted = sl.fit(dump_of(states), rating, "ridge")
    np.testing.assert_allclose(fitted["direction"][0], [2, 0, 0, 0, 0, 0], atol=0.1)
    assert fitted.scores.select("metric", "score").row(0) == ("r2", pytest.approx(36 / 37, abs=0.01))


@pytest.mark.parametrize("method", ["mean", "logistic"])
def test_near_copies_leak_unless_their_group_stays_together_and_exact_ones_never_do(method):
    rng = np.random.default_rng(0)
    group = np.arange(60).repeat(4)
    side = group % 2
    exact = rng.normal(size=(60, 1, 200))[group]
    near = dump_of(exact + rng.normal(size=exact.shape) / 100, side=side, group=group)
    assert sl.fit(near, "side", method).scores["score"][0] > 0.85
    assert sl.fit(near, "side", method, groups="group").scores["score"][0] < 0.65
    assert sl.fit(dump_of(exact, side=side), "side", method).scores["score"][0] < 0.65


def test_twins_on_opposite_sides_do_not_hide_a_direction_though_no_group_names_them():
    rng = np.random.default_rng(0)
    pair = rng.permutation(np.arange(40).repeat(2))
    side = np.array([pair[row] in pair[:row] for row in range(len(pair))])  # the second of a pair is its positive
    states = rng.normal(size=(40, 1, 200))[pair] + side[:, None, None] * rng.normal(size=200) / 10
    by_default, by_pair, split_up = (
        sl.fit(dump_of(states), side, groups=groups).scores["score"][0] for groups in (None, pair, np.arange(80))
    )
    assert split_up < 0.3
    assert by_pair > 0.65
    assert by_default > 0.65


def test_prompts_too_few_to_keep_near_copies_together_are_still_fitted():
    side = np.arange(10) % 2
    states = np.random.default_rng(0).normal(size=(10, 1, 4)) + side[:, None, None] * 20
    with pytest.warns(match="too few prompts to keep near copies together"):
        assert sl.fit(dump_of(states), side).scores["score"][0] == 1


def test_an_exact_copy_does_not_hide_a_near_one():
    texts = ["Snow is hot", "Snow is cold", "Snow is cold", "Grass grows"]
    states = np.array([[0, 1], [0, 2], [0, 2], [9, 9]], np.float32)
    for groups in (near_copies_by_text([sl.Prompt(text) for text in texts]), near_copies_by_state(states)):
        assert groups[0] == groups[1] == groups[2] != groups[3]


@pytest.mark.parametrize("method", ["mean", "ridge"])
def test_copies_and_the_members_of_a_group_are_one_example(method, monkeypatch):
    monkeypatch.setattr("steerline.chance._LEVEL", 0)  # so that a lucky score also gets the warning, with its count
    rng = np.random.default_rng(0)
    group = np.arange(20).repeat(4)
    copies = rng.normal(size=(20, 1, 50))[group]
    near_copies = copies + rng.normal(size=copies.shape) / 100
    for states, groups in ((copies, None), (near_copies, group)):
        with pytest.warns(sl.ChanceWarning, match="on 20 examples"):
            sl.fit(dump_of(states), group % 2, method, groups=groups)


def test_extract_counts_a_repeated_prompt_or_pair_once():
    assert Contrast.of(["a", "b"] * 5, ["c", "d"] * 5).independent_examples() == 4
    assert Contrast.of([("a", "c"), ("b", "d")] * 5, None).independent_examples() == 2


@pytest.mark.parametrize(
    ("metric", "scores", "examples", "doubted"),
    [
        ("r2", [0.001], 5, True),
        ("r2", [0.48**2], 12, True),  # tables give 0.497 as the critical correlation of 12, one-sided at 5%
        ("r2", [0.51**2], 12, False),
        ("r2", [np.nan], 50, True),
        ("balanced accuracy", [np.nan, 0.95], 50, False),
        ("balanced accuracy", [np.nan, 0.5], 50, True),
    ],
)
def test_a_score_is_weighed_against_the_number_of_examples(metric, scores, examples, doubted):
    table = pl.DataFrame({"layer": range(len(scores)), "metric": metric, "score": scores})
    assert bool(chance_warning(table, examples)) == doubted


@pytest.mark.parametrize("method", METHODS)
def test_nothing_that_is_fitted_sees_a_held_out_row(method, monkeypatch):
    """One held-out row becomes huge, with the other label. A scale or a mean that saw it would move."""
    positive = np.arange(50) % 2 == 0
    states = np.random.default_rng(0).normal(size=(50, 5)) + positive[:, None]
    target = positive.astype(float) if method == "ridge" else positive
    folds = split_by_group(target, np.arange(50), 5, 0)
    fit_probe = probes.METHODS[method]

    def fitted_probes():
        """Returns each fold's probe, and last the one from all rows."""
        seen = []

        def fit_and_record(examples):
            seen.append(fit_probe(examples))
            return seen[-1]

        monkeypatch.setitem(probes.METHODS, method, fit_and_record)
        probes.cross_validated(method, probes.LabelledStates(states, target), folds)
        return seen

    before = fitted_probes()
    held_out_of_fold_0 = folds[0].held_out.argmax()
    states[held_out_of_fold_0] *= 1e4
    target[held_out_of_fold_0] = 1 - target[held_out_of_fold_0]
    after = fitted_probes()
    assert len(before) == len(after) == 6
    np.testing.assert_array_equal(before[0].weights, after[0].weights)
    assert before[0].bias == after[0].bias
    assert not np.allclose(before[1].weights, after[1].weights)


def test_pca_over_pairs_takes_out_what_each_pair_shares():
    pair = np.arange(100).repeat(2)
    side = np.arange(200) % 2
    shared = np.random.default_rng(0).normal(size=(100, 1, 4)) * [20, 0.1, 1, 1]
    states = shared[pair] + side[:, None, None] * [0, 1, 0, 0]
    assert sl.fit(dump_of(states), side, "pca").scores["score"][0] < 0.6
    np.testing.assert_allclose(
        sl.fit(dump_of(states), side, "pca", groups=pair)["direction"][0], [0, 1, 0, 0], atol=1e-3
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "absent"}, "no column 'absent'.*--keep"),
        ({"target": list(range(20))}, "must hold two labels.*ridge"),
        ({"target": ["a", "b"] * 10}, "--positive"),
        ({"target": [0, 1]}, "2 values for the dump's 20 prompts"),
        ({"target": [0.0, np.nan] * 10, "method": "ridge"}, "not finite for id '1'"),
        ({"target": [0, 1] * 10, "groups": [0, 0, 1, 1] * 5}, "5 folds need 5 or more groups"),
        ({"target": [0, 1] * 10, "method": "svm"}, "use one of mean, pca"),
    ],
)
def test_a_fit_that_cannot_be_trusted_is_refused(options, cause):
    with pytest.raises(sl.SteerlineError, match=cause):
        sl.fit(dump_of(np.random.default_rng(0).normal(size=(20, 1, 3))), **options)


PAIRS = [([5, 10 + row, 7], [6, 10 + row, 7]) for row in range(12)]


def test_extract_gives_the_mean_difference_that_fit_does_for_each_head(client, reference):
    def mean_state(prompts):
        return np.mean([reference.states(ids, site="heads")[:, -1] for ids in prompts], axis=0)

    positives, negatives = zip(*PAIRS, strict=True)
    difference = mean_state(positives) - mean_state(negatives)
    paired = client.extract(PAIRS, site="heads")
    apart = client.extract(positives, negatives, site="heads", name="v")
    np.testing.assert_allclose(paired["direction"], difference, atol=1e-4)
    np.testing.assert_allclose(apart["v"], difference, atol=1e-4)

    prompts = [ids for pair in PAIRS for ids in pair]
    by_head = sl.fit(client.capture(prompts, site="heads", heads=[3, 1], labels={"v": [1, 0] * 12}), "v")
    shape = (4, 4, 16)  # layers, heads, and a head's width
    only_heads_1_and_3 = apart["v"].reshape(shape) * [[0], [1], [0], [1]]
    np.testing.assert_allclose(by_head["v"].reshape(shape), only_heads_1_and_3, atol=1e-4)
    assert (paired.site, by_head.site, paired.scores["metric"][0]) == ("heads", "heads", "paired accuracy")
    assert by_head.scores.select("layer", "head").rows() == [(layer, head) for layer in range(4) for head in (3, 1)]
    best = by_head.scores.sort("score", "auroc").row(-1, named=True)
    assert best["head"] in by_head.best_heads(8)[best["layer"]]
    assert sum(map(len, by_head.best_heads(3).values())) == 3
