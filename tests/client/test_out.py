"""`out=` in `score`, `sweep` and `capture`: the result is that of memory, and the folder is that of `dump_*`."""

import asyncio

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import steerline as sl
from support.interrupting import Interrupted, shard_times, stop_after

TEXTS = [f"the cat sat {number} times" for number in range(260)]  # two shards
CHOICES = ["1", "2"]
LABELS = {"number": range(len(TEXTS))}
STEERS = [sl.Steer("held", [1], alpha=0.01)]
ASKED = {
    "score": {"choices": CHOICES, "steers": STEERS},
    "sweep": {"choices": CHOICES, "vectors": ["held"], "alphas": [0.01], "layers": [2], "positions": "last"},
    "capture": {"layers": [1], "steers": STEERS},
}
DUMP_METHODS = {"score": "dump_scores", "sweep": "dump_sweep", "capture": "dump"}
each_method = pytest.mark.parametrize("method", ASKED)


def assert_same_rows(result, expected):
    """Compares two results of one type: frames, or `Results`."""
    assert type(result) is type(expected)
    if isinstance(result, sl.Results):
        result = result.scan().collect()
        expected = expected.scan().collect()
    assert_frame_equal(result, expected, abs_tol=1e-4)


@each_method
def test_an_interrupted_call_resumes_to_the_rows_of_memory_and_the_folder_of_its_dump(client, method, tmp_path):
    call = getattr(client, method)
    asked = ASKED[method] | {"labels": LABELS}
    out = tmp_path / "out"
    with pytest.raises(Interrupted):
        call(TEXTS, **asked, out=out, progress=stop_after(256))
    finished = shard_times(out)
    assert list(finished) == ["part-000000000000.parquet"]

    resumed = call(TEXTS, **asked, out=out)
    assert finished.items() < shard_times(out).items()
    assert_same_rows(resumed, call(TEXTS, **asked))

    dumped = getattr(client, DUMP_METHODS[method])(TEXTS, **asked, out=tmp_path / "dumped")
    assert_same_rows(sl.load(out), dumped)
    assert (out / "_manifest.json").read_bytes() == (tmp_path / "dumped/_manifest.json").read_bytes()
    assert shard_times(out).keys() == shard_times(tmp_path / "dumped").keys()


@each_method
def test_the_async_client_takes_out_too(server, client, method, tmp_path):
    async def call():
        async with sl.AsyncClient(server.address) as model:
            return await getattr(model, method)(TEXTS[:3], **ASKED[method], out=tmp_path)

    assert_same_rows(asyncio.run(call()), getattr(client, method)(TEXTS[:3], **ASKED[method]))
    assert sl.load(tmp_path).manifest.complete


@each_method
def test_a_list_is_checked_whole_first_and_a_long_row_can_be_skipped_with_or_without_out(client, method, tmp_path):
    call = getattr(client, method)
    too_long = "~" * 2000
    with pytest.raises(sl.SteerlineError, match=r"id '260'.*--skip-too-long"):
        call([*TEXTS, too_long], **ASKED[method], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()

    expected = call(TEXTS[:2], **ASKED[method])
    for out in (None, tmp_path / "out"):
        with pytest.warns(match="id '2'; skipping"):
            assert_same_rows(call([*TEXTS[:2], too_long], **ASKED[method], out=out, skip_too_long=True), expected)


def test_a_long_frame_streams_to_the_rows_of_a_list_and_progress_ends_at_its_total(client, monkeypatch, tmp_path):
    monkeypatch.setattr("steerline.runner.corpus.BLOCK_ROWS", 256)
    reports = []
    frame = pl.DataFrame({"text": TEXTS})
    streamed = client.score(frame, CHOICES, out=tmp_path, progress=lambda *report: reports.append(report))
    assert sl.load(tmp_path).manifest.streamed
    assert (reports[0], reports[-1]) == ((0, None), (260, 260))
    assert_same_rows(streamed, client.score(TEXTS, CHOICES))

    (tmp_path / "part-000000000256.parquet").unlink()
    assert_same_rows(client.score(TEXTS, CHOICES, out=tmp_path), streamed)  # a list finishes what a frame began


def test_a_capture_into_a_folder_has_its_scores_if_they_have_a_folder_too(client, tmp_path):
    asked = {"prompts": TEXTS[:3], "layers": [1], "choices": CHOICES}
    with pytest.raises(sl.SteerlineError, match="choices need scores_out"):
        client.capture(**asked, out=tmp_path / "states")
    with pytest.raises(sl.SteerlineError, match="scores_out goes with out"):
        client.capture(**asked, scores_out=tmp_path / "scores")
    stored = client.capture(**asked, out=tmp_path / "states", scores_out=tmp_path / "scores")
    in_memory = client.capture(**asked)
    assert_same_rows(stored, in_memory)
    assert_same_rows(stored.scores, in_memory.scores)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
def test_a_progress_callback_may_end_the_job_and_the_client_goes_on(interruption, client, tmp_path):
    def interrupt(done, total):
        if done:
            raise interruption

    with pytest.raises(interruption):
        client.score(["the cat", "the dog"], ["1", "2"], out=tmp_path, progress=interrupt)
    assert len(client.score(["the cat", "the dog"], ["1", "2"], out=tmp_path)) == 2


def test_skipping_is_not_offered_as_a_remedy_where_it_would_leave_no_prompt(client):
    with pytest.raises(sl.SteerlineError, match="skipping them would leave none"):
        client.score(["cat " * 2000], ["1", "2"], skip_too_long=True)
