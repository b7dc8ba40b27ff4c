"""`steerline features`"""

import pytest

import steerline as sl
from support.sae_files import write_sae

TEXTS = ["the cat sat on the mat", "Is it so? \x1b]0;title\x07 [bold]Yes"]


@pytest.fixture(scope="module")
def sae_path(tmp_path_factory):
    return write_sae(tmp_path_factory.mktemp("sae"), width=64, features=24)


@pytest.fixture(scope="module")
def folder(client, sae_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    client.dump(TEXTS, folder, encode=sl.Sae.load(sae_path, "dumped"), positions="all")
    return folder


def test_the_command_prints_and_saves_what_the_sdk_does(run, client, folder, sae_path, tmp_path):
    first, second, *_ = client.features(folder)
    described = client.features(folder, [second, first], examples=1)
    described.save(tmp_path / "expected.html")
    page = tmp_path / "page.html"
    flags = ["--feature", second, "--feature", first, "--examples", 1, "--sae", f"mine={sae_path}", "--out", page]
    assert run("features", folder, *flags) == f"{described}\n\nWrote {page}\n"
    assert page.read_text() == (tmp_path / "expected.html").read_text()


def test_a_terminal_gets_colours_in_place_of_marks_and_no_control_from_the_text(run, folder, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLORTERM", "truecolor")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    printed = run("features", folder)
    assert "48;2;240;130;30m" in printed
    assert "█" not in printed
    assert "\x1b]" not in printed
    assert "\x07" not in printed
    monkeypatch.setenv("NO_COLOR", "1")
    assert "█" in run("features", folder)


def test_mistakes_are_refused_before_a_model_loads(invoke, folder, sae_path, tmp_path):
    other_path = write_sae(tmp_path, width=64, features=24, seed=1)
    for flags, message in [
        ([], "takes the dump's model; give --model /"),
        (["--model", tmp_path, "--out", "page.png"], r"ends in \.html"),
        (["--model", tmp_path, "--sae", f"mine={sae_path}", "--feature", 24], "out of range"),
        (["--model", tmp_path, "--sae", f"dumped={other_path}"], "not the one"),
    ]:
        with pytest.raises(sl.SteerlineError, match=message):
            invoke("features", folder, *flags)
