"""The `steerline` command. Commands import what they need when they run, so that `--help` is quick."""

import os
import sys
import warnings

import typer

from steerline_cli import bench, calibrate, dump, generate, score, serve, study, sweep, vectors
from steerline_data.errors import SteerlineError

app = typer.Typer(
    help="Steered scores, layer sweeps and activation dumps for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve.serve, score.score, sweep.sweep, dump.dump, generate.generate, calibrate.calibrate, bench.bench):
    app.command()(command)
app.add_typer(vectors.app, name="vectors")
app.add_typer(study.app, name="study")


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log lines only repeat our errors
    warnings.formatwarning = lambda message, *args, **kwargs: f"Warning: {message}\n"
    try:
        app()
    except (SteerlineError, OSError) as error:
        sys.exit(f"Error: {error}")
