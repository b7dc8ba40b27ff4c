"""`steerline loss`"""

from dataclasses import replace
from typing import Annotated

from typer import Option

from steerline_cli.flags import options, prompts
from steerline_cli.flags.cases import CaseFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.jobs import write_folder
from steerline_cli.output.rows import say_written, show_first
from steerline_data.errors import SteerlineError


@with_flag_groups
def loss(
    files: prompts.PromptFiles = None,
    *,
    out: options.OutFolder,
    on: Annotated[
        str, Option(metavar="POSITIONS", help="The tokens whose prediction counts, such as @prefill.")
    ] = "1:",
    per_token: Annotated[bool, Option("--per-token", help="A row for each token, in place of their means.")] = False,
    window: prompts.Window = None,
    vectors: options.VectorFiles = None,
    sae: options.Saes = None,
    steer: options.Steers = None,
    experiment: CaseFlags,
    skip_too_long: options.SkipTooLong = False,
    served: options.ModelFlags,
    ray: options.Ray = None,
    ray_workers: options.RayWorkers = None,
    source: prompts.PromptFlags,
    keep: prompts.Keep = None,
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Give each text's likelihood, and its KL from the baseline, under a steer, cases or a grid."""
    from steerline_data.specs import LossSpec

    corpus = prompts.read_corpus(source.inputs(files), source.format(), keep, out)
    held, steers = options.load_vectors(vectors, sae), options.parse_steers(steer)
    cases = experiment.read(held).with_steers(steers)
    spec = LossSpec(
        cases, on=on, per_token=per_token, window=window, template_options=source.template_options, bos=source.bos
    )
    if held and not spec.steers:
        raise SteerlineError("--vectors or --sae alone steers nothing; add a --steer, --cases or --alphas")
    with served.resuming(out).open(ray, ray_workers) as client:
        spec = replace(spec, cases=experiment.read(held, client.info()).with_steers(steers))
        if show_tokens:
            show_first(client, corpus.first.listed(), spec, held)
        ran, skipped = write_folder(client, spec, corpus, held, ("loss", out), "Scoring", skip_too_long)
    say_written(f"the loss of {ran:,} texts", out, skipped)
