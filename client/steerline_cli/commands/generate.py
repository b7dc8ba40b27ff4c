"""`steerline generate`"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from steerline_cli.flags.cases import CaseFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.model import ModelOrRayFlags
from steerline_cli.flags.options import SkipTooLong
from steerline_cli.flags.prompts import Keep, PromptFlags, PromptPaths, ShowTokens, read_corpus
from steerline_cli.flags.sampling import SamplingFlags
from steerline_cli.flags.steers import SteerFlags
from steerline_cli.output.rows import say_written, show_first
from steerline_data.errors import SteerlineError, error_context

if TYPE_CHECKING:
    import steerline as sl
    from steerline_cli.jobs import CommandJob
    from steerline_data.specs import GenerateSpec

_MOST_SIDE_BY_SIDE = 3
_OTHER_FILE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".txt", ".xlsx", ".arrow")
"""Nobody means a folder by an --out that ends so. It is refused as a file that is not Parquet."""


class _ShownCase(NamedTuple):
    title: str
    steers: Sequence["sl.Steer"]  # with the background
    system: str | None = None


@with_flag_groups
def generate(
    files: PromptPaths = None,
    *,
    steer_flags: SteerFlags,
    monitor: Annotated[
        list[str] | None,
        Option(
            metavar="JSON",
            help='Such as \'{"vector": "v", "layer": 12, "above": 30}\' or \'{"sae": "s", "feature": 3}\'. '
            "The first colours the text.",
        ),
    ] = None,
    compare: Annotated[bool, Option("--compare", help="Show, or write, both plain and steered output.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write the texts to a folder, or to one .parquet file. The same command resumes."),
    ] = None,
    skip_too_long: SkipTooLong = False,
    sampling_flags: SamplingFlags,
    case_flags: CaseFlags,
    model_flags: ModelOrRayFlags,
    prompt_flags: PromptFlags,
    keep: Keep = None,
    show_tokens: ShowTokens = False,
) -> None:
    """Continue each prompt under steers or cases, watched by monitors."""
    from steerline.runner.generations import cases_of
    from steerline_cli.flags.single_file import check_parquet_out
    from steerline_cli.jobs import CommandJob
    from steerline_data.generating import Monitor
    from steerline_data.specs import GenerateSpec
    from steerline_data.store.single_file import work_folder

    inputs = prompt_flags.inputs(files)
    steers = steer_flags.steers()
    sets = steer_flags.load_sets()
    with error_context("--monitor"):
        monitors = [Monitor.from_json(text) for text in monitor or ()]
    cases = case_flags.read(sets)
    if sets and not (steers or monitors or cases.steers):
        raise SteerlineError("--vectors or --sae alone does nothing; add a --steer, --cases, --alphas or a --monitor")
    if compare and not steers:
        raise SteerlineError("--compare needs a --steer or --tuned")
    compared = steers if compare and out else []  # in a table, they are the one case beside the baseline
    cases = cases.with_steers(compared)

    sampling = sampling_flags.read()
    shown_side_by_side = not out and (compare or cases.change_anything)
    if shown_side_by_side and sampling.seed is None:  # or the texts would differ by chance
        sampling = replace(sampling, seed=random.getrandbits(32))

    out_file = out if out and _means_a_file(out) else None
    out_folder = None if out_file else out
    if model_flags.ray and not out_folder:
        raise SteerlineError("--ray goes with --out DIR")
    if out_file:
        check_parquet_out(out_file, inputs)

    has_case_columns = bool(out_folder) or cases.change_anything
    spec = GenerateSpec(
        sampling=sampling,
        steers=[] if compared else steers,
        monitors=monitors,
        cases=cases if has_case_columns else None,
        template_options=prompt_flags.template_options,
        bos=prompt_flags.bos,
    )
    corpus = read_corpus(inputs, prompt_flags.format(), keep if out else None, out_folder)

    with model_flags.resuming(work_folder(out_file) if out_file else out_folder).open() as client:
        info = client.info()
        if has_case_columns:
            spec = replace(spec, cases=case_flags.read(sets, info).with_steers(compared))
        every_case = cases_of(spec, info, sets)
        if show_tokens:
            show_first(client, corpus.first.listed(), spec, sets)
        job = CommandJob(client, spec, corpus, sets, skip_too_long)
        if not out:
            shown = [
                _ShownCase(case.name or "baseline", [*cases.background, *case.steers], case.system)
                for case in every_case
            ]
            if compare:
                shown.insert(0, _ShownCase("plain", []))
            _show_generations(job, spec, shown)
            return
        write = job.to_file if out_file else job.to_folder
        rows = write("generate", out, "Generating")
    say_written(f"{rows.ran * len(every_case) * sampling.n:,} texts", out, rows.skipped)


def _means_a_file(out: Path) -> bool:
    return out.suffix == ".parquet" or out.suffix.lower() in _OTHER_FILE_ENDINGS


def _show_generations(job: "CommandJob", spec: "GenerateSpec", cases: Sequence[_ShownCase]) -> None:
    """Streams every sample of every prompt to the screen, with a few cases at a time side by side."""
    import numpy as np

    from steerline_cli.output.token_view import TextColumn, show_columns

    task = job.checked_task()
    block = job.corpus.first

    def stream(row: int, sample: int, case: _ShownCase) -> Iterator["sl.Token"]:
        """Yields the tokens of one sample, drawn with the seed that it would have in a table of --out."""
        row_sampling = replace(spec.sampling, seed=spec.seed(row))
        sampling = replace(row_sampling, n=1, seed=row_sampling.seed_of("sample", sample))
        with error_context(f"id {block.id(row)!r}"):
            yield from job.client.generate(
                block.prompts[row].with_system(case.system),
                steers=case.steers,
                monitors=spec.monitors,
                vectors=job.sets,
                template_options=spec.template_options,
                bos=task.spec.bos,  # an SAE may have turned it on
                **asdict(sampling),
            )

    # Each screen is the indices of its cases. They are split evenly: four cases make two and two.
    screens = np.array_split(range(len(cases)), math.ceil(len(cases) / _MOST_SIDE_BY_SIDE))
    rows = [row for row in task.rows if row not in task.skipped]
    for row, sample, screen in product(rows, range(spec.sampling.n), screens):
        shown = [cases[index] for index in screen]
        columns = [TextColumn(case.title, case.steers, stream(row, sample, case)) for case in shown]
        show_columns(block.prompts[row], columns, spec.monitors, sample if spec.sampling.n > 1 else None)
