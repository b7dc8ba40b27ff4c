"""`steerline patch`"""

import re
from typing import Annotated

from typer import Option

from steerline_cli.flags.capture import SITES_HELP, Heads, Layers
from steerline_cli.flags.choices import ChoiceFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelOrRayFlags
from steerline_cli.flags.options import OutFolder, SkipTooLong
from steerline_cli.flags.pairs import SourceFlags
from steerline_cli.flags.prompts import Keep, PromptFlags, PromptPaths, ShowTokens
from steerline_cli.flags.steers import SteerFlags
from steerline_cli.output.rows import say_written, show_first
from steerline_data.errors import SteerlineError

_HEAD = re.compile(r"(?P<layer>[0-9]{1,9})\.(?P<head>[0-9]{1,9})")


@with_flag_groups
def patch(
    files: PromptPaths = None,
    *,
    out: OutFolder,
    source_flags: SourceFlags,
    choice_flags: ChoiceFlags,
    site: Annotated[str | None, Option(help=f"{SITES_HELP} Default: resid_post; with --cells, heads.")] = None,
    by: Annotated[
        str | None,
        Option(
            help="Any of layer, head, neuron and position. The rest is patched whole. "
            "Default: layer,position; with --cells, none."
        ),
    ] = None,
    layers: Layers = "all",
    heads: Heads = "",
    cells: Annotated[
        list[str] | None,
        Option(metavar="NAME=HEADS", help="Heads to patch together, such as movers=9.6,9.9,10.0. May be repeated."),
    ] = None,
    positions: Annotated[
        str | None, Option(help="Such as last or @subject. Default: all or, at unequal lengths, the spans.")
    ] = None,
    method: Annotated[str, Option(help="exact runs each point; gradient and integrated estimate them all.")] = "exact",
    verify: Annotated[
        int | None, Option(min=0, metavar="N", help="Run the N largest estimates exactly too. Default: 20.")
    ] = None,
    steer_flags: SteerFlags,
    skip_too_long: SkipTooLong = False,
    model_flags: ModelOrRayFlags,
    prompt_flags: PromptFlags,
    keep: Keep = None,
    show_tokens: ShowTokens = False,
) -> None:
    """Put each source's states into its prompt's run, one point of a grid at a time, and score the choices."""
    from steerline.methods.patching import default_axes, default_site
    from steerline.runner.corpus import Corpus
    from steerline.runner.verification import points_to_verify
    from steerline_cli.jobs import CommandJob
    from steerline_data.specs import PatchSpec

    pairs = source_flags.read_pairs(files, prompt_flags, choice_flags, keep)
    head_sets = _parse_cells(cells or [])
    spec = PatchSpec(
        choices=choice_flags.parse_choices(prompt_flags.escapes),
        values=choice_flags.parse_values(),
        site=default_site(head_sets) if site is None else site,
        by=default_axes(head_sets) if by is None else by,
        layers=layers,
        heads=heads,
        cells=head_sets,
        positions=positions,
        method=method,
        steers=steer_flags.steers(),
        template_options=prompt_flags.template_options,
        bos=prompt_flags.bos,
    )
    verified = points_to_verify(spec, verify)
    sets = steer_flags.load_steered_sets()

    with model_flags.resuming(out).open() as client:
        if show_tokens:
            show_first(client, pairs.listed(), spec, sets)
        job = CommandJob(client, spec, Corpus.whole(pairs), sets, skip_too_long)
        rows = job.to_verified_folder(out, verified) if spec.is_estimated else job.to_folder("patch", out, "Patching")
    say_written(f"the patches of {rows.ran:,} pairs", out, rows.skipped)


def _parse_cells(texts: list[str]) -> dict[str, list[tuple[int, int]]]:
    """Reads each `movers=9.6,9.9` as a name, and the layer and number of each of its heads."""
    head_sets = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        matches = [_HEAD.fullmatch(head.strip()) for head in listed.split(",")]
        heads = [(int(match["layer"]), int(match["head"])) for match in matches if match]
        if not name or len(heads) < len(matches):
            raise SteerlineError(f"--cells takes NAME=LAYER.HEAD,..., as in movers=9.6,9.9,10.0; not {text!r:.80}")
        if name in head_sets:
            raise SteerlineError(f"two of --cells are named {name!r}; give each its own name")
        head_sets[name] = heads
    return head_sets
