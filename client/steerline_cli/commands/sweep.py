"""`steerline sweep`"""

from dataclasses import replace
from typing import Annotated

from typer import Option

from steerline_cli.flags import options, prompts
from steerline_cli.flags.cases import CaseFlags, vector_layers
from steerline_cli.flags.choices import ChoiceFlags, SideFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.jobs import write_folder
from steerline_cli.output.rows import say_written, show_first
from steerline_cli.output.terminal import echo


@with_flag_groups
def sweep(
    files: prompts.PromptFiles = None,
    *,
    out: options.OutFolder,
    scoring: ChoiceFlags,
    sides: SideFlags,
    vectors: options.VectorFiles = None,
    sae: options.Saes = None,
    experiment: CaseFlags,
    logprobs: Annotated[
        bool, Option(help="--no-logprobs is quicker, and leaves kl null, and logprobs and mass on steered rows.")
    ] = True,
    skip_too_long: options.SkipTooLong = False,
    served: options.ModelFlags,
    ray: options.Ray = None,
    ray_workers: options.RayWorkers = None,
    source: prompts.PromptFlags,
    keep: prompts.Keep = None,
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Score every prompt under each case, or each vector, layer and alpha, and under the baseline."""
    from steerline_data.specs import SweepSpec
    from steerline_data.vectors import Vectors

    corpus = prompts.read_corpus(source.inputs(files), scoring.format(source.format(), sides), keep, out)
    held = options.load_vectors(vectors, sae)
    spec = SweepSpec(
        experiment.read(held),
        choices=scoring.texts(source.escapes),
        values=scoring.numbers,
        logprobs=logprobs,
        template_options=source.template_options,
        bos=source.bos,
    )
    scoring.check_used(corpus.first, source.escapes)
    rows = corpus.first.listed()
    with served.resuming(out).open(ray, ray_workers) as client:
        info = client.info()
        spec = replace(spec, cases=(cases := experiment.read(held, info)))
        if show_tokens:
            show_first(client, rows, spec, held)
        count = cases.count(info.layers, vector_layers(held, info).__getitem__)
        found = client.tokenize(rows, spec.choices, template_options=spec.template_options, bos=spec.bos)
        counts = [one.count for one in found if one.count and not one.too_long]
        what = f"steers at {cases.positions!r}" if cases.is_grid else "cases"
        echo(
            f"{'The first ' * corpus.first.more}{len(counts):,} prompts ({sum(counts):,} tokens) "
            f"x ({count:,} {what} + the baseline) = {len(counts) * (count + 1):,} scores",
            err=True,
        )
        if cases.vectors and not cases.background:  # so that the files' other vectors may change, and it still resumes
            kept = [(one, [name for name in cases.vectors if name in one]) for one in held if isinstance(one, Vectors)]
            held = [one.only(names) for one, names in kept if names]
        ran, skipped = write_folder(client, spec, corpus, held, ("sweep", out), "Sweeping", skip_too_long)
    say_written(f"{ran * (count + 1):,} scores", out, skipped)
