"""Gathering a run's findings: the summary, the tables and the directions."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from steerline_analysis.phases.depth import early_layers, late_layers
from steerline_analysis.phases.directions import same_layer_hits
from steerline_analysis.phases.purify import cosine_table
from steerline_analysis.phases.steering import PURE
from steerline_analysis.report.claims import judge_claims
from steerline_analysis.report.conclusions import conclude
from steerline_analysis.report.findings import describe
from steerline_analysis.report.headline import headline
from steerline_analysis.run.held_out import assess_steering
from steerline_analysis.run.interchange import assess_interchange
from steerline_analysis.run.jobs import STORY
from steerline_analysis.run.pipeline import ConceptReading, Pipeline
from steerline_analysis.run.readouts import check_manipulations
from steerline_analysis.run.tables import column_mean, stacked
from steerline_analysis.run.weighing import weigh
from steerline_analysis.statistics.inference import mean_of, share_of
from steerline_analysis.summary_fields import (
    FactorInterchange,
    LensTokens,
    ManipulationSummary,
    Measurements,
    ModelSummary,
    PurifyingSummary,
    RatingSummary,
    ReadingSummary,
    SteeringSummary,
    StudySummary,
    WeightsSummary,
)
from steerline_data.vectors import Vectors

FORMAT = 3


@dataclass(frozen=True)
class Findings:
    summary: StudySummary
    """NaN here is null in summary.json."""
    tables: dict[str, pl.DataFrame]
    directions: Vectors


def gather(pipeline: Pipeline) -> Findings:
    """Runs the phases over a run that holds all of its model work, and judges the claims."""
    for _, jobs in pipeline.stages():
        pipeline.run.require(jobs)
    spec = pipeline.spec
    weighing = weigh(pipeline)
    manipulation = check_manipulations(pipeline, weighing.projections, weighing.summary["layers"])
    lens = pipeline.run.read_lens(pipeline.lens_job) if pipeline.lens_job else pl.DataFrame()
    steering = assess_steering(pipeline)
    interchange = assess_interchange(pipeline.interchange)

    measurements = _measurements(
        pipeline, manipulation.summary, weighing.summary, steering.summary, interchange.summary, lens
    )
    claims = judge_claims(pipeline.study, measurements)
    summary: StudySummary = {
        **measurements,
        "headline": headline(pipeline.study, measurements, claims),
        "claims": claims,
        "conclusions": conclude(claims),
        "findings": describe(spec, measurements),
    }
    tables = _direction_tables(pipeline)
    tables["vignettes"] = pipeline.vignettes
    if not lens.is_empty():
        tables["lens"] = lens
    tables |= manipulation.tables | weighing.tables | steering.tables | interchange.tables
    return Findings(summary, tables, _vector_set(pipeline))


def _measurements(
    pipeline: Pipeline,
    manipulation: ManipulationSummary,
    weights: WeightsSummary,
    steering: SteeringSummary,
    interchange: dict[str, FactorInterchange],
    lens: pl.DataFrame,
) -> Measurements:
    spec = pipeline.spec
    manifest = pipeline.run.manifest
    model = manifest.model
    unsteered_jobs = [*pipeline.read_jobs.values(), pipeline.rate_job]
    return Measurements(
        format_version=FORMAT,
        title=spec.title,
        model=ModelSummary(
            name=model.name, revision=model.revision, dtype=model.dtype, layers=model.layers, hidden=model.hidden
        ),
        template_options=manifest.template_options,
        run_format=manifest.format_version,
        target=spec.target.name,
        factors=spec.factor_names,
        placebos=spec.placebo_names,
        matched_placebos=spec.matched_names,
        questions=spec.question_kinds,
        settings=spec.settings.model_dump(),
        bounds=spec.bounds.model_dump(),
        study_hash="-".join(job.hash[:8] for job in unsteered_jobs),
        controls=[control.model_dump() for control in spec.control_questions],
        families=len(pipeline.study.families),
        vignettes=len(pipeline.vignettes),
        reading={name: _reading_summary(reading, spec.bounds.accuracy) for name, reading in pipeline.readings.items()},
        purifying={name: _purifying_summary(pipeline, name) for name in spec.terms},
        manipulation=manipulation,
        weights=weights,
        rating=_rating_summary(pipeline),
        steering=steering,
        interchange=interchange,
        span_fault=manifest.span_fault,
        sweeps={name: job.folders[0] for name, job in pipeline.sweeps.items()},
        lens=_lens_at(lens, pipeline.choice.tested),
    )


def _reading_summary(reading: ConceptReading, bound: float) -> ReadingSummary:
    hits = reading.extraction.hits  # [pairs, trained layer, tested layer]
    layers = hits.shape[-1]
    early, late = early_layers(layers), late_layers(layers)
    # Both are [pairs]: how often a pair is read rightly at the late layers.
    by_late_directions = same_layer_hits(hits)[:, late].mean(axis=1)
    by_early_directions = hits[:, early][:, :, late].mean(axis=(1, 2))
    under_bound = np.flatnonzero(reading.extraction.accuracy["accuracy"].to_numpy() < bound)
    readable_from = int(under_bound[-1]) + 1 if len(under_bound) else 0
    return ReadingSummary(
        pairs=len(reading.pairs),
        kept=int(reading.pairs["kept"].sum()),
        mass=column_mean(reading.pairs, "mass"),
        readable_from=readable_from if readable_from < layers else None,
        late_accuracy=share_of(by_late_directions).as_dict(),
        transfer_loss=mean_of(by_late_directions - by_early_directions).as_dict(),
    )


def _purifying_summary(pipeline: Pipeline, term: str) -> PurifyingSummary:
    late = np.flatnonzero(late_layers(pipeline.run.manifest.model.layers)).tolist()
    rows = pipeline.purification.table.filter(pl.col("layer").is_in(late), concept=term)
    return PurifyingSummary(late_norm_kept=column_mean(rows, "norm_kept"))


def _rating_summary(pipeline: Pipeline) -> RatingSummary:
    vignettes = pipeline.vignettes
    rating = pipeline.spec.rating
    return RatingSummary(
        median=vignettes.select(pl.median("rating")).item(),
        mass=column_mean(vignettes, "mass"),
        steered=int(vignettes["steered"].sum()),
        low_set=len(vignettes.filter(set="low")),
        low_by_truth=len(vignettes.filter(pl.col("truth") <= rating.low_set.truth)),
        high_set=len(vignettes.filter(set="high")),
        high_by_truth=len(vignettes.filter(pl.col("truth") >= rating.high_set.truth)),
    )


def _lens_at(lens: pl.DataFrame, layer: int) -> list[LensTokens]:
    return [
        LensTokens(vector=row["vector"], layer=layer, promotes=row["promotes"], demotes=row["demotes"])
        for row in lens.iter_rows(named=True)
        if row["layer"] == layer
    ]


def _direction_tables(pipeline: Pipeline) -> dict[str, pl.DataFrame]:
    """Returns the tables of phases I and II."""
    spec = pipeline.spec
    readings = pipeline.readings
    raw = {name: pipeline.raw_directions[name] for name in (spec.target.name, *spec.terms)}
    return {
        "pairs": stacked({name: reading.pairs for name, reading in readings.items()}, "concept"),
        "accuracy": stacked({name: reading.extraction.accuracy for name, reading in readings.items()}, "concept"),
        "transfer": stacked({name: _transfer_table(reading) for name, reading in readings.items()}, "concept"),
        "purification": pipeline.purification.table,
        "cosines": cosine_table(raw, pipeline.purification.directions),
    }


def _transfer_table(reading: ConceptReading) -> pl.DataFrame:
    accuracy = reading.extraction.hits.mean(axis=0)  # [trained layer, tested layer]
    trained, tested = np.indices(accuracy.shape)
    return pl.DataFrame({"from_layer": trained.ravel(), "layer": tested.ravel(), "accuracy": accuracy.ravel()})


def _vector_set(pipeline: Pipeline) -> Vectors:
    manifest = pipeline.run.manifest
    method = f"unit mean difference; {PURE}: the other factors projected out; {STORY}: on the story's own tokens"
    metadata = {"model": manifest.model.name, "method": method}
    if manifest.architecture:
        metadata |= {"architecture": manifest.architecture, "model_layers": str(manifest.model.layers)}
    on_story = {name + STORY: directions for name, directions in pipeline.story_directions.items()}
    return Vectors(pipeline.directions | on_story, metadata)
