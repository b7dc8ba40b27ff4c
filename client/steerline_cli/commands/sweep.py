"""`steerline sweep`"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from steerline_cli.flags.cases import CaseFlags
from steerline_cli.flags.choices import ChoiceFlags, SideFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelOrRayFlags
from steerline_cli.flags.options import OutFolder, SkipTooLong
from steerline_cli.flags.prompts import Keep, PromptFlags, PromptPaths, ShowTokens, read_corpus
from steerline_cli.flags.steers import Saes, VectorFiles, load_sets
from steerline_cli.output.rows import say_written, show_first
from steerline_cli.output.terminal import echo

if TYPE_CHECKING:
    import steerline as sl
    from steerline.runner.task import Task
    from steerline_data.specs import RunSpec, SweepSpec


@with_flag_groups
def sweep(
    files: PromptPaths = None,
    *,
    out: OutFolder,
    choice_flags: ChoiceFlags,
    side_flags: SideFlags,
    vectors: VectorFiles = None,
    sae: Saes = None,
    case_flags: CaseFlags,
    logprobs: Annotated[
        bool, Option(help="--no-logprobs is quicker, and leaves kl null, and logprobs and mass on steered rows.")
    ] = True,
    skip_too_long: SkipTooLong = False,
    model_flags: ModelOrRayFlags,
    prompt_flags: PromptFlags,
    keep: Keep = None,
    show_tokens: ShowTokens = False,
) -> None:
    """Score every prompt under each case, or each point of a grid of vectors or features, and under the baseline."""
    from steerline_cli.jobs import CommandJob
    from steerline_data.specs import SweepSpec
    from steerline_data.vectors import vector_layers

    inputs = prompt_flags.inputs(files)
    corpus = read_corpus(inputs, choice_flags.format(prompt_flags.format(), side_flags), keep, out)
    sets = load_sets(vectors, sae)
    spec = SweepSpec(
        cases=case_flags.read(sets),
        choices=choice_flags.parse_choices(prompt_flags.escapes),
        values=choice_flags.parse_values(),
        logprobs=logprobs,
        template_options=prompt_flags.template_options,
        bos=prompt_flags.bos,
    )
    choice_flags.check_used(corpus.first, prompt_flags.escapes)

    with model_flags.resuming(out).open() as client:
        info = client.info()
        cases = case_flags.read(sets, info)
        spec = replace(spec, cases=cases)
        if show_tokens:
            show_first(client, corpus.first.listed(), spec, sets)
        layers_by_vector = info.vectors | vector_layers(sets)
        layers_of = cases.meaning_of_all(info.by_layer, info.layers, layers_by_vector.__getitem__)
        steered_cases = cases.count(info.layers, layers_of)
        if cases.vectors and not cases.background:
            sets = _with_only(sets, cases.vectors)  # so that it still resumes if the files' other vectors change
        job = CommandJob(client, spec, corpus, sets, skip_too_long)
        rows = job.to_folder("sweep", out, "Sweeping", announce=partial(_say_size, spec, steered_cases))
    say_written(f"{rows.ran * (steered_cases + 1):,} scores", out, rows.skipped)


def _say_size(spec: "SweepSpec", steered_cases: int, task: "Task[RunSpec]") -> None:
    """Says how many scores the input's first block makes."""
    prompt_count = len(task.rows) - len(task.skipped)
    prompts = f"{prompt_count:,} prompts"
    if task.token_total is not None:  # a streamed block is tokenised only in its turn, perhaps by a worker
        prompts += f" ({task.token_total:,} tokens)"
    if task.block.more:
        prompts = f"The first {prompts}"
    noun = f"steers at {spec.cases.positions!r}" if spec.cases.is_grid else "cases"
    scores = prompt_count * (steered_cases + 1)
    echo(f"{prompts} x ({steered_cases:,} {noun} + the baseline) = {scores:,} scores", err=True)


def _with_only(sets: Sequence["sl.Vectors | sl.Sae"], names: Sequence[str]) -> list["sl.Vectors | sl.Sae"]:
    """Returns the vector sets that have any of these names, each cut down to them."""
    from steerline_data.vectors import Vectors

    kept: list[sl.Vectors | sl.Sae] = []
    for vectors in sets:
        if not isinstance(vectors, Vectors):
            continue
        if names_in_set := [name for name in names if name in vectors]:
            kept.append(vectors.only(names_in_set))
    return kept
