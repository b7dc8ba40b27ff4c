"""The manipulation checks over a run, and the same checks where a factor is asked about and on the story's tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from steerline_analysis.phases.manipulation import FactorCorrelations, follows_own_factor, follows_truth
from steerline_analysis.phases.purify import purify_if_distinct
from steerline_analysis.phases.regression import project
from steerline_analysis.run.jobs import ASKED, STORY, readout_vignettes
from steerline_analysis.run.pipeline import Pipeline
from steerline_analysis.run.tables import stacked
from steerline_analysis.statistics.inference import Floats
from steerline_analysis.study.data import levels_of
from steerline_analysis.study.file import VIGNETTES, StudyFile
from steerline_analysis.summary_fields import Correlations, ManipulationSummary


@dataclass(frozen=True)
class ManipulationAssessment:
    summary: ManipulationSummary
    tables: dict[str, pl.DataFrame]


def check_manipulations(
    pipeline: Pipeline, projections: Mapping[str, Floats], late: Sequence[int]
) -> ManipulationAssessment:
    """Returns the checks of the rating, and of the `projections` [vignettes, layers] that eq. 4 was fitted to."""
    spec = pipeline.spec
    tested_layer = pipeline.choice.tested
    of_rating = _check_rating(spec, pipeline.vignettes)
    by_readout = {"target": _check_projections(spec, pipeline.vignettes, projections, spec.terms)}
    if pipeline.readout_jobs:
        subset = readout_vignettes(pipeline.study)
        by_readout["asked"] = _check_projections(spec, subset, _projections_where_asked(pipeline), spec.factor_names)
        by_readout["story"] = _check_projections(spec, subset, _projections_on_the_story(pipeline), spec.factor_names)
    summary = ManipulationSummary(
        rating=of_rating.mean_over([0]),
        tested=_means_over(by_readout["target"], [tested_layer]),
        late={readout: _means_over(checks, late) for readout, checks in by_readout.items()},
    )

    readouts = pl.concat(
        check.table().select(pl.lit(concept).alias("measure"), pl.lit(readout).alias("readout"), pl.all())
        for readout, checks in by_readout.items()
        for concept, check in checks.items()
    )
    rating_rows = stacked({"rating": of_rating.table().with_columns(layer=None)}, "measure")
    tested_rows = readouts.filter(readout="target", layer=tested_layer).drop("readout")
    manipulation = pl.concat([rating_rows, tested_rows], how="vertical_relaxed")
    return ManipulationAssessment(summary, {"manipulation": manipulation, "readouts": readouts})


def _check_rating(spec: StudyFile, vignettes: pl.DataFrame) -> FactorCorrelations:
    """The rating belongs to no layer, and is checked as a measure whose only layer is 0."""
    return follows_truth(
        measure=vignettes["rating"].to_numpy()[:, None],
        truth=vignettes["truth"].to_numpy(),
        levels=levels_of(vignettes, spec.factor_names),
        families=vignettes["family"].to_numpy(),
        bound=spec.bounds.manipulation_r,
    )


def _check_projections(
    spec: StudyFile, vignettes: pl.DataFrame, projections: Mapping[str, Floats], varied: Sequence[str]
) -> dict[str, FactorCorrelations]:
    """Returns each concept's check. `varied` names the terms that vary within the families of these vignettes."""
    levels = levels_of(vignettes, varied)
    families = vignettes["family"].to_numpy()
    bound = spec.bounds.manipulation_r
    checks = {}
    for concept, projection in projections.items():
        if concept == spec.target.name:
            checks[concept] = follows_truth(projection, vignettes["truth"].to_numpy(), {}, families, bound)
        else:
            checks[concept] = follows_own_factor(projection, concept, levels, families, bound)
    return checks


def _means_over(checks: Mapping[str, FactorCorrelations], layers: Sequence[int]) -> dict[str, Correlations]:
    return {concept: check.mean_over(layers) for concept, check in checks.items()}


def _projections_where_asked(pipeline: Pipeline) -> dict[str, Floats]:
    """Returns each factor's purified projection [vignettes, layers], under that factor's own question."""
    pure = pipeline.purification.directions
    return {
        name: project(pipeline.states(pipeline.readout_jobs[name + ASKED]), pure[name])
        for name in pipeline.spec.factor_names
    }


def _projections_on_the_story(pipeline: Pipeline) -> dict[str, Floats]:
    """Returns the target's and the factors' projections [vignettes, layers], on the story's tokens with no question."""
    raw = pipeline.story_directions
    states = pipeline.states(pipeline.readout_jobs[VIGNETTES + STORY])
    pure = purify_if_distinct({name: raw[name] for name in pipeline.spec.factor_names})
    return {name: project(states, directions) for name, directions in (raw | pure).items()}
