"""Debian's Chromium on the page's real process, which is a client of a real server."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from support import tiny
from support.classifier import save_classifier
from support.playing import play
from support.serving import serve

expect.set_options(timeout=60_000)
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need `chromium` on the path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_QUIET)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The page's `url` and `folder`, and its `server`, whose model has room for a reply that takes minutes."""
    scratch = tmp_path_factory.mktemp("site")
    tiny.save("llama", scratch / "model", max_position_embeddings=200_000)
    save_classifier(scratch / "judge")
    folder = scratch / "folder"
    folder.mkdir()
    variables = os.environ | {"STEERLINE_JUDGE_MODEL": str(scratch / "judge")}
    with (
        serve(scratch / "model", "--metrics-port", 0, env=variables, stderr=subprocess.DEVNULL) as server,
        (scratch / "log").open("w") as log,
        play("--server", server.address, cwd=folder, stderr=log) as process,
    ):
        yield SimpleNamespace(url=process.url, folder=folder, server=server)
    assert "Traceback" not in (scratch / "log").read_text()


@pytest.fixture
def context(browser):
    """A new profile. No page in it may fail in a script, or ask anything of another host."""
    made = browser.new_context(viewport={"width": 1280, "height": 800})
    made.set_default_timeout(60_000)
    errors = []
    requested = []
    made.on("weberror", lambda error: errors.append(error.error))
    made.on("request", lambda request: requested.append(request.url))
    yield made
    made.close()
    assert errors == []
    assert [url for url in requested if not url.startswith(("http://127.0.0.1:", "blob:http://127.0.0.1:"))] == []


@pytest.fixture
def page(context, site):
    opened = context.new_page()
    opened.goto(site.url)
    return opened
