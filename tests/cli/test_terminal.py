"""Users' text stays text wherever a command shows it."""

import re
import shutil
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

import steerline as sl
from steerline_analysis.report.comparison import compare_runs
from steerline_cli import main

# It sets the window's title, clears the screen and returns to the start of the line. Only colours would be stripped
# from output that is no terminal.
HOSTILE = "a\x1b]0;b\x07\x9b2J\rc"
SHOWN = r"a\x1b]0;b\x07\x9b2J\rc"
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
RUN = Path(__file__).parents[1] / "fixtures/releases/16145fc/studies/finished-run"


def assert_text(output, times):
    """Asserts that the output has no control character, and shows the hostile text escaped so many times."""
    assert not CONTROL.search(output)
    assert output.count(SHOWN) == times, output


def test_names_metadata_paths_and_errors_are_shown_escaped(steerline, tmp_path):
    original = tmp_path / "v.safetensors"
    converted = tmp_path / f"{HOSTILE}.safetensors"
    sl.Vectors({HOSTILE: np.ones((2, 4))}, {HOSTILE: HOSTILE}).save(original)
    assert_text(steerline("vectors", "show", original).stdout, 3)
    assert_text(steerline("vectors", "convert", original, converted).stdout, 2)
    assert_text(steerline("vectors", "show", tmp_path / HOSTILE).stderr, 1)


def test_a_warning_and_the_path_of_the_output_are_shown_escaped(steerline, server, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(warnings, "formatwarning", warnings.formatwarning)
        patch.setattr("sys.argv", ["steerline", "--help"])
        with pytest.raises(SystemExit):
            main.main()
        assert_text(warnings.formatwarning(UserWarning(HOSTILE), UserWarning, "", 0), 1)
    (tmp_path / "p.txt").write_text("the cat sat")
    dumped = steerline("dump", tmp_path / "p.txt", "--server", server.address, "--out", tmp_path / HOSTILE)
    assert_text(dumped.stdout, 1)


def test_a_study_s_title_and_folder_are_text_in_the_terminal_the_pages_and_the_figures(steerline, tmp_path):
    run = shutil.copytree(RUN, tmp_path / HOSTILE)
    spec = yaml.safe_load((run / "study.yaml").read_text())
    (run / "study.yaml").write_text(yaml.safe_dump(spec | {"title": HOSTILE}))
    assert_text(steerline("study", "analyze", run).stdout, 2)
    assert_text((run / "report.html").read_bytes().decode(), 2)

    _, cautions = compare_runs([run, RUN], tmp_path / "both")
    [caution] = cautions  # the runs do not differ, though the release wrote one of the two summaries
    assert "without manipulation checks" in caution
    assert_text((tmp_path / "both/comparison.html").read_bytes().decode(), 4)
    figures = list(tmp_path.glob("both/figures/*.svg"))
    assert figures
    for figure in figures:
        ElementTree.parse(figure)
        assert SHOWN in figure.read_text()
