"""The manual's examples, page by page, with a small random model of 30 layers in place of the real ones."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from steerline_cli.main import app
from support import tiny
from support.serving import COMMAND, serve

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# These install, wait for a signal, or take minutes. Other tests run their like, and here they are parsed.
NOT_RUN = re.compile(
    r"(make|pip|git|cd|source|vllm|python (bench|examples)\S*|steerline (serve|study (run|analyze|compare)))(\s|$)"
)


def examples(page):
    """Each Python block and shell command, with whether it can run here. A comment before a block says why not."""
    for comment, language, code in re.findall(r"(<!--.*-->\n)?```(sh|python)\n((?s:.*?))```", page.read_text()):
        if language == "python":
            yield language, code, not comment
        else:
            for line in filter(None, code.replace("\\\n", "").splitlines()):
                yield language, line, not comment and not NOT_RUN.match(line)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    tiny.save("llama", folder := tmp_path_factory.mktemp("deep"), num_hidden_layers=30)
    with serve(folder, stderr=subprocess.DEVNULL) as server:
        yield server.address


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(run for *_, run in examples(page))], ids=lambda p: p.name
)
def test_a_pages_examples_run(page, address, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for language, code, run in examples(page):
        code = re.sub(r"--model \S+", "--server localhost:50051", code)
        code = re.sub(r"sl\.launch\(.*?\)", 'sl.connect("localhost:50051")', code)
        code = re.sub(r"(localhost|127\.0\.0\.1):50051", address, code)
        if run:
            command = [sys.executable, "-c", code] if language == "python" else shlex.split(code, comments=True)
            command[0] = {"steerline": COMMAND, "python": sys.executable}.get(command[0], command[0])
            result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert result.returncode == 0, (code, result.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for language, code, _ in examples(page):
        if language == "python":
            compile(code, page.name, "exec")
        elif code.startswith("steerline "):
            command, words = typer.main.get_command(app), shlex.split(code, comments=True)[1:]
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("steerline", words)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor
