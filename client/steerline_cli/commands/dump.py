"""`steerline dump`"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from steerline_cli.flags.capture import CaptureFlags, ReadoutFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelOrRayFlags
from steerline_cli.flags.options import OUT_FOLDER, SkipTooLong
from steerline_cli.flags.prompts import Keep, PromptFlags, PromptPaths, ShowTokens, read_corpus
from steerline_cli.flags.steers import SteerFlags
from steerline_cli.output.rows import say_written, show_first
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError

if TYPE_CHECKING:
    import steerline as sl
    from steerline.runner.block import PromptBlock
    from steerline_data.specs import CaptureSpec


@with_flag_groups
def dump(
    files: PromptPaths = None,
    *,
    out: Annotated[Path | None, OUT_FOLDER] = None,
    server_out: Annotated[str | None, Option(metavar="NAME", help="Write under the server's --data-dir.")] = None,
    capture_flags: CaptureFlags,
    limit_tokens: Annotated[
        int | None, Option(min=1, help="Stop after the prompt that brings the total to this many tokens.")
    ] = None,
    steer_flags: SteerFlags,
    readout_flags: ReadoutFlags,
    skip_too_long: SkipTooLong = False,
    model_flags: ModelOrRayFlags,
    prompt_flags: PromptFlags,
    keep: Keep = None,
    show_tokens: ShowTokens = False,
) -> None:
    """Write hidden states to Parquet."""
    from steerline.client import wait
    from steerline_cli.jobs import CommandJob

    if (out is None) == (server_out is None):
        raise SteerlineError("give either --out DIR or --server-out NAME")
    if server_out is not None and not model_flags.server:
        raise SteerlineError("--server-out goes with --server")
    corpus = read_corpus(prompt_flags.inputs(files), prompt_flags.format(), keep, out)
    steers = steer_flags.steers()
    sets = steer_flags.load_sets()
    spec = capture_flags.spec(prompt_flags, readout_flags, steers)
    if sets and not (steers or spec.project or spec.encode):
        raise SteerlineError("--vectors or --sae alone does nothing; add a --steer, --project or --encode")

    with model_flags.resuming(out).open() as client:
        if show_tokens:
            show_first(client, corpus.first.listed(), spec, sets)
        if limit_tokens:
            spec_as_run = wait(client.runner.spec_as_run(spec, sets))
            corpus = corpus.changed(partial(_up_to_tokens, client, limit_tokens, spec_as_run))
        job = CommandJob(client, spec, corpus, sets, skip_too_long)
        rows = job.to_folder("dump", out, "Dumping") if out else job.to_server(str(server_out), "Dumping")
    say_written(f"the states of {rows.ran:,} prompts", out or f"{server_out} on the server", rows.skipped)


def _up_to_tokens(
    client: "sl.Client", limit: int, spec: "CaptureSpec", blocks: Iterable["PromptBlock"]
) -> Iterator["PromptBlock"]:
    """Yields the blocks, cut after the prompt that brings their total to `limit` tokens."""
    from steerline.counting import usable_rows

    total = 0
    for block in blocks:
        for row in usable_rows(client, block.listed(), spec):
            total += row.tokens
            if total >= limit:
                kept_rows = block.rows[: row.offset + 1]
                of_all = "" if block.more else f" of {block.rows.stop:,}"
                echo(f"--limit-tokens keeps the first {kept_rows.stop:,}{of_all} prompts", err=True)
                yield replace(block.take(kept_rows), more=False)
                return
        yield block
