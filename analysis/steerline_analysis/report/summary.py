"""Gathering a run's findings: the summary, the tables and the directions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from steerline_analysis.phases.depth import early_layers, late_layers
from steerline_analysis.phases.directions import same_layer_hits
from steerline_analysis.phases.purify import cosine_table
from steerline_analysis.phases.steering import PURE
from steerline_analysis.report.claims import judge_claims
from steerline_analysis.report.conclusions import conclude, short_answers
from steerline_analysis.report.findings import describe
from steerline_analysis.run.held_out import assess_steering
from steerline_analysis.run.jobs import STORY
from steerline_analysis.run.pipeline import Pipeline, Reading
from steerline_analysis.run.readouts import check_manipulations
from steerline_analysis.run.weighing import weigh
from steerline_analysis.statistics.inference import mean_of, share_of
from steerline_data.vectors import Vectors

FORMAT = 2


@dataclass(frozen=True)
class Findings:
    summary: dict[str, Any]
    """NaN here is null in summary.json."""
    tables: dict[str, pl.DataFrame]
    directions: Vectors


def gather(pipeline: Pipeline) -> Findings:
    for _, stage in pipeline.stages():
        pipeline.run.require(stage)
    spec, manifest, vignettes = pipeline.spec, pipeline.run.manifest, pipeline.vignettes
    readings, purification = pipeline.readings, pipeline.purification
    weighing = weigh(pipeline)
    checks, check_tables = check_manipulations(pipeline, weighing.projections, weighing.summary["layers"])
    lens = pipeline.run.read_lens(pipeline.lens) if pipeline.lens else pl.DataFrame()
    steering, steering_tables = assess_steering(pipeline)
    late = purification.table.filter(pl.col("layer").is_in(np.flatnonzero(late_layers(manifest.model.layers)).tolist()))

    summary = {
        "format_version": FORMAT,
        "title": spec.title,
        "model": manifest.model.model_dump(),
        "template_options": manifest.template_options,
        "run_format": manifest.format_version,
        "target": spec.target.name,
        "factors": spec.factor_names,
        "placebos": spec.placebo_names,
        "matched_placebos": spec.matched_names,
        "questions": spec.question_kinds,
        "settings": spec.settings.model_dump(),
        "bounds": spec.bounds.model_dump(),
        "study_hash": "-".join(job.hash[:8] for job in (*pipeline.reads.values(), pipeline.rate)),
        "controls": [control.model_dump() for control in spec.control_questions],
        "families": len(pipeline.study.families),
        "vignettes": len(vignettes),
        "reading": {name: _reading_summary(reading, spec.bounds.accuracy) for name, reading in readings.items()},
        "purifying": {name: {"late_norm_kept": late.filter(concept=name)["norm_kept"].mean()} for name in spec.terms},
        "manipulation": checks,
        "weights": weighing.summary,
        "rating": {
            "median": vignettes["rating"].median(),
            "mass": vignettes["mass"].mean(),
            "steered": int(vignettes["steered"].sum()),
            "low_set": len(vignettes.filter(set="low")),
            "low_by_truth": len(vignettes.filter(pl.col("truth") <= spec.rating.low_set.truth)),
            "high_set": len(vignettes.filter(set="high")),
            "high_by_truth": len(vignettes.filter(pl.col("truth") >= spec.rating.high_set.truth)),
        },
        "steering": steering,
        "sweeps": {name: job.folders[0] for name, job in pipeline.sweeps.items()},
        "lens": lens.filter(layer=pipeline.choice.tested).to_dicts() if len(lens) else [],
    }
    summary["claims"] = judge_claims(spec, summary)
    summary["conclusions"] = conclude(spec, summary)
    summary |= {"answers": short_answers(spec, summary), "findings": describe(spec, summary)}
    tables = {
        "pairs": _by_concept({name: reading.pairs for name, reading in readings.items()}),
        "accuracy": _by_concept({name: reading.extraction.accuracy for name, reading in readings.items()}),
        "transfer": _by_concept({name: _transfer_table(reading) for name, reading in readings.items()}),
        "purification": purification.table,
        "cosines": cosine_table(
            {name: pipeline.raw[name] for name in (spec.target.name, *spec.terms)}, purification.directions
        ),
        "vignettes": vignettes,
    }
    if len(lens):
        tables["lens"] = lens
    method = f"unit mean difference; {PURE}: the other factors projected out; {STORY}: on the story's own tokens"
    metadata = {"model": manifest.model.name, "method": method}
    if manifest.architecture:
        metadata |= {"architecture": manifest.architecture, "model_layers": str(manifest.model.layers)}
    directions = Vectors(
        pipeline.directions | {name + STORY: rows for name, rows in pipeline.story_directions.items()},
        metadata,
    )
    return Findings(summary, tables | check_tables | weighing.tables | steering_tables, directions)


def _reading_summary(reading: Reading, bound: float) -> dict[str, Any]:
    hits = reading.extraction.hits
    layers = hits.shape[1]
    late = same_layer_hits(hits)[:, late_layers(layers)].mean(axis=1)
    carried = hits[:, early_layers(layers)][:, :, late_layers(layers)].mean(axis=(1, 2))
    start = int(np.flatnonzero(reading.extraction.accuracy["accuracy"].to_numpy() < bound).max(initial=-1)) + 1
    return {
        "pairs": len(reading.pairs),
        "kept": reading.pairs["kept"].sum(),
        "mass": reading.pairs["mass"].mean(),
        "readable_from": start if start < layers else None,
        "late_accuracy": share_of(late).as_dict(),
        "transfer_loss": mean_of(late - carried).as_dict(),
    }


def _transfer_table(reading: Reading) -> pl.DataFrame:
    accuracy = reading.extraction.hits.mean(axis=0)
    trained, tested = np.indices(accuracy.shape)
    return pl.DataFrame({"from_layer": trained.ravel(), "layer": tested.ravel(), "accuracy": accuracy.ravel()})


def _by_concept(tables: dict[str, pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(table.select(pl.lit(name).alias("concept"), pl.all()) for name, table in tables.items())
