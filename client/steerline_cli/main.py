"""The `steerline` command. Commands import what they need when they run, so that `--help` is quick."""

import io
import os
import sys
import warnings

import typer

from steerline_cli.commands import (
    bench,
    calibrate,
    circuit,
    dump,
    features,
    generate,
    heads,
    judge,
    loss,
    patch,
    play,
    score,
    serve,
    show,
    study,
    sweep,
    take_away,
    tune,
    vectors,
)
from steerline_data.display import visible
from steerline_data.errors import SteerlineError

app = typer.Typer(
    help="Steered scores, layer sweeps and activation dumps for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve.serve)
app.command()(play.play)
app.command()(score.score)
app.command()(sweep.sweep)
app.command()(loss.loss)
app.command()(patch.patch)
app.command()(heads.attention)
app.command()(heads.logit_attribution)
app.command()(circuit.circuit)
app.command()(dump.dump)
app.command()(features.features)
app.command()(generate.generate)
app.command()(tune.tune)
app.command()(take_away.export)
app.command()(take_away.bake)
app.command()(judge.judge)
app.command()(calibrate.calibrate)
app.command()(show.show)
app.command()(bench.bench)
app.add_typer(vectors.app, name="vectors")
app.add_typer(study.app, name="study")


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log lines only repeat our errors
    warnings.formatwarning = lambda message, *args, **kwargs: visible(f"Warning: {message}\n")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe, for one, cannot hold every character
    try:
        app()
    except (SteerlineError, OSError) as error:
        sys.exit(visible(f"Error: {error}"))
