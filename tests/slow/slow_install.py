"""Clean environments outside the checkout. The install from git takes the last commit, not the working tree."""

import shutil
import subprocess
import sys

import pytest

from support.installing import ROOT, STUDY, Environment
from support.serving import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
[TORCH] = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if line.startswith("torch==")]


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "env")  # several GB, which pytest would keep


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)  # by way of the sdist
    return next(folder.glob("*.whl"))


def test_the_readmes_install_makes_every_call(environment):
    environment.install_as_the_readme_says()
    environment.make_every_call(MODEL)


def test_a_wheel_makes_every_call(environment, wheel):
    environment.install(TORCH, f"{wheel}[server]")
    environment.make_every_call(MODEL)


def test_an_install_from_git_makes_every_call(environment):
    # pip 23, which comes with Python 3.11, wants a host in the URL.
    environment.install(TORCH, f"steerline[server] @ git+file://localhost{ROOT}")
    environment.make_every_call(MODEL)
    assert environment.findings()["weights"]


def test_a_wheel_without_extras_drives_a_server_and_analyses_without_torch(environment, wheel, tiny_model):
    run = environment.run
    environment.install(wheel)
    assert "No module named 'torch'" in run("python", "-c", "import torch", status=1)
    assert 'pip install ".[server]"' in run("steerline", *STUDY, "--model", MODEL, status=1)
    with serve(tiny_model(), stderr=subprocess.DEVNULL) as server:
        assert "Verdicts" in run("steerline", *STUDY, "--server", server.address)
    before = environment.findings()
    assert "Verdicts" in run("steerline", "study", "analyze", "run")
    assert environment.findings() == before
