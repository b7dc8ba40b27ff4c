"""`steerline features`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelFlags
from steerline_cli.flags.steers import load_sae
from steerline_cli.output.terminal import echo
from steerline_data.errors import SteerlineError


@with_flag_groups
def features(
    dump: Annotated[Path, Argument(metavar="DUMP", help="A folder of `steerline dump --encode NAME --positions all`.")],
    feature: Annotated[
        list[int] | None, Option(min=0, metavar="N", help="May be repeated. Default: the ten with the highest mean.")
    ] = None,
    examples: Annotated[int, Option(min=1, help="How many of its strongest contexts each feature gets.")] = 10,
    sae: Annotated[
        str | None,
        Option(metavar="NAME=PATH", help="The dump's SAE, for the promoted tokens, unless the server holds it."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Write them as a page too.")] = None,
    partial: Annotated[bool, Option("--partial", help="Take the rows that an unfinished folder has.")] = False,
    *,
    model_flags: ModelFlags,
) -> None:
    """Show what an SAE's features mean: where each is active, and the tokens that it promotes."""
    from steerline_cli.output.token_view import show_features
    from steerline_data.features import dumps
    from steerline_data.features.report import check_page_name
    from steerline_data.store.results import load

    # All that can be refused without the model is refused before it loads.
    if out:
        check_page_name(out)
    results = load(dump, partial=partial)
    dumps.check_has_features(results)
    if not model_flags.model and not model_flags.server:
        raise SteerlineError(
            f"the tokens' text takes the dump's model; give --model {results.manifest.model}, or --server HOST:PORT"
        )
    given_sae = load_sae(sae) if sae else None
    if given_sae:
        dumps.check_sae(results.manifest, given_sae, feature or ())

    with model_flags.resuming(dump).open() as client:
        described = client.features(results, feature or None, examples, sae=given_sae)
    if out:
        described.save(out)
    show_features(described)
    if out:
        echo(f"\nWrote {out}")
