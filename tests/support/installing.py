"""An empty Python environment outside the checkout, and every call of the command as installed there."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import polars as pl

from support.playing import fetch_page, play
from support.serving import serve

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
STUDY = ["study", "run", "jealousy", "--quick", "--out", "run"]
# A new user has set none of these.
_TEST_VARIABLES = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "USE_HUB_KERNELS", "LOCAL_KERNELS")


class Environment:
    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        self.folder = folder
        self.bin = folder / "env/bin"
        self.variables = {name: value for name, value in os.environ.items() if name not in _TEST_VARIABLES}

    def run(self, program, *args, status=0, cwd=None):
        """Runs one of the environment's programs, checks its exit status, and returns all that it printed."""
        command = [self.bin / program, *map(str, args)]
        result = subprocess.run(command, cwd=cwd or self.folder, env=self.variables, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    def install(self, *requirements, cwd=None):
        self.run("pip", "install", "--no-compile", *requirements, cwd=cwd)

    def install_as_the_readme_says(self):
        first_install = re.search(r"^pip install (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
        self.install(*shlex.split(first_install.group(1), comments=True), cwd=ROOT)

    def findings(self):
        """Returns the findings of the study that has been run here."""
        assert (self.folder / "run/report.html").exists()
        return json.loads((self.folder / "run/summary.json").read_text())["findings"]

    def make_every_call(self, model):
        facts = EXAMPLES / "facts.csv"
        questions = EXAMPLES / "questions.txt"
        extract = ["vectors", "extract", facts, "--label-column", "true"]
        self.run("steerline", *extract, "--model", model, "--out", "truth.safetensors")

        vectors = ["--vectors", "truth.safetensors"]
        choices = ["--choices", " Yes, No"]
        steer = ["--steer", json.dumps({"vector": "truth", "layers": [2], "alpha": 4})]
        monitor = ["--monitor", json.dumps({"vector": "truth", "layer": 2})]
        labels = ["--label-column", "jealous", "--group-column", "pair"]
        pair = ["--prompt", "The cat sat on the", "--source-prompt", "The cat sat in the", "--choices", "1,2"]
        calls = [
            ["score", questions, *choices, *vectors, *steer, "--out", "scores.parquet"],
            ["sweep", questions, *choices, *vectors, "--alphas=-4,4", "--positions", "last", "--out", "sweep"],
            ["dump", facts, "--layers", "1-2", "--keep", "true", "--out", "acts"],
            ["generate", questions, *vectors, *steer, *monitor, "--max-tokens", 8, "--out", "answers.parquet"],
            ["calibrate", EXAMPLES / "monitor_texts.csv", *vectors, *monitor, *labels, "--positions", "1:"],
            ["attention", questions, "--layers", "1", "--out", "attention"],
            ["logit-attribution", questions, "--choices", "1,2", "--out", "effects"],
            ["patch", *pair, "--site", "heads", "--by", "layer,head", "--method", "gradient", "--out", "heads"],
            ["circuit", *pair, "--out", "circuit"],
            STUDY,
        ]
        options = {"command": [self.bin / "steerline"], "cwd": self.folder, "env": self.variables}
        with (self.folder / "log").open("w") as log, serve(model, stderr=log, **options) as server:
            printed = {}
            for command, *arguments in calls:
                printed[command] = self.run("steerline", command, *arguments, "--server", server.address)
            with play("--server", server.address, stderr=log, **options) as page:
                assert ".heat-map" in fetch_page(page)  # its style, which is a file of the package

        assert "AUROC" in self.run("steerline", "vectors", "evaluate", "truth.safetensors", "acts", "--target", "true")
        for command, out in {"export": "truth.gguf", "bake": "baked"}.items():
            measured_on = ["--prompt", "The cat sat on"]
            assert " keeps " in self.run("steerline", command, model, *vectors, *steer, *measured_on, "--out", out)

        for results in ("scores.parquet", "sweep/*.parquet", "acts/*.parquet", "answers.parquet"):
            assert len(pl.read_parquet(self.folder / results)) >= len(questions.read_text().splitlines())
        assert "faithfulness" in printed["circuit"]
        assert "above" in printed["calibrate"]
        assert "Verdicts" in printed["study"]
        assert self.findings()
        # What a library deprecates today, a later release takes away.
        assert not re.findall(r".*(?:deprecated|Traceback).*", (self.folder / "log").read_text())
