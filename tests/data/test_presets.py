"""A file of cases that has monitors: a server's presets take them, and nothing else passes over them."""

import json

import polars as pl
import pytest

import steerline as sl
from steerline_data.cases import Preset
from steerline_data.readers.cases import read_presets

STEER = {"vector": "a", "layers": [1]}
MONITORS = [{"vector": "a", "layer": 1, "above": 3.5}, {"sae": "s", "feature": 0, "below": 1.5}]
ROWS = [
    {"case": "steered", "steers": [STEER]},
    {"case": "watched", "monitors": MONITORS},
    {"case": "both", "steers": [STEER], "monitors": MONITORS[:1]},
]


def write_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_presets_have_their_monitors_in_json_parquet_and_csv(tmp_path):
    write_lines(tmp_path / "p.jsonl", ROWS)
    pl.read_ndjson(tmp_path / "p.jsonl").write_parquet(tmp_path / "p.parquet")
    as_text = [{name: cell if name == "case" else json.dumps(cell) for name, cell in row.items()} for row in ROWS]
    pl.DataFrame(as_text).write_csv(tmp_path / "p.csv")
    steers = [sl.Steer(**STEER)]
    monitors = [sl.Monitor(**monitor) for monitor in MONITORS]
    expected = {"steered": Preset(steers, []), "watched": Preset([], monitors), "both": Preset(steers, monitors[:1])}
    for name in ("p.jsonl", "p.parquet", "p.csv"):
        assert read_presets(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"steers": [], "monitor": MONITORS[0]}, 'a preset has "monitors", which is a list'),
        ({"steers": [], "moniters": MONITORS}, "has a column 'moniters'"),
        ({"monitors": MONITORS[0]}, "line 1: monitors must be a list of monitors"),
        ({"monitors": [MONITORS[0] | {"abve": 1}]}, "line 1: monitor 0: a monitor has no field 'abve'"),
        ({"monitors": [{"vector": "a"}]}, "line 1: monitor 0: a layer is a whole number"),
        ({"monitors": [MONITORS[0] | {"above": None}]}, "line 1: monitor 0: its threshold is null"),
        ({"monitors": []}, "line 1: steers must be a list"),
    ],
)
def test_a_mistake_in_a_presets_monitors_is_refused(tmp_path, fields, cause):
    with pytest.raises(sl.SteerlineError, match=cause):
        read_presets(write_lines(tmp_path / "p.jsonl", [{"case": "a", **fields}]))


def test_cases_that_have_monitors_are_refused_where_nothing_would_run_them(tmp_path):
    with pytest.raises(sl.SteerlineError, match=r"case 'watched' has monitors, .* --monitor or monitors="):
        sl.read_cases(write_lines(tmp_path / "p.jsonl", ROWS))
    assert sl.read_cases(write_lines(tmp_path / "p.jsonl", [ROWS[0] | {"monitors": []}])) == {
        "steered": [sl.Steer(**STEER)]
    }
