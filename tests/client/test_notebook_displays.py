"""What a notebook shows of each result, and that a `Generation` is still a generator."""

import gc
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

import steerline as sl
from steerline_data.display import see_through_shade
from steerline_data.overviews import of_results
from steerline_data.store import results
from support.made_up_tuned import made_up_tuned

MARKUP = '<script>"$x$"</script>'
TEXTS = [[0, *np.random.default_rng(row).integers(2, 300, 5).tolist()] for row in range(6)]
OUR_TAGS = {"div", "span", "table", "thead", "tbody", "tr", "th", "td", "img", "details", "summary"}
GREEDY = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}


class Displayed(HTMLParser):
    """A value's HTML as a browser reads it. It must have only our tags, and nothing from another host."""

    def __init__(self, value):
        super().__init__()
        self.text = ""
        self.elements = []
        self.feed(value._repr_html_())
        assert {tag for tag, _ in self.elements} <= OUR_TAGS
        assert all(image["src"].startswith("data:image/png;base64,iVBOR") for image in self.all("img"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


@pytest.mark.filterwarnings("ignore::steerline.ChanceWarning")
def test_each_result_shows_its_table_and_picture_with_users_text_as_text(client):
    vectors = sl.Vectors({MARKUP: np.ones((4, 64))})
    sources = [ids[::-1] for ids in TEXTS]
    chats = [[{"role": "user", "content": pet}, {"role": "assistant", "content": "sat"}] for pet in ("cat", "dog")]
    tuned = replace(made_up_tuned(), trait=sl.Trait(MARKUP))
    for value, said, pictures in [
        (vectors, MARKUP, 0),
        (sl.overview(vectors), MARKUP, 1),
        (tuned, MARKUP, 1),
        (client.capture(TEXTS, project=[MARKUP], vectors=vectors), MARKUP, 1),
        (client.extract(TEXTS, sources), "Held-out scores", 1),
        (client.train(chats, steps=2), "The loss at that step", 1),
        (client.circuit(TEXTS, sources, ["1", "2"], method="gradient", sizes=[5]), "The first 12 of", 1),
    ]:
        displayed = Displayed(value)
        assert said in displayed.text
        assert displayed.all("table")
        assert len(displayed.all("img")) == pictures, displayed.text


def test_large_results_show_their_first_rows_and_read_no_others(client, tmp_path, monkeypatch):
    client.capture([[5, 6]] * 300, layers=[1], out=tmp_path)  # two shards
    dump = sl.load(tmp_path)
    opened = []
    open_shard = results.open_shard
    monkeypatch.setattr(results, "open_shard", lambda path, manifest: opened.append(path) or open_shard(path, manifest))
    monkeypatch.setattr(of_results, "_MOST_DISPLAYED_BYTES", 100)
    displayed = Displayed(dump)
    assert "A dump of 300 prompts" in displayed.text
    assert "… of 64]" in displayed.text
    assert len(displayed.all("tr")) == 1 + 5
    assert opened == [min(tmp_path.glob("part-*"))]


def test_a_display_says_what_is_lacking_and_does_not_raise(client, tmp_path):
    client.loss([[5]], out=tmp_path / "loss")  # which has no token to predict
    without_summary = sl.load(tmp_path / "loss")
    assert "They have no summary" in Displayed(without_summary).text
    next(tmp_path.glob("loss/part-*")).unlink()
    assert "cannot be displayed" in Displayed(without_summary).text
    claims = [{"number": 1, "claim": MARKUP, "verdict": "supported"}]
    summary = {
        "format_version": 3,
        "title": "T",
        "model": {"name": "m"},
        "claims": claims,
        "findings": {"cautions": []},
    }
    study = Displayed(sl.StudyRun(tmp_path, tmp_path / "report.html", summary, []))
    assert MARKUP in study.text
    assert "There is no picture" in study.text
    failed = client.generate("a", steers=[sl.Steer("absent", [1])])
    assert "The generation failed" in Displayed(failed).text
    assert "absent" in Displayed(failed).text


def test_a_generation_is_lazy_remembers_its_tokens_and_ends_when_displayed(client):
    generation = client.generate(TEXTS[0], monitors=[sl.Monitor("held", 1)], logprobs=0, **GREEDY)
    assert generation.tokens == []
    first = next(generation)
    assert generation.tokens == [first]
    displayed = Displayed(generation)
    assert generation.text == client.complete([TEXTS[0]], **GREEDY)["text"].item()
    assert list(generation) == []

    pieces = [span for span in displayed.all("span") if "title" in span]
    readings = np.array([token.readings[0] for token in generation.tokens])
    shares = (readings - readings.min()) / np.ptp(readings)
    for piece, token, share in zip(pieces, generation.tokens, shares, strict=True):
        assert piece["style"].endswith(see_through_shade(share))
        assert f"logprob {token.logprob:.4g}, held at layer 1: {token.readings[0]:.4g}" in piece["title"]


def test_a_list_of_tokens_is_there_at_once_with_each_samples_text():
    tokens = [sl.Token(1, MARKUP), sl.Token(2, "b", sample=1), sl.Token(3, "\x1b", readings=[float("nan")])]
    generation = sl.Generation(tokens)
    assert generation.texts == [f"{MARKUP}\x1b", "b"]
    assert list(generation) == generation.tokens == tokens
    assert rf"{MARKUP}\x1b" in Displayed(generation).text
    assert MARKUP in Displayed(tokens[0]).text
    with pytest.raises(sl.SteerlineError, match="not of str"):
        sl.Generation("text")


@pytest.mark.parametrize("how", ["close", "drop", "close what yields from it"])
def test_a_generation_that_is_closed_or_dropped_closes_its_stream(how):
    closed = []

    def stream():
        try:
            yield from [sl.Token(1), sl.Token(2)]
        finally:
            closed.append(True)

    def outer(inner):
        yield from inner

    generation = sl.Generation(stream())
    reader = outer(generation) if how.endswith("from it") else generation
    assert next(reader) == sl.Token(1)
    gc.disable()  # a cycle would keep the server generating until the next collection
    try:
        if how == "drop":
            del generation, reader
        else:
            reader.close()
        assert closed
    finally:
        gc.enable()
