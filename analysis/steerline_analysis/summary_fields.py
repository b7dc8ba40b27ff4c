"""What a run's summary.json holds, key by key.

A float that the data cannot give is NaN in memory, and null in the file.
"""

from typing import Literal, NotRequired, TypedDict

from pydantic import JsonValue

from steerline_analysis.statistics.inference import Interval, IntervalWithP

Outcome = Literal["holds", "fails", "open"]
Verdict = Literal["supported", "not supported", "inconclusive", "not applicable"]


class ModelSummary(TypedDict):
    name: str
    revision: str
    dtype: str
    layers: int
    hidden: int


class ReadingSummary(TypedDict):
    """Phase I for one concept."""

    pairs: int
    kept: int
    mass: float
    """The mean probability that the model gives the two labels."""
    readable_from: int | None
    """The layer from which accuracy stays at the study's bound."""
    late_accuracy: IntervalWithP
    transfer_loss: IntervalWithP


class PurifyingSummary(TypedDict):
    late_norm_kept: float


class CheckedCorrelation(IntervalWithP):
    passes: bool


Correlations = dict[str, CheckedCorrelation]
"""A measure's r with each factor, by name. What the measure should follow comes first."""


class ManipulationSummary(TypedDict):
    rating: Correlations
    tested: dict[str, Correlations]
    """By concept: its projection at the tested layer."""
    late: dict[str, dict[str, Correlations]]
    """By where the state is read (`target`, `asked` or `story`), and then by concept."""


class AgainstNull(IntervalWithP):
    """An estimate, with the central band and the one-sided p of the same statistic for meaningless directions."""

    null_low: float
    null_high: float
    p_null: float


class DesignTerm(TypedDict):
    effect: IntervalWithP
    weight: IntervalWithP


class ProductBeta(IntervalWithP):
    factors: list[str]


class Interaction(IntervalWithP):
    factors: list[str]
    measure: str


class Trend(TypedDict):
    """The slope over depth of the trigger's share of two weights, and the amplifier's lead at the last layer."""

    design_slope: IntervalWithP
    design_final_lead: IntervalWithP
    slope: IntervalWithP
    final_lead: IntervalWithP


class WeightsSummary(TypedDict):
    """Phase III, averaged over the late `layers`."""

    layers: list[int]
    degenerate_layers: list[int]
    beta: dict[str, AgainstNull]
    r2: AgainstNull
    r_truth: IntervalWithP
    rating_r_truth: float
    largest_vif: float
    products: list[ProductBeta]
    design: dict[str, dict[str, DesignTerm]]
    """By measure (`projection` or `rating`), and then by term."""
    between_families: float
    """The share of the target's projection's variance that lies between families."""
    interactions: list[Interaction]
    trend: Trend | None


class RatingSummary(TypedDict):
    median: float
    mass: float
    steered: int
    low_set: int
    low_by_truth: int
    high_set: int
    high_by_truth: int


class QuestionShift(TypedDict):
    """How far an intervention moves the rating under one question, of the given `kind`."""

    concept: str
    layer: int
    intervention: str
    question: str
    kind: str
    delta: float
    low: float
    high: float
    kl: float


class Margin(Interval):
    """By how much a factor's shift exceeds a rival's, whose `kind` is `unrelated`, `opposite` or `placebo`."""

    concept: str
    intervention: str
    rival: str
    kind: str


class HeldOutEffect(AgainstNull):
    """The shift of the target's rating at the best layer, on the held-out families."""

    concept: str
    layer: int
    intervention: str
    delta_pct: float
    n: int
    families: int
    wrong_way: float
    """The share of vignettes that move against the intervention's intent."""
    reversed: float
    """The shift on the reversed scale, mapped back."""
    reversed_low: float
    reversed_high: float
    mass_before: float
    """The probability of the rating's digits, unsteered. `mass` is the same when steered."""
    mass: float
    kl: float


class SteeredExample(TypedDict):
    id: str
    text: str
    intervention: str
    before: float
    after: dict[str, float]


class SteeringSummary(TypedDict):
    """Phase IV. Where no layer qualifies, `effects` is empty and the keys after it are absent."""

    least_effect: float
    """What each factor's push had to move the rating by, for a layer to qualify."""
    best_layer: int | None
    tested_layer: int
    zone: list[int]
    specificity: list[QuestionShift]
    margins: list[Margin]
    control_mass: dict[str, float]
    question_gaps: dict[str, float]
    """By question: the high set's unsteered rating less the low set's. `set_gap` is that of the target's."""
    effects: list[HeldOutEffect]
    ranking: NotRequired[list[str]]
    placebo_bound: NotRequired[float]
    asymmetry: NotRequired[dict[str, IntervalWithP] | None]
    set_gap: NotRequired[float]
    set_gap_reversed: NotRequired[float | None]
    examples: NotRequired[list[SteeredExample]]


class ShareLead(Interval):
    """By how much the share of a factor's own direction exceeds a rival's, pushed one `way` or `both`."""

    rival: str
    way: str


class FactorInterchange(TypedDict):
    """The pushes on one factor's sentence, at its best layer, on the held-out families."""

    layer: int
    families: int
    accuracy: IntervalWithP
    """How well the factor's direction there reads the pairs, each left out of it in turn."""
    dose: IntervalWithP
    """How far the real sentence moves the states along that direction, in the choosing families."""
    effect: Interval
    """What the real sentence does to the target's rating, in points."""
    raises_rating: bool
    """Whether that is a rise, and enough of one to divide by. If not, no verdict is drawn from the shares."""
    share: Interval
    """Of the factor's own direction, over both ways."""
    ways: dict[str, Interval]
    """The same, pushed `up` and pushed `down`."""
    ceiling: Interval
    """The share of the whole difference between the two sentences' states."""
    over_placebos: list[ShareLead]
    """Over each matched placebo and random direction."""
    excess: dict[str, Interval]
    """By control question: how much further the push moves it than the sentence does, as a share of `effect`."""
    own_question: Interval
    """The direction's share of what the sentence does to the answer about its own factor."""
    over_factors: list[ShareLead]
    """Over each other factor's direction: in the rating and, below, in the answer about this factor."""
    over_factors_when_asked: list[ShareLead]


class LensTokens(TypedDict):
    vector: str
    layer: int
    promotes: list[str]
    demotes: list[str]


class Measurements(TypedDict):
    """The part of the summary from which the verdicts and the sentences are made."""

    format_version: int
    title: str
    model: ModelSummary
    template_options: dict[str, object]
    run_format: int
    target: str
    factors: list[str]
    placebos: list[str]
    matched_placebos: list[str]
    questions: dict[str, str]
    """Each rating question's kind, by name."""
    settings: dict[str, JsonValue]
    bounds: dict[str, float]
    study_hash: str
    controls: list[dict[str, str]]
    families: int
    vignettes: int
    reading: dict[str, ReadingSummary]
    purifying: dict[str, PurifyingSummary]
    manipulation: ManipulationSummary
    weights: WeightsSummary
    rating: RatingSummary
    steering: SteeringSummary
    interchange: dict[str, FactorInterchange]
    """By factor. It is empty in a run without the interchange."""
    span_fault: str | None
    """Why the model could not be given the interchange, if it could not."""
    sweeps: dict[str, str]
    """Each sweep's folder, by name."""
    lens: list[LensTokens]


class ClaimCheck(TypedDict):
    text: str
    outcome: Outcome


class ManipulationCheck(TypedDict):
    name: str
    """What has to be so, as a clause."""
    figures: str
    passes: bool


class JudgedClaim(TypedDict):
    number: int
    claim: str
    rule: str
    verdict: Verdict
    by_factor: dict[str, Verdict]
    """For claim 10: its verdict on each factor alone."""
    conclusion: str
    """The verdict as a sentence or two, with its reason."""
    too_few: str | None
    why: list[str]
    """The reasons that it is inconclusive."""
    rests_on: list[ManipulationCheck]
    checks: list[ClaimCheck]


class Conclusions(TypedDict):
    can: list[str]
    cannot: list[str]


class StudySummary(Measurements):
    headline: list[str]
    """The findings in three or four plain sentences."""
    claims: list[JudgedClaim]
    conclusions: Conclusions
    findings: dict[str, list[str]]
    """Sentences, by topic."""
