"""The manual's examples, page by page, with a small random model of 30 layers in place of the real ones."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import typer.main

from steerline_cli.main import app
from support import tiny
from support.serving import COMMAND, serve

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# These install, wait for a signal, or take minutes. Other tests run their like, and here they are parsed.
NOT_RUN = re.compile(
    r"(make|pip|git|cd|source|vllm|python (bench|examples)\S*"
    r"|steerline (serve|play|study (run|analyze|compare)))(\s|$)"
)
CODE_BLOCK = re.compile(r"(?P<comment><!--.*-->\n)?```(?P<language>sh|python)\n(?P<code>(?s:.*?))```")
LOCAL_LINK = re.compile(r"\]\((?!https?:)(?P<target>[^)#]*)#?(?P<anchor>[^)]*)\)")


class Example(NamedTuple):
    language: str  # "python" for a whole block, or "sh" for one command
    code: str
    runs_here: bool


def examples(page):
    """Yields each Python block and shell command. A comment before a block says why it cannot run here."""
    for block in CODE_BLOCK.finditer(page.read_text()):
        can_run = block["comment"] is None
        if block["language"] == "python":
            yield Example("python", block["code"], can_run)
        else:
            for line in block["code"].replace("\\\n", "").splitlines():
                if line:
                    yield Example("sh", line, can_run and not NOT_RUN.match(line))


def runnable_examples(page):
    return [example for example in examples(page) if example.runs_here]


def command_for(example, address):
    """Returns the command that runs an example against the server at `address`, in place of any model or server."""
    code = re.sub(r"--model \S+", f"--server {address}", example.code)
    code = re.sub(r"sl\.launch\(.*?\)", f'sl.connect("{address}")', code)
    code = re.sub(r"(localhost|127\.0\.0\.1):50051\b", address, code)
    if example.language == "python":
        return [sys.executable, "-c", code]
    program, *arguments = shlex.split(code, comments=True)
    ours = {"steerline": COMMAND, "python": sys.executable}
    return [ours.get(program, program), *arguments]


def parse_command(line):
    """Raises unless the `steerline` command takes this line's subcommands and flags."""
    _, *words = shlex.split(line, comments=True)
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context("steerline", words)


def anchors(page):
    """Returns the anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    tiny.save("llama", folder, num_hidden_layers=30)
    with serve(folder, stderr=subprocess.DEVNULL) as server:
        yield server.address


@pytest.mark.parametrize("page", [page for page in PAGES if runnable_examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, address, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for example in runnable_examples(page):
        command = command_for(example, address)
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, (command, result.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for example in examples(page):
        if example.language == "python":
            compile(example.code, page.name, "exec")
        elif example.code.startswith("steerline "):
            parse_command(example.code)
    for link in LOCAL_LINK.finditer(page.read_text()):
        linked = page.parent / link["target"] if link["target"] else page
        assert linked.exists(), link["target"]
        if link["anchor"]:
            assert link["anchor"] in anchors(linked)
