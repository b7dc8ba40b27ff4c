"""`steerline bench`"""

import json
import warnings
from dataclasses import asdict
from typing import Annotated

from typer import Option

from steerline_cli.output.terminal import echo
from steerline_data.errors import LowMassWarning, SteerlineError

_DEFAULT_CONCURRENCY = 8


def bench(
    server: Annotated[str, Option(metavar="HOST:PORT", help="A running `steerline serve`; tls://HOST:PORT for TLS.")],
    call: Annotated[str, Option(help="score, capture or generate.")] = "score",
    concurrency: Annotated[
        int | None, Option(min=1, help=f"Callers that each wait for a reply. Default: {_DEFAULT_CONCURRENCY}.")
    ] = None,
    rate: Annotated[
        float | None, Option(min=0.001, help="Calls a second, at random times, in place of callers.")
    ] = None,
    seconds: Annotated[float, Option(min=0.1, help="How long to start calls for.")] = 30,
    prompt_tokens: Annotated[int, Option(min=1, help="The length of each call's prompt.")] = 64,
    max_tokens: Annotated[int, Option(min=1, help="The tokens that each generation adds.")] = 32,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Load-test a server. Each call has a new random prompt, and a steer of its own."""
    import asyncio

    from steerline.load_testing import Load, measure

    if call not in ("score", "capture", "generate"):
        raise SteerlineError(f"--call must be score, capture or generate, not {call!r}")
    if rate and concurrency:
        raise SteerlineError("give either --concurrency or --rate")
    load = Load(
        call=call,
        concurrency=concurrency or _DEFAULT_CONCURRENCY,
        rate=rate,
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        max_tokens=max_tokens,
    )
    warnings.simplefilter("ignore", LowMassWarning)  # after a random prompt, no choice is likely
    figures = asyncio.run(measure(server, load))
    if as_json:
        echo(json.dumps(asdict(figures)))
        return
    served = f"{figures.model} ({figures.engine}, {figures.dtype}, {figures.device})"
    echo(f"{served}: {figures.calls} calls in {figures.seconds:.1f} s")
    echo(f"{figures.calls_per_second:.1f} calls/s, {figures.tokens_per_second:.0f} tokens/s")
    echo(f"latency p50 {figures.p50:.3f} s, p95 {figures.p95:.3f} s, p99 {figures.p99:.3f} s")
    for message, count in figures.errors.items():
        echo(f"{count} more failed: {message}")
