"""`steerline tune`: its flags, its checks and what it prints. The search has tests of its own."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import steerline as sl
from steerline_data.errors import SteerlineError
from support.made_up_tuned import made_up_tuned


@pytest.fixture
def blind_judge():
    """An OpenAI-style server that finds the trait in no reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "0"}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"blind@http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_a_search_that_finds_nothing_prints_why_and_ends_well(steerline, server, blind_judge, tmp_path):
    questions = [f"Is {number} a lot?" for number in range(20)]
    (tmp_path / "trait.yaml").write_text(f"description: talks like a pirate\nquestions: {questions}")
    out = tmp_path / "out"
    flags = ["--server", server.address, "--judge", blind_judge, "--max-tokens", 4, "--method", "means"]
    done = steerline("tune", tmp_path / "trait.yaml", *flags, "--out", out)
    assert done.returncode == 0, done.stderr
    tuned = sl.Tuned.load(out)
    assert not tuned.works
    assert set(tuned.replies["question"]) <= set(questions)
    where = f"The picture is {out / 'tuned.png'}, and the replies are in {out / 'replies.md'}"
    assert done.stdout == f"{tuned}\n\n{where}\n"
    assert "Warning" not in done.stderr


def test_each_flag_reaches_the_search_and_each_stage_is_shown(run, server, monkeypatch, tmp_path):
    asked = {}

    def tune(_client, trait, progress, **keywords):
        asked.update(keywords, trait=trait)
        for stage, total in (("acting", 3), ("screening", 5)):
            progress(stage, 0, None)
            progress(stage, total, total)
        return made_up_tuned()

    monkeypatch.setattr(sl.Client, "tune", tune)
    flags = ["--method", "train", "--method", "means", "--seed", 7, "--max-tokens", 9, "--judge", server.address]
    flags += ["--portable", "--bos", "--template-option", "a=true"]
    printed = run("tune", "is gloomy", *flags, "--out", tmp_path / "a b")
    assert asked == {
        "trait": sl.Trait("is gloomy"),
        "judge": server.address,
        "methods": ("train", "means"),
        "out": tmp_path / "a b",
        "seed": 7,
        "max_tokens": 9,
        "portable": True,
        "template_options": {"a": True},
        "bos": True,
    }
    assert "acting: 3/3" in printed
    assert "screening: 5/5" in printed
    assert f"--tuned '{tmp_path / 'a b'}'\n" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pirat.yaml"], "cannot read the trait file"),
        ([" "], "described in a sentence"),
        (["few.yaml"], "different questions"),
        (["is gloomy", "--method", "mean"], "means and train"),
        (["is gloomy", "--max-tokens", 0], "max_tokens"),
        (["is gloomy", "--judge", "gpt"], "MODEL@URL"),
        (["is gloomy", "--out", "."], "holds something else"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(invoke, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "few.yaml").write_text("description: is gloomy\nquestions: [Why]")
    with pytest.raises(SteerlineError, match=message):
        invoke("tune", "--out", "out", "--model", tmp_path, *arguments)
    assert not (tmp_path / "out").exists()
