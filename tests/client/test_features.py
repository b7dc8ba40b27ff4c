"""`features`: its figures and contexts against a plain reading of the whole dump, and what it refuses."""

import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
import torch

import steerline as sl
from steerline_data import schemas
from steerline_data.features.contexts import context_of
from steerline_data.features.peaks import Peak
from steerline_data.store.shards import write_shard
from support.forked import forked_client
from support.random_saes import FEATURES, random_sae
from support.reference import encoded
from support.sae_files import write_sae

LAYER = 1
WIDTH = 64
SAE = random_sae("resid_post", LAYER, WIDTH, kind=1, name="described")
TEXTS = ["the cat sat on the mat", "Is it so? Yes, the dog ran in the park. " * 8, "Answer: 12 rating"]
HOSTILE = "<script>alert(1)</script>\x1b]0;b\x07\n[b]&amp;"
SHOWN = r"<script>alert(1)</script>\x1b]0;b\x07\n[b]&amp;"


@pytest.fixture(scope="module")
def dump(client):
    return client.capture(TEXTS, encode=SAE, positions="all")


def made_up(dump, texts, chunk=None):
    """Returns a dump in memory. Each text maps a position to its token's id and its {feature: activation}."""
    rows = [
        {"row": row, "id": f"text {row}", "layer": LAYER, "site": "resid_post", "position": position}
        | {"token_id": token_id, "features": list(active), "activations": list(active.values())}
        for row, text in enumerate(texts)
        for position, (token_id, active) in text.items()
    ]
    table = pa.Table.from_pylist(rows, schemas.FEATURES)
    return sl.Results(dump.manifest, pa.Table.from_batches(table.to_batches(chunk)))


def random_texts(rng):
    """Returns texts with gaps, many ties, and so few kinds of token that phrases repeat. Feature 0 is dense."""
    texts = []
    for length in rng.choice([1, 3, 6, 30, 150], size=40):
        text = {}
        for position in np.flatnonzero(rng.random(length) > 0.03).tolist():
            features = [feature for feature, share in enumerate([0.9, 0.2, 0.02]) if rng.random() < share]
            token_id = 5 if rng.random() < 0.9 else 6
            text[position] = (token_id, {feature: float(rng.integers(1, 40)) for feature in features})
        texts.append(text)
    return texts


def plain_peaks(texts, feature):
    """Returns each peak in the dump's order, as its row, position, activation, context's positions and phrase."""
    peaks = []
    for row, text in enumerate(texts):
        heights = {position: active.get(feature, 0) for position, (_, active) in text.items() if position > 0}
        for position, height in heights.items():
            near = [other for other in heights if abs(other - position) <= 20]
            if not height or max(near, key=heights.get) != position:
                continue
            first = last = position
            while first - 1 in text and position - first < 15:
                first -= 1
            while last + 1 in text and last - position < 5:
                last += 1
            phrase = tuple(text[other][0] for other in range(first, position + 1))[-8:]
            context = range(first, last + 1)
            peaks.append({"row": row, "position": position, "height": height, "context": context, "phrase": phrase})
    return peaks


def first_of_each_phrase(peaks):
    by_phrase = {}
    for peak in peaks:
        by_phrase.setdefault(peak["phrase"], peak)
    return list(by_phrase.values())


@pytest.mark.parametrize("chunk", [None, 7, 100])
def test_figures_and_contexts_are_those_of_a_plain_reading_however_the_rows_are_grouped(client, dump, chunk):
    texts = random_texts(np.random.default_rng(chunk or 0))
    described = client.features(made_up(dump, texts, chunk), [2, 0, 1], examples=6)
    assert list(described) == [2, 0, 1]
    for number, feature in described.items():
        heights = [active.get(number, 0) for text in texts for position, (_, active) in text.items() if position > 0]
        assert (feature.active, feature.max) == (np.count_nonzero(heights), max(heights))
        assert (feature.share, feature.mean) == pytest.approx((feature.active / len(heights), np.mean(heights)))

        peaks = plain_peaks(texts, number)
        strongest = first_of_each_phrase(sorted(peaks, key=lambda peak: -peak["height"]))[:6]
        shown = [peak["phrase"] for peak in strongest]
        others = [peak for peak in peaks if 0.25 <= peak["height"] / max(heights) <= 0.75]
        others = [peak for peak in others if peak["phrase"] not in shown]
        nearest = first_of_each_phrase(sorted(others, key=lambda peak: abs(peak["height"] - max(heights) / 2)))[:3]
        middling = sorted(nearest, key=lambda peak: -peak["height"])
        for context, peak in zip([*feature.strongest, *feature.middling], [*strongest, *middling], strict=True):
            assert (context.row, context.position, context.activation) == (
                peak["row"],
                peak["position"],
                peak["height"],
            )
            assert (context.id, context.start) == (f"text {peak['row']}", peak["context"].start)
            text = texts[context.row]
            expected = [text[position][1].get(number, 0) if position else None for position in peak["context"]]
            assert [piece.activation for piece in context.pieces] == expected
    assert described[1].middling


def test_a_folder_s_contexts_have_the_texts_and_the_reference_s_activations(client, reference, tmp_path):
    texts = [TEXTS[0]] * 256 + TEXTS[1:]  # two shards
    folder = client.dump(texts, tmp_path, encode=SAE, positions="all")
    described = client.features(tmp_path)
    summary = folder.summary().head(10)
    assert list(described) == summary["feature"].to_list()
    for column in ("mean", "max", "share"):
        np.testing.assert_allclose(described.summary()[column], summary[column], rtol=1e-4)

    activations = {text: [encoded(SAE, state)[0] for state in reference.states(text)[LAYER]] for text in TEXTS}
    for number, feature in described.items():
        assert sum(context.row < 256 for context in feature.strongest) <= 1
        for context in feature.strongest:
            text = texts[context.row]
            ids = reference.encode(text)[context.start : context.start + len(context.pieces)]
            assert context.text == reference.tokenizer.decode(ids)
            for position, piece in enumerate(context.pieces, context.start):
                assert piece.is_peak == (position == context.position)
                if position:
                    assert piece.activation == pytest.approx(activations[text][position][number], abs=1e-3)

    (tmp_path / "part-000000000256.parquet").unlink()
    with pytest.raises(sl.SteerlineError, match="is incomplete"):
        client.features(tmp_path)
    assert "unfinished" in str(client.features(sl.load(tmp_path, partial=True)))


def test_the_promoted_tokens_are_those_of_the_decoder_row_under_the_model_s_head(client, reference, dump):
    renamed = sl.Sae(SAE.weights, SAE.settings, "under another name")
    row = torch.tensor(SAE.weights["w_dec"][3])
    with torch.no_grad():
        logits = reference.model.lm_head(reference.model.model.norm(row / row.norm() * WIDTH**0.5))
    expected = tuple(reference.tokenizer.decode([token]) for token in logits.topk(10).indices)
    for sae in (None, SAE, renamed):  # the server still has the one that the capture uploaded
        assert client.features(dump, [3], sae=sae)[3].promotes == expected


def test_only_the_dump_s_own_sae_gives_promoted_tokens(client, tiny_model, tmp_path):
    path = write_sae(tmp_path, WIDTH, FEATURES)
    held = sl.Sae.load(path, "mine")
    other = random_sae(held.site, held.layer, WIDTH, name="mine")
    unrelated = sl.Vectors({"unrelated": np.ones((4, WIDTH))})
    of_held = client.capture(TEXTS, encode=held, positions="all", vectors=unrelated)
    of_other = client.capture(TEXTS, encode=other, positions="all")
    moved = shutil.copytree(tiny_model(), tmp_path / "moved")
    with forked_client(moved, "--sae", f"mine={path}") as holder:
        assert holder.features(of_held, [3])[3].promotes == client.features(of_held, [3], sae=held)[3].promotes
        with pytest.raises(sl.SteerlineError, match="feature 9999 is out of range"):
            holder.features(of_held, [9999])
        assert "may be one that the SAE lacks" in str(holder.features(of_other, [9999]))
        without = holder.features(of_other, [3])
    assert without[3].promotes is None
    assert "takes the dump's SAE, 'mine'" in str(without)
    with pytest.raises(sl.SteerlineError, match="not the one that the dump was made with, 'mine'"):
        client.features(of_other, [3], sae=held)


def test_features_that_are_no_direction_of_the_stream_have_contexts_and_no_tokens(client):
    of_heads = client.capture(TEXTS, encode=random_sae("heads", LAYER, WIDTH), positions="all")
    described = client.features(of_heads)
    assert all(feature.strongest and feature.promotes is None for feature in described.values())
    assert "no direction of the residual stream" in str(described)
    with pytest.raises(sl.SteerlineError, match="out of range"):
        client.features(of_heads, [FEATURES])


def test_a_dead_feature_and_one_that_is_active_only_at_position_0_are_never_active(client, dump):
    results = made_up(dump, [{0: (5, {1: 900.0}), 1: (6, {0: 2.0})}])
    assert list(client.features(results)) == [0]
    described = client.features(results, [1, 7])
    assert str(described).count("Never active") == 2
    assert all(feature.promotes and not feature.strongest for feature in described.values())
    with pytest.raises(sl.SteerlineError, match="no feature is active"):
        client.features(made_up(dump, [{0: (5, {1: 900.0}), 1: (6, {})}]))


def test_a_dump_of_some_positions_or_in_windows_shows_what_it_holds(client):
    some = client.features(client.capture(TEXTS[1:2], encode=SAE, positions="3:7"))
    assert {(context.start, len(context.pieces)) for one in some.values() for context in one.strongest} == {(3, 4)}
    assert "only the positions '3:7'" in str(some)
    in_windows = client.features(client.capture(TEXTS[1:2], encode=SAE, positions="all", window=8))
    assert max(len(context.pieces) for one in in_windows.values() for context in one.strongest) == 21


def test_a_dump_of_format_2_has_contexts_and_no_promoted_tokens(client, dump, tmp_path):
    manifest = dump.manifest.model_copy(update={"format_version": 2, "vectors_hash": "0" * 64})
    with write_shard(tmp_path, range(len(TEXTS)), manifest) as writer:
        writer.write(dump.row_groups()[0].read(None).drop_columns(["squared_error", "squared_deviation"]))
    (tmp_path / "_manifest.json").write_text(json.dumps(manifest.model_dump()))
    described = client.features(tmp_path, sae=SAE)
    assert all(feature.strongest and feature.promotes is None for feature in described.values())
    assert "format 2" in str(described)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": "all"}, "holds no SAE's features"),
        ({"encode": SAE, "pool": "mean"}, "each text's mean"),
        ({"encode": SAE}, "only lone tokens, at the positions 'last'"),
    ],
)
def test_a_dump_without_contexts_is_refused_with_the_remedy(client, options, message):
    with pytest.raises(sl.SteerlineError, match=f"{message}.*--positions all"):
        client.features(client.capture(TEXTS, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": [FEATURES]}, "feature 24 is out of range; those of 'described' are 0-23"),
        ({"features": [FEATURES], "sae": SAE}, "feature 24 is out of range"),
        ({"features": [-1]}, "whole number counted from 0"),
        ({"features": 3}, "must be a list"),
        ({"features": []}, "lists none"),
        ({"examples": 0}, "examples must be"),
        ({"sae": "described"}, "sae must be an Sae"),
    ],
)
def test_wrong_arguments_are_refused(client, dump, options, message):
    with pytest.raises(sl.SteerlineError, match=message):
        client.features(dump, **options)


@pytest.mark.parametrize(
    ("changed", "message"),
    [({"model": "a/b", "revision": "1"}, "made on a/b, and its tokens"), ({"revision": "1"}, "at revision 1, and")],
)
def test_another_model_is_refused(client, dump, changed, message):
    elsewhere = sl.Results(dump.manifest.model_copy(update=changed), dump.row_groups()[0].read(None))
    with pytest.raises(sl.SteerlineError, match=message):
        client.features(elsewhere)


def test_tokens_that_share_a_character_are_one_piece_and_a_cut_character_is_left_out():
    tokens = [b"\x9c", b"\xac", b"a", b" \xe6", b"\x97", b"\xa5", b"b", b"\xf0\x9f"]
    peak = Peak(0, "0", position=14, start=10, token_ids=list(range(8)), activations=[1, 1, 0, 2, 9, 3, 4, 1])
    context = context_of(peak, dict(enumerate(tokens)))
    pieces = [(piece.text, piece.activation, piece.is_peak) for piece in context.pieces]
    assert pieces == [("a", 0, False), (" 日", 9, True), ("b", 4, False)]
    assert context.start == 12


def test_characters_that_take_several_tokens_are_shown_whole(client):
    described = client.features(client.capture(["é 日"], encode=SAE, positions="all"))
    for feature in described.values():
        [context] = feature.strongest
        assert [piece.text for piece in context.pieces[1:]] == ["é", " ", "日"]


class Page(HTMLParser):
    """A page's tags, and the text of its contexts."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.contexts = []
        self._in_context = False
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "td":
            self._in_context = ("class", "context") in attributes
            if self._in_context:
                self.contexts.append("")

    def handle_endtag(self, tag):
        if tag == "td":
            self._in_context = False

    def handle_data(self, data):
        if self._in_context:
            self.contexts[-1] += data


def test_users_text_stays_text_in_the_page_and_in_print(client, dump, tmp_path, reference):
    ids = reference.encode("<i>\x1b\n&lt;", special=False)
    text = {position: (token_id, {0: 1.0}) for position, token_id in enumerate(ids)}
    text[len(ids) - 1] = (ids[-1], {0: 2.0})
    table = made_up(dump, [text]).row_groups()[0].read(None)
    table = table.set_column(1, "id", pa.repeat(HOSTILE, len(table)))
    described = client.features(sl.Results(dump.manifest, table))
    described.save(tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert page.contexts == [r"<i>\x1b\n&lt;"]
    assert page.tags.isdisjoint({"script", "i", "link", "img"})
    assert "\x1b" not in (tmp_path / "page.html").read_text()
    assert str(described).endswith(rf"2  <i▒>▒\x1b▒\n▒&▒l▒t▒[;]█  (id {SHOWN})")
    with pytest.raises(sl.SteerlineError, match=r"ends in \.html"):
        described.save(tmp_path / "page.png")
