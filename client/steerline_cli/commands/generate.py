"""`steerline generate`"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from steerline_cli.flags import options, prompts
from steerline_cli.flags.cases import CaseFlags
from steerline_cli.flags.groups import with_flag_groups
from steerline_cli.flags.sampling import SamplingFlags
from steerline_cli.jobs import write_folder
from steerline_cli.output.progress import progress
from steerline_cli.output.rows import say_written, show_first
from steerline_data.errors import SteerlineError, error_context

if TYPE_CHECKING:
    import steerline as sl

_SIDE_BY_SIDE = 3
_FILE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".txt", ".xlsx", ".arrow")  # which no one means as a folder


@with_flag_groups
def generate(
    files: prompts.PromptFiles = None,
    *,
    vectors: options.VectorFiles = None,
    sae: options.Saes = None,
    steer: options.Steers = None,
    monitor: Annotated[
        list[str] | None,
        Option(
            metavar="JSON", help='Such as \'{"vector": "v", "layer": 12, "above": 30}\'. The first colours the text.'
        ),
    ] = None,
    compare: Annotated[bool, Option("--compare", help="Show plain and steered output side by side.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write the texts to a folder, or to one .parquet file. The same command resumes."),
    ] = None,
    skip_too_long: options.SkipTooLong = False,
    sampled: SamplingFlags,
    experiment: CaseFlags,
    served: options.ModelFlags,
    ray: options.Ray = None,
    ray_workers: options.RayWorkers = None,
    source: prompts.PromptFlags,
    keep: prompts.Keep = None,
    show_tokens: prompts.ShowTokens = False,
) -> None:
    """Continue each prompt under steers or cases, watched by monitors."""
    import numpy as np

    from steerline.client import wait
    from steerline.runner import sinks
    from steerline.runner.generations import cases_of
    from steerline_cli.flags.single_file import check_out
    from steerline_cli.output.token_view import show_streams
    from steerline_data.generating import Monitor
    from steerline_data.specs import GenerateSpec
    from steerline_data.store.single_file import work_folder

    inputs = source.inputs(files)
    steers, held = options.parse_steers(steer), options.load_vectors(vectors, sae)
    with error_context("--monitor"):
        monitors = [Monitor.from_json(text) for text in monitor or ()]
    cases = experiment.read(held)
    if held and not steers and not monitors and not cases.steers:
        raise SteerlineError("--vectors or --sae alone does nothing; add a --steer, --cases, --alphas or a --monitor")
    if compare and (out or not steers):
        raise SteerlineError("--compare needs a --steer, and prints: leave --out out")
    sampling = sampled.read()
    if (compare or (cases.steers and not out)) and sampling.seed is None:  # else the sides would differ by chance
        sampling = replace(sampling, seed=random.getrandbits(32))
    file, folder = (out, None) if out and out.suffix == ".parquet" else (None, out)
    if ray and not folder:
        raise SteerlineError("--ray goes with --out DIR")
    if file or (folder and folder.suffix.lower() in _FILE_ENDINGS):
        check_out(file or folder or Path(), ".parquet", inputs)
    tabled = cases if folder or cases.steers else None
    spec = GenerateSpec(sampling, steers, monitors, tabled, template_options=source.template_options, bos=source.bos)
    corpus = prompts.read_corpus(inputs, source.format(), keep if out else None, folder)
    given, rows = corpus.first, corpus.first.listed()
    with served.resuming(work_folder(file) if file else folder).open(ray, ray_workers) as client:
        spec = replace(spec, cases=tabled and experiment.read(held, client.info()))
        each = cases_of(spec, client.info(), held)
        if show_tokens:
            show_first(client, rows, spec, held)
        if folder:
            ran, skipped = write_folder(client, spec, corpus, held, ("generate", folder), "Generating", skip_too_long)
            say_written(f"{ran * len(each) * sampling.n:,} texts", folder, skipped)
            return
        task = wait(client.runner.checked_task(spec, given, held, None, skip_too_long))
        if file:
            with progress("Generating") as report:
                wait(sinks.to_file(replace(task, progress=report), "generate", file))
            say_written(f"{(len(rows) - len(task.skipped)) * len(each) * sampling.n:,} texts", file, len(task.skipped))
            return

        def stream(row: int, sample: int, applied: Sequence["sl.Steer"]) -> Iterator["sl.Token"]:
            seed = replace(sampling, seed=spec.seed(row)).seed_of("sample", sample)
            asked: dict[str, Any] = vars(sampling) | {"n": 1, "seed": seed}
            asked |= {"template_options": spec.template_options, "bos": task.spec.bos}
            with error_context(f"id {given.id(row)!r}"):
                yield from client.generate(given.prompts[row], steers=applied, monitors=monitors, vectors=held, **asked)

        sides: list[tuple[str, list[sl.Steer]]] = [("plain", [])] if compare else []
        sides += [(case.name or "baseline", [*cases.background, *case.steers]) for case in each]
        screens = np.array_split(range(len(sides)), math.ceil(len(sides) / _SIDE_BY_SIDE))
        for row in (row for row in task.rows if row not in task.skipped):
            for sample, screen in product(range(sampling.n), screens):
                shown = [sides[at] for at in screen]
                streams = [(name, applied, stream(row, sample, applied)) for name, applied in shown]
                show_streams(given.prompts[row], streams, monitors, sample if sampling.n > 1 else None)
