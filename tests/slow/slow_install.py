"""Clean environments outside the checkout. The install from git takes the last commit, not the working tree."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from serving import serve

ROOT = Path(__file__).parents[2]
STUDY = ["study", "run", "jealousy", "--quick", "--out", "run"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def run(tmp_path):
    """Runs a program of a new, empty environment."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def running(program, *args, status=0):
        command = [tmp_path / "env/bin" / program, *args]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    return running


def findings(folder):
    assert (folder / "run/report.html").exists()
    return json.loads((folder / "run/summary.json").read_text())["findings"]


def test_a_wheel_without_extras_drives_a_server_and_analyses_without_torch(run, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)  # by way of the sdist
    run("pip", "install", "--no-compile", *tmp_path.glob("*.whl"))
    assert "No module named 'torch'" in run("python", "-c", "import torch", status=1)
    assert 'pip install ".[server]"' in run("steerline", *STUDY, "--model", MODEL, status=1)
    with serve(MODEL, stderr=subprocess.DEVNULL) as server:
        assert "Phase IV" in run("steerline", *STUDY, "--server", server.address)
    before = findings(tmp_path)
    assert "Phase IV" in run("steerline", "study", "analyze", "run")
    assert findings(tmp_path) == before


def test_an_install_from_git_runs_the_study(run, tmp_path):
    [torch] = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if line.startswith("torch==")]
    # pip 23, which comes with Python 3.11, wants a host in the URL.
    run("pip", "install", "--no-compile", torch, f"steerline[server] @ git+file://localhost{ROOT}")
    assert "Phase IV" in run("steerline", *STUDY, "--model", MODEL)
    assert findings(tmp_path)["weights"]
