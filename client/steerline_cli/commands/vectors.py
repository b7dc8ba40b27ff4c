"""`steerline vectors`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from steerline_cli.commands.convert import convert
from steerline_cli.commands.evaluate import evaluate
from steerline_cli.commands.extract import extract
from steerline_cli.commands.fit import fit, print_features
from steerline_cli.commands.train import train
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.output.terminal import echo, echo_table
from steerline_data.errors import SteerlineError

app = typer.Typer(help="Make, test, convert and inspect vector sets and probes.", no_args_is_help=True)
app.command()(extract)
app.command()(fit)
app.command()(evaluate)
app.command()(train)
app.command()(convert)


@app.command()
@with_flag_groups
def show(
    file: Annotated[Path, Argument(help="A vector set, or a probe.")],
    lens: Annotated[
        int | None, Option(metavar="N", help="Print the N tokens that each row promotes in a model.")
    ] = None,
    *,
    model_flags: ModelFlags,
) -> None:
    """Print a vector set's metadata, and each vector's layers and norms."""
    import numpy as np

    from steerline.fitted import Fitted
    from steerline.probing import record
    from steerline_data.layers import format_layers

    vectors = Fitted.load(file)
    if lens is None and model_flags != ModelFlags():
        raise SteerlineError("a model is needed only for --lens N")
    for key, value in sorted(vectors.metadata.items()):
        if key != record.KEY:
            echo(f"{key}: {value}")
    if vectors.record:
        echo(f"probe: {vectors.record.describe()}")
    if not isinstance(vectors, Fitted):
        if lens is not None:
            raise SteerlineError("a probe of an SAE's features is no direction among states, so it has no lens")
        print_features(vectors)
        return
    echo(f"site: {vectors.site or 'not recorded'}\nwidth: {vectors.hidden}\nhash: {vectors.hash}")
    for name, vector in vectors.items():
        layers = vectors.layers(name)
        line = f"{name}: layers {format_layers(layers)}"
        if layers:
            norms = np.linalg.norm(vector[layers].astype(float), axis=1)  # [layers, hidden] -> [layers]
            line += f", norm {norms.min():.4g} to {norms.max():.4g}"
        echo(line)
    if lens is not None:
        with model_flags.open() as client:
            echo_table(client.lens(vectors, lens).select("vector", "layer", "top_tokens"))
