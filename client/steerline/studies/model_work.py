"""Doing the model work that a study's analysis asks for."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import polars as pl

from steerline.client import Client
from steerline.counting import checked_token_total
from steerline.replica import ServerLost
from steerline.runner.task import OnProgress
from steerline.studies.running import OnLine, OnStageProgress
from steerline_analysis.report.outputs import write_findings
from steerline_analysis.run.folder import ModelIdentity, RunFolder
from steerline_analysis.run.interchange_plan import most_interchange_scores
from steerline_analysis.run.jobs import CasesJob, LensJob, RateJob, ReadJob, StatesJob, StudyJob, SweepJob
from steerline_analysis.run.pipeline import Pipeline
from steerline_analysis.run.sweep_plan import most_steered_scores
from steerline_analysis.study.contrasts import contrasts_of
from steerline_analysis.study.data import Study
from steerline_analysis.study.file import Labels
from steerline_analysis.study.prompts import rating_prompt, spellings
from steerline_data.errors import SteerlineError, error_context
from steerline_data.prompt import Prompt
from steerline_data.specs import TemplateOptions

_FLOAT32_BYTES = 4


def finish_run(
    client: Client, study: Study, out: Path, template_options: TemplateOptions, log: OnLine, progress: OnStageProgress
) -> dict[str, Any]:
    """Does whatever work `out` lacks, writes the findings, and returns their summary."""
    info = client.info()
    model = ModelIdentity(
        name=info.model, revision=info.revision, dtype=info.dtype, layers=info.layers, hidden=info.hidden
    )
    span_fault = _span_fault(client, study, template_options)
    run = RunFolder.begin(out, study, model, info.engine, template_options or {}, info.architecture, span_fault)
    pipeline = Pipeline(run)
    for title, stage in pipeline.stages():
        for job in stage:
            run.prepare(job)
        missing = [job for job in stage if not run.holds(job)]
        if not missing:
            continue
        line = f"{title}: {_describe_size(client, pipeline, missing)}."
        if len(missing) < len(stage):
            line += f" {len(stage) - len(missing)} of its {len(stage)} jobs are already done."
        log(line)
        _do_jobs(client, run, missing, partial(progress, title))
    log("Analysing and drawing.")
    return write_findings(pipeline)


def _span_fault(client: Client, study: Study, template_options: TemplateOptions) -> str | None:
    """Returns why the model's tokenizer or chat template cannot place a sentence, or None if it can."""
    vignette = contrasts_of(study, study.spec.factor_names[0])[0].high
    unmarked = rating_prompt(study.spec, vignette.id, vignette.text)
    marked = rating_prompt(study.spec, vignette.id, vignette.text, sentence=vignette.sentence)
    client.tokenize([unmarked], template_options=template_options)  # a fault that is not the span's stops the run
    try:
        client.tokenize([marked], template_options=template_options)
    except ServerLost:
        raise
    except SteerlineError as error:
        return str(error)
    return None


def label_choices(
    client: Client, prompt: Prompt, labels: Labels, template_options: TemplateOptions = None
) -> list[str]:
    """Returns the spellings of the two labels that are to be scored after `prompt`, positive and negative in turn."""
    positive = _shortest_spellings(client, prompt, labels.positive, template_options)
    negative = _shortest_spellings(client, prompt, labels.negative, template_options)
    choices: list[str] = []
    for spelling in chain.from_iterable(zip_longest(positive, negative)):
        if not spelling:
            continue
        try:
            client.tokenize([prompt], [*choices, spelling], template_options=template_options)
        except SteerlineError:
            continue  # its tokens repeat or begin another spelling's, as with a tokenizer that ignores case
        choices.append(spelling)
    if set(positive).isdisjoint(choices) or set(negative).isdisjoint(choices):
        raise SteerlineError(
            f"the model's tokenizer cannot tell {labels.positive!r} from {labels.negative!r} after the "
            "question without changing its last token; end the answer with a whole word, or choose other labels"
        )
    return choices


def _shortest_spellings(client: Client, prompt: Prompt, label: str, template_options: TemplateOptions) -> list[str]:
    """Returns the label's spellings of the fewest tokens, among those that leave the prompt's last token in place."""
    [alone] = client.tokenize([prompt], template_options=template_options)
    lengths = {}
    for spelling in spellings(label):
        [followed] = client.tokenize([prompt], [spelling], template_options=template_options)
        if followed.count == alone.count:
            lengths[spelling] = followed.choice_tokens[0]
    fewest = min(lengths.values(), default=0)
    return [spelling for spelling, length in lengths.items() if length == fewest]


def _describe_size(client: Client, pipeline: Pipeline, jobs: Sequence[StudyJob]) -> str:
    """Returns the size of a stage's jobs in words. A stage either steers the model, or reads it unsteered."""
    run = pipeline.run
    prompts = sum(len(job.prompts) for job in jobs)
    if any(isinstance(job, SweepJob | CasesJob | LensJob) for job in jobs):
        scores = sum(len(job.prompts) * job.steers for job in jobs if isinstance(job, SweepJob | CasesJob))
        return f"{scores:,} steered scores on {prompts:,} prompts"

    tokens = 0
    for job in jobs:
        with error_context(job.name):
            tokens += checked_token_total(client, job.prompts, run.manifest.template_options)
    model = run.manifest.model
    prompts_with_states = sum(len(job.prompts) for job in jobs if not isinstance(job, RateJob))
    megabytes = prompts_with_states * model.layers * model.hidden * _FLOAT32_BYTES / 1e6
    size = f"{prompts:,} prompts of {tokens:,} tokens before shared prefixes"
    size += f", and up to {megabytes:,.0f} MB of activations"
    if any(isinstance(job, ReadJob | RateJob) for job in jobs):
        scores = most_steered_scores(run.study, model.layers)
        if pipeline.has_interchange:
            scores += most_interchange_scores(run.study)
        size += f". Up to {scores:,} steered scores follow"
    return size


def _do_jobs(client: Client, run: RunFolder, jobs: Sequence[StudyJob], progress: Callable[[int, int], object]) -> None:
    """Does the jobs one after another, and counts their prompts as one total for `progress`."""
    total = sum(len(job.prompts) for job in jobs)
    done_in_earlier_jobs = 0

    def advance(done_in_job: int, _job_total: int | None) -> None:
        progress(done_in_earlier_jobs + done_in_job, total)

    for job in jobs:
        with error_context(job.name):
            _do_job(client, run, job, advance)
        done_in_earlier_jobs += len(job.prompts)


def _do_job(client: Client, run: RunFolder, job: StudyJob, progress: OnProgress) -> None:
    if isinstance(job, LensJob):
        run.write_lens(job, _lens_table(client, job))
        return
    options = run.manifest.template_options
    out = run.path / job.folders[0]
    match job:
        case ReadJob():
            states_folder, scores_folder = job.folders
            client.dump(
                job.prompts,
                run.path / states_folder,
                layers="all",
                choices=label_choices(client, job.prompts[0], job.labels, options),
                scores_out=run.path / scores_folder,
                template_options=options,
                progress=progress,
            )
        case StatesJob():
            client.dump(
                job.prompts,
                out,
                layers="all",
                positions=job.positions,
                pool="mean",
                template_options=options,
                # A mean leaves out position 0, which is all that a story of one token has.
                bos=any(tokens.count == 1 for tokens in client.tokenize(job.prompts, template_options=options)),
                progress=progress,
            )
        case RateJob():
            client.dump_scores(job.prompts, job.choices, out, template_options=options, progress=progress)
        case CasesJob():
            choices = job.choices
            if isinstance(choices, Labels):
                choices = label_choices(client, job.prompts[0], choices, options)
            client.dump_sweep(
                job.prompts,
                choices,
                job.vectors,
                out,
                cases={name: [steer] for name, steer in job.cases.items()},
                values=job.values,
                logprobs=job.logprobs,
                template_options=options,
                progress=progress,
            )
        case SweepJob():
            client.dump_sweep(
                job.prompts,
                job.choices,
                job.vectors,
                out,
                alphas=job.alphas,
                layers=job.layers,
                op=job.op,
                scale=job.scale,
                positions=job.positions,
                values=job.values,
                logprobs=job.logprobs,
                template_options=options,
                progress=progress,
            )


def _lens_table(client: Client, job: LensJob) -> pl.DataFrame:
    """Returns the tokens that each vector `promotes` and `demotes` at each layer; no rows if the engine has no lens."""
    if "lens" not in client.info().readouts:
        tokens = pl.List(pl.String)
        return pl.DataFrame(schema={"vector": pl.String, "layer": pl.Int32, "promotes": tokens, "demotes": tokens})
    promoted = client.lens(job.vectors, job.tokens).select("vector", "layer", promotes="top_tokens")
    demoted = client.lens(-job.vectors, job.tokens).select("vector", "layer", demotes="top_tokens")
    return promoted.join(demoted, on=["vector", "layer"], maintain_order="left")
