"""Phase III over a run: eq. 4 at every layer, its nulls, the design's weights, and its means over the late layers.

The late layers are fixed in advance, so all families can test them.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl

from steerline_analysis.phases.depth import late_layers, relative_depth
from steerline_analysis.phases.design import DesignFit, cell_means, fit_design
from steerline_analysis.phases.null_directions import NullFits, fit_null_directions
from steerline_analysis.phases.regression import (
    Regression,
    interaction_weights,
    project,
    rating_weights,
    ratio_trend,
    regress_target,
)
from steerline_analysis.phases.resampling import ResampledFits, fit_resampled_directions
from steerline_analysis.run.pipeline import Pipeline
from steerline_analysis.run.tables import stacked
from steerline_analysis.statistics.inference import (
    ALL_FAMILIES,
    SCALED_ONCE,
    Estimate,
    Flags,
    Floats,
    central_band,
    exceeding_p,
    jackknife,
    jackknife_beta,
    jackknife_r,
    jackknife_r2,
)
from steerline_analysis.statistics.moments import within_families, z_scores
from steerline_analysis.study.data import levels_of
from steerline_analysis.study.file import VIGNETTES, StudyFile, Theory
from steerline_analysis.summary_fields import AgainstNull, Interaction, ProductBeta, Trend, WeightsSummary
from steerline_data.errors import SteerlineError


@dataclass(frozen=True)
class Weighing:
    summary: WeightsSummary
    tables: dict[str, pl.DataFrame]
    projections: dict[str, Floats]
    """[vignettes, layers], under the target's question: on the target's direction, and on each term's purified one."""


@dataclass(frozen=True)
class _Fits:
    target: Floats
    """[vignettes, layers]: the projections on the target's direction."""
    predictors: dict[str, Floats]
    """[vignettes, layers]: the projections on each term's purified direction."""
    late: Flags
    """[layers]: the late layers at which eq. 4 can be fitted."""
    regression: Regression
    null: NullFits
    resampled: ResampledFits
    products: dict[tuple[str, str], Floats]
    """[1 + families, 2, layers]: the beta of the product of every two factors."""
    design_of_projection: DesignFit
    design_of_rating: DesignFit
    """The rating belongs to no layer, and is fitted as a measure whose only layer is 0."""

    def late_mean(self, values: Floats) -> Floats:
        """Returns the mean [...] over the late layers of `values` [..., layers]."""
        return np.asarray(values[..., self.late].mean(axis=-1))


def weigh(pipeline: Pipeline) -> Weighing:
    """Returns phase III's findings."""
    spec = pipeline.spec
    fits = _fit(pipeline)
    return Weighing(
        summary=_summary(spec, pipeline.vignettes, fits),
        tables=_tables(spec, pipeline.vignettes, fits),
        projections={spec.target.name: fits.target, **fits.predictors},
    )


def _fit(pipeline: Pipeline) -> _Fits:
    spec = pipeline.spec
    vignettes = pipeline.vignettes
    families = vignettes["family"].to_numpy()
    truth = vignettes["truth"].to_numpy()
    states = pipeline.states(pipeline.read_jobs[VIGNETTES])
    target = project(states, pipeline.raw_directions[spec.target.name])
    predictors = {name: project(states, directions) for name, directions in pipeline.purification.directions.items()}

    regression = regress_target(target, predictors, truth, families)
    late = late_layers(len(regression.estimable)) & regression.estimable
    if not late.any():
        raise SteerlineError("The vignettes' projections are constant or collinear in the model's whole second half.")
    target_pairs = pipeline.readings[spec.target.name].kept_differences
    term_pairs = {name: pipeline.readings[name].kept_differences for name in spec.terms}
    levels = levels_of(vignettes, spec.terms)
    return _Fits(
        target=target,
        predictors=predictors,
        late=late,
        regression=regression,
        null=fit_null_directions(states, target, term_pairs, spec.settings.seed),
        resampled=fit_resampled_directions(states, truth, [target_pairs, *term_pairs.values()], spec.settings.seed),
        products=interaction_weights(target, predictors, spec.factor_names, families),
        design_of_projection=fit_design(z_scores(target), levels, spec.factor_names, families),
        design_of_rating=fit_design(vignettes["rating"].to_numpy()[:, None], levels, spec.factor_names, families),
    )


def _summary(spec: StudyFile, vignettes: pl.DataFrame, fits: _Fits) -> WeightsSummary:
    regression = fits.regression
    late = np.flatnonzero(fits.late).tolist()
    r2 = jackknife_r2(fits.late_mean(regression.r2), fits.late_mean(fits.resampled.r2))
    r_truth = jackknife_r(fits.late_mean(regression.r_truth), fits.late_mean(fits.resampled.r_truth))
    rating_r_truth = np.corrcoef(vignettes["rating"].to_numpy(), vignettes["truth"].to_numpy())[0, 1]
    late_inflation = regression.table.filter(pl.col("layer").is_in(late))["vif"].to_numpy()
    within = within_families(z_scores(fits.target[:, fits.late]), vignettes["family"].to_numpy())
    products: list[ProductBeta] = [
        {"factors": list(factors), **jackknife_beta(fits.late_mean(beta)).as_dict()}
        for factors, beta in fits.products.items()
    ]
    design = {"projection": fits.design_of_projection.mean_over(late), "rating": fits.design_of_rating.mean_over([0])}
    interactions: list[Interaction] = [
        {"factors": [first, second], "measure": measure, **terms[f"{first} x {second}"]["effect"]}
        for first, second in combinations(spec.factor_names, 2)
        for measure, terms in design.items()
    ]
    return WeightsSummary(
        layers=late,
        degenerate_layers=np.flatnonzero(~regression.estimable).tolist(),
        beta={term: _late_beta(fits, term) for term in spec.terms},
        r2=_against_null(r2, fits.late_mean(fits.null.r2)),
        r_truth=r_truth.as_dict(),
        rating_r_truth=float(rating_r_truth),
        largest_vif=float(late_inflation.max()),
        products=products,
        design=design,
        between_families=float(1 - within.var(axis=0).mean()),
        interactions=interactions,
        trend=_trend(fits, spec.theory) if spec.theory else None,
    )


def _late_beta(fits: _Fits, term: str) -> AgainstNull:
    i = fits.regression.terms.index(term)
    beta = jackknife_beta(fits.late_mean(fits.regression.beta[..., i]), fits.late_mean(fits.resampled.beta[..., i]))
    return _against_null(beta, fits.late_mean(fits.null.beta[..., i]))


def _against_null(estimate: Estimate, draws: Floats) -> AgainstNull:
    band = central_band(draws)
    p_null = exceeding_p(estimate.value, draws)
    return {**estimate.as_dict(), "null_low": float(band.low), "null_high": float(band.high), "p_null": float(p_null)}


def _trend(fits: _Fits, theory: Theory) -> Trend:
    depth = relative_depth(len(fits.late))[fits.late]
    # The terms are in the same order in the regression and in the design.
    trigger = fits.regression.terms.index(theory.trigger)
    amplifier = fits.regression.terms.index(theory.amplifier)

    def slope(weights: Floats) -> Floats:
        late = weights[..., fits.late, :]  # [..., late layers, terms]
        return ratio_trend(late[..., trigger], late[..., amplifier], depth)

    def final_lead(weights: Floats) -> Floats:
        last = weights[..., np.flatnonzero(fits.late)[-1], :]  # [..., terms]
        return np.asarray(last[..., amplifier] - last[..., trigger])

    return Trend(
        design_slope=jackknife(slope(fits.design_of_projection.weights)).as_dict(),
        design_final_lead=jackknife(final_lead(fits.design_of_projection.weights)).as_dict(),
        slope=jackknife_beta(slope(fits.regression.beta), slope(fits.resampled.beta)).as_dict(),
        final_lead=jackknife_beta(final_lead(fits.regression.beta), final_lead(fits.resampled.beta)).as_dict(),
    )


def _tables(spec: StudyFile, vignettes: pl.DataFrame, fits: _Fits) -> dict[str, pl.DataFrame]:
    families = vignettes["family"].to_numpy()
    ratings = vignettes["rating"].to_numpy()
    measures = {"projection": z_scores(fits.target[:, fits.late]).mean(axis=1), "rating": ratings}
    designs = {
        "projection": fits.design_of_projection.table(),
        "rating": fits.design_of_rating.table().with_columns(layer=None),
    }
    tables = {
        "regression": fits.regression.table.hstack(_null_columns(fits.regression, fits.null)),
        "rating_regression": rating_weights(ratings, fits.predictors, families),
        "cells": cell_means(measures, levels_of(vignettes, spec.factor_names), families),
        "design": stacked(designs, "measure"),
    }
    if fits.products:
        tables["interaction"] = pl.concat(_product_table(factors, beta) for factors, beta in fits.products.items())
    return tables


def _null_columns(regression: Regression, null: NullFits) -> pl.DataFrame:
    """Returns the null bands and p-values, in the order of the regression's table: term after term."""
    beta_band = central_band(null.beta)  # [layers, terms]
    beta_p = exceeding_p(regression.beta[ALL_FAMILIES, SCALED_ONCE], null.beta)
    r2_band = central_band(null.r2)  # [layers]
    r2_p = exceeding_p(regression.r2[ALL_FAMILIES], null.r2)
    return pl.concat(
        pl.DataFrame(
            {
                "null_low": beta_band.low[:, i],
                "null_high": beta_band.high[:, i],
                "p_null": beta_p[:, i],
                "r2_null_low": r2_band.low,
                "r2_null_high": r2_band.high,
                "r2_p_null": r2_p,
            }
        )
        for i in range(len(regression.terms))
    ).fill_nan(None)


def _product_table(factors: tuple[str, str], replicates: Floats) -> pl.DataFrame:
    beta = jackknife_beta(replicates)
    return pl.DataFrame(
        {
            "layer": np.arange(len(beta.value)),
            "term": " x ".join(factors),
            "beta": beta.value,
            "low": beta.low,
            "high": beta.high,
            "p_family": beta.p,
        }
    ).fill_nan(None)
