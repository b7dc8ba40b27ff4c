"""`steerline dump`"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from steerline_cli.flags import options, prompts
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.jobs import write_folder
from steerline_cli.output.progress import progress
from steerline_cli.output.rows import say_written, show_first, usable_rows
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError

if TYPE_CHECKING:
    import steerline as sl
    from steerline.runner.source import Source
    from steerline_data.specs import CaptureSpec


@with_flag_groups
def dump(
    files: prompts.PromptFiles = None,
    *,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder to write. The same command resumes it.")] = None,
    server_out: Annotated[str | None, Option(metavar="NAME", help="Write under the server's --data-dir.")] = None,
    layers: prompts.Layers = "all",
    site: options.Site = "resid_post",
    heads: options.Heads = "",
    positions: prompts.ReadPositions = None,
    pool: prompts.Pool = None,
    window: prompts.Window = None,
    limit_tokens: Annotated[
        int | None, Option(min=1, help="Stop after the prompt that brings the total to this many tokens.")
    ] = None,
    vectors: options.VectorFiles = None,
    sae: options.Saes = None,
    steer: options.Steers = None,
    project: Annotated[
        list[str] | None, Option(metavar="NAME", help="Write projections on this vector, not states. May be repeated.")
    ] = None,
    lens: Annotated[int | None, Option(metavar="N", help="Write the N tokens that each state promotes.")] = None,
    encode: Annotated[str | None, Option(metavar="NAME", help="Write this SAE's active features.")] = None,
    skip_too_long: options.SkipTooLong = False,
    served: options.ModelFlags,
    ray: options.Ray = None,
    ray_workers: options.RayWorkers = None,
    source: prompts.PromptFlags,
    keep: prompts.Keep = None,
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Write hidden states to Parquet."""
    from steerline.client import wait
    from steerline.runner import sinks
    from steerline_data.specs import CaptureSpec

    if (out is None) == (server_out is None):
        raise SteerlineError("give either --out DIR or --server-out NAME")
    if server_out is not None and not served.server:
        raise SteerlineError("--server-out goes with --server")
    corpus = prompts.read_corpus(source.inputs(files), source.format(), keep, out)
    steers, held = options.parse_steers(steer), options.load_vectors(vectors, sae)
    spec = CaptureSpec(
        layers,
        positions,
        pool,
        project or (),
        window,
        site=site,
        heads=heads,
        lens=lens,
        encode=encode,
        steers=steers,
        template_options=source.template_options,
        bos=source.bos,
    )
    if held and not steers and not project and not encode:
        raise SteerlineError("--vectors or --sae alone does nothing; add a --steer, --project or --encode")
    with served.resuming(out).open(ray, ray_workers) as client:
        if show_tokens:
            show_first(client, corpus.first.listed(), spec, held)
        if limit_tokens:
            as_run = wait(client.runner.spec_as_run(spec, held))
            corpus = corpus.changed(partial(_within, client, limit_tokens, as_run))
        if out:
            ran, skipped = write_folder(client, spec, corpus, held, ("dump", out), "Dumping", skip_too_long)
        else:
            with progress("Dumping") as report:
                task = wait(client.runner.checked_task(spec, corpus.first, held, report, skip_too_long))
                wait(sinks.to_server(task, str(server_out)))
            ran, skipped = len(task.rows) - len(task.skipped), len(task.skipped)
    say_written(f"the states of {ran:,} prompts", out or f"{server_out} on the server", skipped)


def _within(client: "sl.Client", limit: int, spec: "CaptureSpec", blocks: Iterable["Source"]) -> Iterator["Source"]:
    """Up to the prompt that brings the total to `limit` tokens."""
    total = 0
    for block in blocks:
        for row, count in usable_rows(client, block.listed(), spec):
            if (total := total + count) >= limit:
                of = "" if block.more else f" of {block.rows.stop:,}"
                echo(f"--limit-tokens keeps the first {block.first + row + 1:,}{of} prompts", err=True)
                yield replace(block.part(block.rows[: row + 1]), more=False)
                return
        yield block
