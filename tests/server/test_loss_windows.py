"""A loss over documents that are longer than the context, and over texts that are too short to predict."""

import numpy as np
import polars as pl
import pytest

import steerline as sl
from support import tiny
from support.reference import kl

WINDOW = 16
LONG = [0, *np.random.default_rng(3).integers(2, 300, 46).tolist()]  # its last window has one token to predict


def by_hooks(reference, ids, steers, vectors):
    """Returns each token's logprob under the steers, and its KL. Every later window starts with the BOS."""
    later_windows = [[0, *ids[start : start + WINDOW - 1]] for start in range(WINDOW, len(ids), WINDOW - 1)]
    logprobs = []
    kls = []
    for window in (ids[:WINDOW], *later_windows):
        _, plain = reference.run(window, len(window), (), vectors)  # [tokens, vocabulary]
        _, steered = reference.run(window, len(window), steers, vectors)
        logprobs += steered[range(len(window) - 1), window[1:]].tolist()
        kls += kl(plain[:-1], steered[:-1]).tolist()
    return np.array(logprobs), np.array(kls)


@pytest.mark.parametrize("positions", ["all", "5:"])
def test_every_token_is_predicted_once_from_its_own_window(client, reference, vectors, positions):
    steers = [sl.Steer("a", [1], positions=positions)]
    texts = [LONG, LONG[:9]]
    asked = {"window": WINDOW, "steers": steers, "vectors": vectors}
    means = client.loss(texts, **asked)
    tokens = client.loss(texts, per_token=True, **asked)
    assert means["case"].to_list() == [None, "steered"] * 2
    for row, ids in enumerate(texts):
        logprobs, kls = by_hooks(reference, ids, steers, vectors)
        by_token = tokens.filter(row=row, case="steered")
        assert by_token.select("position", "token_id").rows() == list(enumerate(ids))[1:]
        np.testing.assert_allclose(by_token.select("logprob", "kl"), np.c_[logprobs, kls], atol=1e-3, rtol=0)
        figures = means.filter(row=row, case="steered").select("tokens", "nll", "kl").row(0)
        assert figures == pytest.approx((len(ids) - 1, -logprobs.mean(), kls.mean()), abs=1e-3)


def test_the_command_takes_a_document_longer_than_the_context(steerline, server, client, tmp_path):
    document = "the cat sat on a mat. " * tiny.MAX_TOKENS
    (tmp_path / "p.txt").write_text(document)
    command = ["loss", tmp_path / "p.txt", "--server", server.address, "--out", tmp_path / "out"]
    assert "--window" in steerline(*command).stderr
    assert steerline(*command, "--window", 256).returncode == 0
    results = sl.load(tmp_path / "out")
    assert results.manifest.request["window"] == 256
    assert results.scan().collect()["tokens"].to_list() == [client.tokenize([document], window=256)[0].count - 1]


@pytest.mark.parametrize("per_token", [False, True])
def test_a_text_with_nothing_to_predict_has_null_figures_and_is_left_out_of_the_summary(client, per_token, tmp_path):
    asked = {"steers": [sl.Steer("held", [1], alpha=0.1)], "per_token": per_token}
    table = client.loss([[7], LONG[:5], [8], [9], LONG[:7], [10]], out=tmp_path, **asked)
    figure = "logprob" if per_token else "nll"
    empty = table.filter(pl.col(figure).is_null())
    assert table["row"].is_sorted()
    assert empty.select("row", "case").rows() == [(row, case) for row in (0, 2, 3, 5) for case in (None, "steered")]
    assert empty["kl"].is_null().all()
    if not per_token:
        assert empty["tokens"].to_list() == [0] * 8
    without_them = client.loss([LONG[:5], LONG[:7]], **asked)
    columns = ["prompts", "tokens", "nll", "effect", "kl"]
    np.testing.assert_allclose(sl.summary(table).select(columns), sl.summary(without_them).select(columns), atol=1e-5)
    assert client.loss([[7]], **asked)[figure].to_list() == [None, None]


@pytest.mark.parametrize("on", ["20:", "20"])
def test_positions_that_no_window_has_are_refused(client, on):
    with pytest.raises(sl.SteerlineError, match="on counts in each window of 16 tokens"):
        client.loss([list(range(2, 50))], window=16, on=on)


def test_an_index_that_the_last_window_lacks_is_refused_with_the_remedy(client):
    def loss(positions):
        return client.loss([list(range(2, 19))], window=16, steers=[sl.Steer("held", [1], positions=positions)])

    with pytest.raises(sl.SteerlineError, match="its last window; positions count in each window"):
        loss("5")
    assert loss("5:6")["tokens"].to_list() == [16, 16]
