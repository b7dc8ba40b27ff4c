"""`steerline vectors evaluate`, on what `vectors extract` and `vectors fit` wrote."""

import polars as pl
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.neighbors import NearestCentroid

import steerline as sl
from support.random_saes import random_sae

OLD = [f"{number} {pet}" for number in range(8) for pet in ("cat", "dog")]
NEW = [f"a {pet} of {number}" for number in range(8) for pet in ("cat", "dog")]
IS_CAT = [True, False] * 8


def test_an_extracted_vector_is_scored_on_several_dumps_under_its_own_labels(run, invoke, last_states, tmp_path):
    """The positive side was 0 at fitting, so in the other sets it is 0 and "no", and not the usual 1 and "yes"."""
    sets = {"old": (OLD, [0, 1]), "a/acts": (NEW, [0, 1]), "b/acts": (NEW, ["yes", "no"])}
    for name, (texts, labels) in sets.items():
        pl.DataFrame({"text": texts, "dog": labels * 8}).write_csv(tmp_path / "prompts.csv")
        if name == "old":
            probe = tmp_path / "cat.safetensors"
            run("vectors", "extract", tmp_path / "prompts.csv", "--label-column=dog", "--positive=0", "--out", probe)
        else:
            run("dump", tmp_path / "prompts.csv", "--keep", "dog", "--out", tmp_path / name)
    narrowed = tmp_path / "narrowed.safetensors"
    invoke("vectors", "convert", probe, narrowed, "--layers", 2, "--name", "feline")
    assert "probe: predicts '0' against '1', from single tokens" in invoke("vectors", "show", narrowed)

    dumps = [tmp_path / "a/acts", tmp_path / "b/acts"]
    printed = invoke("vectors", "evaluate", narrowed, *dumps, "--target", "dog", "--plot", tmp_path / "sets.svg")
    new = last_states(NEW)[:, 2]
    nearest = NearestCentroid().fit(last_states(OLD)[:, 2], IS_CAT)
    auroc = roc_auc_score(IS_CAT, new @ (nearest.centroids_[1] - nearest.centroids_[0]))
    accuracy = balanced_accuracy_score(IS_CAT, nearest.predict(new))
    assert auroc != 0.5
    same, swapped, _ = printed.split("\n\n")
    assert f"{dumps[0]}: 16 states, with '0' as the positive side" in same
    assert f"{dumps[1]}: 16 states, with 'no' as the positive side" in swapped
    for text, expected in ((same, [auroc, accuracy]), (swapped, [1 - auroc, 1 - accuracy])):
        words = text.splitlines()[-1].split()
        assert [float(words[1]), float(words[5])] == pytest.approx(expected, abs=6e-4)
    assert (tmp_path / "sets.svg").exists()

    min(dumps[1].glob("part-*")).unlink()
    with pytest.raises(sl.SteerlineError, match="is incomplete"):
        invoke("vectors", "evaluate", narrowed, *dumps, "--target", "dog")


def test_a_probe_of_features_is_fitted_shown_and_scored_but_does_not_steer(run, invoke, client, tmp_path):
    sae = random_sae("resid_post", 1, 64, name="mine")
    for name, texts in (("old", OLD), ("new", NEW)):
        client.capture(texts, encode=sae, pool="mean", labels={"cat": IS_CAT}, out=tmp_path / name)
    probe = tmp_path / "cat.safetensors"
    printed = invoke("vectors", "fit", tmp_path / "old", "--target", "cat", "--folds", 2, "--out", probe)
    fitted = sl.Fitted.load(probe)
    for text in (printed, invoke("vectors", "show", probe)):
        first_row = text.partition("of the probe:\n")[2].splitlines()[1]
        assert int(first_row.split()[0]) == fitted.features["feature"][0]
    auroc = fitted.evaluate(sl.load(tmp_path / "new"), "cat")["auroc"].item()
    assert f" {auroc:.3f} [" in invoke("vectors", "evaluate", probe, tmp_path / "new", "--target", "cat")
    with pytest.raises(sl.SteerlineError, match="no direction among states"):
        invoke("vectors", "convert", probe, tmp_path / "cat.gguf")
