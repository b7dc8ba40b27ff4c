import numpy as np
import pytest
from typer.testing import CliRunner

from steerline_cli.main import app


@pytest.fixture
def invoke():
    """Runs the command in this process, which is quick, and returns what it printed. A user's error is raised."""

    def invoke_command(*args, stdin=None):
        result = CliRunner().invoke(app, list(map(str, args)), input=stdin, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return invoke_command


@pytest.fixture
def run(invoke, server):
    """`invoke`, with the tests' server."""
    return lambda *args, stdin=None: invoke(*args, "--server", server.address, stdin=stdin)


@pytest.fixture
def last_states(reference):
    """Gives the reference's states at each prompt's last token: [prompts, layers, hidden]."""
    return lambda prompts: np.array([reference.states(prompt)[:, -1] for prompt in prompts])
