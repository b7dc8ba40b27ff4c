"""Doing the model work that a study's analysis asks for."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import steerline as sl
from steerline_analysis.jobs import Job, RateJob, ReadJob, SweepJob
from steerline_analysis.outputs import write_findings
from steerline_analysis.pipeline import Pipeline
from steerline_analysis.prompts import spellings
from steerline_analysis.run_folder import ModelIdentity, RunFolder
from steerline_analysis.study import Study
from steerline_analysis.sweep_plan import most_steered_scores
from steerline_cli.progress import progress
from steerline_cli.prompts import refuse_too_long
from steerline_data.errors import SteerlineError, about

_STAGES = ("Reading pairs and vignettes", "Steering every layer", "Testing the chosen layer")


def run_study(client: sl.Client, study: Study, out: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Does whatever work `out` lacks, writes the findings, and returns their summary."""
    info = client.info()
    model = ModelIdentity(
        name=info.model, revision=info.revision, dtype=info.dtype, layers=info.layers, hidden=info.hidden
    )
    run = RunFolder.begin(out, study, model, info.engine)
    pipeline = Pipeline(run)
    for title, stage in zip(_STAGES, pipeline.stages(), strict=True):
        for job in stage:
            run.prepare(job)
        if jobs := [job for job in stage if not run.holds(job)]:
            reused = f" {len(stage) - len(jobs)} of its {len(stage)} jobs are already done." * (len(jobs) < len(stage))
            say(f"{title}: {_size(client, run, jobs)}.{reused}")
            _do_all(client, run, jobs, title)
    say("Analysing and drawing.")
    return write_findings(pipeline)


def label_choices(client: sl.Client, job: ReadJob) -> list[str]:
    """Each label's shortest spellings, among those that leave the prompt's last token in place."""
    prompt = job.prompts[:1]
    length = client.tokenize(prompt)[0].count
    usable = []
    for label in (job.labels.positive, job.labels.negative):
        tokens = {spelling: client.tokenize(prompt, [spelling])[0] for spelling in spellings(label)}
        sizes = {spelling: found.choice_tokens[0] for spelling, found in tokens.items() if found.count == length}
        usable.append([spelling for spelling, size in sizes.items() if size == min(sizes.values())])
    choices: list[str] = []
    for spelling in (spelling for both in zip_longest(*usable) for spelling in both if spelling):
        try:
            client.tokenize(prompt, [*choices, spelling])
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
    if sweeps := [job for job in jobs if isinstance(job, SweepJob)]:
        scores = sum(len(job.prompts) * len(job.vectors) * len(job.layers) * len(job.alphas) for job in sweeps)
        return f"{scores:,} steered scores on {prompts:,} prompts"
    tokens = 0
    for job in jobs:
        with about(job.name):
            tokens += refuse_too_long(client, job.prompts)
    stored = sum(len(job.prompts) for job in jobs if isinstance(job, ReadJob)) * model.layers * model.hidden * 4
    return (
        f"{prompts:,} prompts of {tokens:,} tokens before shared prefixes, and up to {stored / 1e6:,.0f} MB of "
        f"activations. Up to {most_steered_scores(run.study, model.layers):,} steered scores follow"
    )


def _do_all(client: sl.Client, run: RunFolder, jobs: Sequence[Job], title: str) -> None:
    total, before = sum(len(job.prompts) for job in jobs), 0
    with progress(title) as report:

        def advance(done: int, _: int) -> None:
            report(before + done, total)

        for job in jobs:
            with about(job.name):
                _do(client, job, [run.path / folder for folder in job.folders], advance)
            before += len(job.prompts)


def _do(client: sl.Client, job: Job, folders: Sequence[Path], advance: Callable[[int, int], None]) -> None:
    if isinstance(job, ReadJob):
        choices = label_choices(client, job)
        client.dump(job.prompts, folders[0], layers="all", choices=choices, scores_out=folders[1], progress=advance)
    elif isinstance(job, RateJob):
        client.dump_scores(job.prompts, job.choices, folders[0], progress=advance)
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
            progress=advance,
        )
