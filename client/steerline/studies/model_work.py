"""Doing the model work that a study's analysis asks for."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import polars as pl

import steerline as sl
from steerline.runner.checks import too_long
from steerline_analysis.report.outputs import write_findings
from steerline_analysis.run.folder import ModelIdentity, RunFolder
from steerline_analysis.run.jobs import CasesJob, Job, LensJob, RateJob, ReadJob, StatesJob, SweepJob
from steerline_analysis.run.pipeline import Pipeline
from steerline_analysis.run.sweep_plan import most_steered_scores
from steerline_analysis.study.data import Study
from steerline_analysis.study.prompts import spellings
from steerline_cli.output.progress import progress
from steerline_data.errors import SteerlineError, error_context


def run_study(
    client: sl.Client, study: Study, out: Path, template_options: dict[str, Any], say: Callable[[str], None]
) -> dict[str, Any]:
    """Does whatever work `out` lacks, writes the findings, and returns their summary."""
    info = client.info()
    model = ModelIdentity(
        name=info.model, revision=info.revision, dtype=info.dtype, layers=info.layers, hidden=info.hidden
    )
    run = RunFolder.begin(out, study, model, info.engine, template_options, info.architecture)
    pipeline = Pipeline(run)
    for title, stage in pipeline.stages():
        for job in stage:
            run.prepare(job)
        if jobs := [job for job in stage if not run.holds(job)]:
            reused = f" {len(stage) - len(jobs)} of its {len(stage)} jobs are already done." * (len(jobs) < len(stage))
            say(f"{title}: {_size(client, run, jobs)}.{reused}")
            _do_all(client, run, jobs, title)
    say("Analysing and drawing.")
    return write_findings(pipeline)


def label_choices(client: sl.Client, job: ReadJob, template_options: dict[str, Any] | None = None) -> list[str]:
    """Each label's shortest spellings, among those that leave the prompt's last token in place."""
    tokenize = partial(client.tokenize, job.prompts[:1], template_options=template_options)
    length = tokenize()[0].count
    usable = []
    for label in (job.labels.positive, job.labels.negative):
        tokens = {spelling: tokenize([spelling])[0] for spelling in spellings(label)}
        sizes = {spelling: found.choice_tokens[0] for spelling, found in tokens.items() if found.count == length}
        usable.append([spelling for spelling, size in sizes.items() if size == min(sizes.values())])
    choices: list[str] = []
    for spelling in (spelling for both in zip_longest(*usable) for spelling in both if spelling):
        try:
            tokenize([*choices, spelling])
        except SteerlineError:
            continue  # its tokens repeat or begin another spelling's, as with a tokenizer that ignores case
        choices.append(spelling)
    if not all(set(label) & set(choices) for label in usable):
        raise SteerlineError(
            f"the model's tokenizer cannot tell {job.labels.positive!r} from {job.labels.negative!r} after the "
            "question without changing its last token; end the answer with a whole word, or choose other labels"
        )
    return choices


def _size(client: sl.Client, run: RunFolder, jobs: Sequence[Job]) -> str:
    prompts, model = sum(len(job.prompts) for job in jobs), run.manifest.model
    if any(isinstance(job, SweepJob | CasesJob | LensJob) for job in jobs):
        scores = sum(len(job.prompts) * job.steers for job in jobs if isinstance(job, SweepJob | CasesJob))
        return f"{scores:,} steered scores on {prompts:,} prompts"
    tokens = 0
    for job in jobs:
        with error_context(job.name):
            counted = client.tokenize(job.prompts, template_options=run.manifest.template_options)
            if ids := [str(prompt.id) for prompt, one in zip(job.prompts, counted, strict=True) if one.too_long]:
                raise SteerlineError(f"{too_long(client.info(), ids)}; shorten them")
            tokens += sum(one.count for one in counted)
    stored = sum(len(job.prompts) for job in jobs if not isinstance(job, RateJob)) * model.layers * model.hidden * 4
    size = f"{prompts:,} prompts of {tokens:,} tokens before shared prefixes"
    size += f", and up to {stored / 1e6:,.0f} MB of activations"
    if any(isinstance(job, ReadJob | RateJob) for job in jobs):
        size += f". Up to {most_steered_scores(run.study, model.layers):,} steered scores follow"
    return size


def _do_all(client: sl.Client, run: RunFolder, jobs: Sequence[Job], title: str) -> None:
    total, before = sum(len(job.prompts) for job in jobs), 0
    with progress(title) as report:

        def advance(done: int, _: int) -> None:
            report(before + done, total)

        for job in jobs:
            with error_context(job.name):
                _do(client, run, job, advance)
            before += len(job.prompts)


def _do(client: sl.Client, run: RunFolder, job: Job, advance: Callable[[int, int], None]) -> None:
    folders, options = [run.path / folder for folder in job.folders], run.manifest.template_options
    common: dict[str, Any] = {"template_options": options, "progress": advance}
    if isinstance(job, ReadJob):
        choices = label_choices(client, job, options)
        client.dump(job.prompts, folders[0], layers="all", choices=choices, scores_out=folders[1], **common)
    elif isinstance(job, StatesJob):
        client.dump(job.prompts, folders[0], layers="all", positions=job.positions, pool="mean", **common)
    elif isinstance(job, RateJob):
        client.dump_scores(job.prompts, job.choices, folders[0], **common)
    elif isinstance(job, LensJob):
        run.write_lens(job, _lens(client, job))
    elif isinstance(job, CasesJob):
        cases = {name: [steer] for name, steer in job.cases.items()}
        common |= {"values": job.values, "logprobs": job.logprobs}
        client.dump_sweep(job.prompts, job.choices, job.vectors, folders[0], cases=cases, **common)
    else:
        client.dump_sweep(
            job.prompts,
            job.choices,
            job.vectors,
            folders[0],
            alphas=job.alphas,
            layers=job.layers,
            op=job.op,
            scale=job.scale,
            positions=job.positions,
            values=job.values,
            logprobs=job.logprobs,
            **common,
        )


def _lens(client: sl.Client, job: LensJob) -> pl.DataFrame:
    """It has no rows where the engine has no lens."""
    if "lens" not in client.info().readouts:
        tokens = pl.List(pl.String)
        return pl.DataFrame(schema={"vector": pl.String, "layer": pl.Int32, "promotes": tokens, "demotes": tokens})
    up, down = (client.lens(vectors, job.tokens) for vectors in (job.vectors, -job.vectors))
    return up.select("vector", "layer", promotes="top_tokens").join(
        down.select("vector", "layer", demotes="top_tokens"), on=["vector", "layer"], maintain_order="left"
    )
