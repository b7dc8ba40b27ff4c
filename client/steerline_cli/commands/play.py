"""`steerline play`"""

import asyncio
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from steerline_cli.flags.groups import Without, with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError
from steerline_data.extras import require_extra

_LOOPBACK = "127.0.0.1"


@with_flag_groups
def play(
    model: Annotated[str | None, Argument(help="A hub name or a folder. Or give --server.")] = None,
    *,
    model_flags: Annotated[ModelFlags, Without("model")],
    host: Annotated[str, Option(help="The address to listen on.")] = _LOOPBACK,
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 0,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name by which browsers may reach this machine. Repeatable.")
    ] = None,
) -> None:
    """Open a page on which to chat with a steered model, find steers, look inside it, and read results."""
    options = {name: str(value) for name, value in model_flags.launch_keywords.items() if value}
    if bool(model) == bool(model_flags.server):
        raise SteerlineError("give either a MODEL or --server HOST:PORT")
    if model_flags.server and options:
        raise SteerlineError("--dtype, --engine, --device and --revision go with a MODEL; a server has its own")
    require_extra("play")
    from steerline_play.serving import serve
    from steerline_play.work.model import ModelLocation

    def say_ready(address: str) -> None:
        if host != _LOOPBACK:
            echo("The page has no TLS. Beyond a network that you trust, reach it through ssh -L instead.", err=True)
        echo("Open this address, whose token lets anyone use the page. Ctrl-C ends it.")
        echo(address, bold=True)

    if model:
        echo(f"Loading {model}", err=True)
    location = ModelLocation(model, options, model_flags.server or ())
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(location, host, port, allow_host or (), say_ready))
