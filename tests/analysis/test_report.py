"""The files of a run's findings, with a user's text at its most awkward."""

import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import polars as pl
import pytest

from steerline_analysis import analyze
from steerline_analysis.report.comparison import compare_runs
from steerline_analysis.study.data import load_study
from steerline_analysis.summary_fields import StudySummary
from steerline_data.errors import SteerlineError
from steerline_data.vectors import Vectors
from support.declared_keys import assert_has_declared_keys
from support.planted import MATCHED, World, read_rows, run_on_disk, write_rows, write_study

AWKWARD = r"""<script>alert("x")<script> {{ 7 * 7 }} {low} $\nonsense{$ & --> é"""


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.addresses = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One factor and no placebo: the smallest design that a study may have."""
    folder = tmp_path_factory.mktemp("report")
    study = write_study(folder, families=20, factors=("spark",), placebos=(), title=AWKWARD)
    families = [row | {"scene": row["scene"] + AWKWARD} for row in read_rows(folder / "families.csv")]
    write_rows(folder / "families.csv", families)
    backwards = {"id": "odd", "positive": f"spark=0 {AWKWARD}", "negative": "spark=1 odd"}
    write_rows(folder / "spark.csv", [*read_rows(folder / "spark.csv"), backwards])
    run_on_disk(World(name=AWKWARD), load_study(study), folder / "run")
    assert analyze(folder / "run") == json.loads((folder / "run/summary.json").read_bytes())
    return folder / "run"


def test_the_folder_has_the_documented_tables_and_directions(run):
    promised = {
        "pairs": ["concept", "pair", "kept", "fold"],
        "accuracy": ["concept", "layer", "accuracy", "accuracy_kept"],
        "regression": ["layer", "term", "beta", "p", "r2", "r_truth"],
        "steering": ["concept", "layer", "intervention", "delta", "delta_pct", "n", "kl"],
        "specificity": ["concept", "layer", "intervention", "question", "kind", "delta", "low", "high"],
        "manipulation": ["measure", "factor", "r", "low", "high", "passes"],
        "readouts": ["measure", "readout", "layer", "factor", "r", "low", "high", "passes"],
        "design": ["measure", "term", "effect", "low", "high", "weight", "weight_low", "weight_high"],
        "interchange": ["concept", "factor", "layer", "question", "kind", "share", "low", "high"],
        "lens": ["vector", "layer", "promotes", "demotes"],
    }
    for name, columns in promised.items():
        table = pl.read_parquet(run / f"tables/{name}.parquet", columns=columns)
        assert not any(column.has_nulls() for column in table)
    directions = Vectors.load(run / "directions.safetensors")
    assert set(directions) == {"fire", "spark", "spark.pure", "fire.story", "spark.story", *MATCHED}
    ids = pl.read_parquet(run / "activations/spark/*.parquet")["id"].unique(maintain_order=True)
    assert ids[:2].to_list() == ["p0:pos", "p0:neg"]


def test_the_summary_has_exactly_the_keys_that_its_type_declares(run):
    assert_has_declared_keys(json.loads((run / "summary.json").read_bytes()), StudySummary)


def test_claims_that_need_a_placebo_or_a_theory_do_not_apply_without_one(run):
    claims = json.loads((run / "summary.json").read_bytes())["claims"]
    assert [claim["number"] for claim in claims if claim["verdict"] == "not applicable"] == [4, 6, 8, 11]


def test_the_report_is_self_contained_and_a_users_text_stays_text(run):
    page = ParsedPage(run / "report.html")
    assert "script" not in page.tags
    assert all(address.startswith("data:image/svg+xml") for address in page.addresses)
    assert len(page.addresses) == len(list(run.glob("figures/*.svg"))) == len(list(run.glob("figures/*.png"))) == 17
    assert f"spark=0 {AWKWARD}" in page.text  # the dropped pair
    assert f"{AWKWARD} spark=1" in page.text  # an example vignette


def test_the_report_opens_with_its_headline_and_states_each_claim_beside_a_picture(run):
    html = (run / "report.html").read_text(encoding="utf-8")
    text = ParsedPage(run / "report.html").text
    summary = json.loads((run / "summary.json").read_bytes())
    places = [text.index(part) for part in (*summary["headline"], "Verdicts", "How to read", "Manipulation checks")]
    assert places == sorted(places)
    assert "It holds that pushing on spark steers fire itself, and not just any rating." in text
    sections = html.split("<h3>")
    for claim in summary["claims"]:
        [section] = [section for section in sections if section.startswith(f"{claim['number']}. ")]
        assert claim["conclusion"] in text
        assert "<img" in section or claim["verdict"] == "not applicable"


def test_a_comparison_draws_any_models_name_and_says_when_more_than_the_model_differs(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    summary = json.loads((other / "summary.json").read_bytes())
    summary["model"] |= {"name": "deeper", "layers": 6}
    summary["settings"]["filter"] = "strict"
    (other / "summary.json").write_text(json.dumps(summary))
    runs, cautions = compare_runs([run, other], tmp_path / "out")
    assert list(runs) == [AWKWARD, "deeper"]
    assert cautions == ["The runs differ in their settings, and not in the model alone."]
    page = ParsedPage(tmp_path / "out/comparison.html")
    assert "script" not in page.tags
    assert AWKWARD in page.text
    drawn = [ElementTree.parse(path) for path in tmp_path.glob("out/figures/*.svg")]
    assert len(drawn) == 3

    for change, message in (
        ({"factors": ["other"]}, "different concepts"),
        ({"format_version": 4}, "format version 4"),
    ):
        (other / "summary.json").write_text(json.dumps(summary | change))
        with pytest.raises(SteerlineError, match=message):
            compare_runs([run, other], tmp_path / "out")
