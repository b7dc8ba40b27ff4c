"""The claims in words, put to one study's concepts. The first nine are the paper's."""

from dataclasses import dataclass
from enum import IntEnum

from steerline_analysis.report.wording import listing
from steerline_analysis.study.file import StudyFile


class Claim(IntEnum):
    """The claims, by their numbers in the report."""

    READABLE = 1
    NO_TRANSFER = 2
    FACTOR_WEIGHTS = 3
    PLACEBO_WEIGHT = 4
    FIT = 5
    TREND = 6
    STEERABLE = 7
    ASYMMETRY = 8
    KNOCKOUT = 9
    USED = 10
    SEPARATE = 11

    @property
    def needs_interchange(self) -> bool:
        return self in (Claim.USED, Claim.SEPARATE)

    def applies_to(self, spec: StudyFile) -> bool:
        """Returns whether the study has what the claim is about."""
        if self is Claim.PLACEBO_WEIGHT:
            return bool(spec.placebos)
        if self in (Claim.TREND, Claim.ASYMMETRY):
            return spec.theory is not None
        if self is Claim.SEPARATE:
            return len(spec.factors) > 1
        return True


def claims_of_run(has_interchange: bool) -> list[Claim]:
    return [claim for claim in Claim if has_interchange or not claim.needs_interchange]


@dataclass(frozen=True)
class ClaimText:
    title: str
    rule: str
    """How it is judged."""
    clause: str
    """The claim as it follows "It holds that"."""


def claim_texts(spec: StudyFile) -> dict[Claim, ClaimText]:
    bounds = spec.bounds
    target = spec.target.name
    factors = listing(spec.factor_names)
    placebos = listing(spec.placebo_names) or "a placebo"
    not_with_placebos = f", and not with {placebos}" if spec.placebos else ""
    trigger = spec.theory.trigger if spec.theory else "a trigger"
    amplifier = spec.theory.amplifier if spec.theory else "an amplifier"
    knocked_out_to = "its mean" if spec.settings.knockout == "mean" else "zero"
    beyond = "beyond all random directions, the control questions and the matched placebos"
    return {
        Claim.READABLE: ClaimText(
            title="Every concept is read near-perfectly from the middle layers on",
            rule=f"Each concept's held-out accuracy, averaged over the late layers, is above {bounds.accuracy:g}.",
            clause="every concept can be read near-perfectly from the model's later layers",
        ),
        Claim.NO_TRANSFER: ClaimText(
            title="Early directions do not carry over to late layers",
            rule=f"At late layers, each concept's early directions lose more than {bounds.transfer_loss:g} of "
            "accuracy.",
            clause="directions from its early layers read worse there",
        ),
        Claim.FACTOR_WEIGHTS: ClaimText(
            title=f"The weights of {factors} are substantial and significant",
            rule=f"Each factor's mean late beta, and its weights by the design, are above {bounds.factor_beta:g}; the "
            "beta is above its null directions.",
            clause=f"the model's {target} depends substantially on {factors}",
        ),
        Claim.PLACEBO_WEIGHT: ClaimText(
            title=f"The weight of {placebos} is near zero",
            rule=f"Each placebo's mean late beta, and its weights by the design, are within ±{bounds.placebo_beta:g}.",
            clause=f"the model's {target} hardly depends on {placebos}",
        ),
        Claim.FIT: ClaimText(
            title="The fit is good and tracks the truth",
            rule=f"Mean late R² is above {bounds.r2:g} and above its null; r with the truth is above "
            f"{bounds.r_truth:g}.",
            clause=f"the model's {target} is close to a weighted sum of the factors, and tracks the truth",
        ),
        Claim.TREND: ClaimText(
            title=f"The weight of {trigger} falls against that of {amplifier}, which leads at the end",
            rule="By the betas and by the design, the trigger's share of the two weights falls over the late layers, "
            "and the amplifier's is the larger at the last one. Both betas are above their nulls.",
            clause=f"weight passes from {trigger} to {amplifier} with depth",
        ),
        Claim.STEERABLE: ClaimText(
            title=f"The rating of {target} in particular moves both ways with {factors}{not_with_placebos}",
            rule=f"A layer qualifies. There each factor moves the rating up and down, {beyond}, and each placebo by "
            f"under {bounds.placebo_shift:g} of the weakest factor's effect.",
            clause=f"pushing on {' and on '.join(spec.factor_names)} steers {target} itself, and not just any rating",
        ),
        Claim.ASYMMETRY: ClaimText(
            title=f"Suppression is stronger for {trigger}, amplification for {amplifier}",
            rule=f"Both paired differences are above zero, and both winning pushes go {beyond}.",
            clause=f"{trigger} is the better at lowering {target}, and {amplifier} at raising it",
        ),
        Claim.KNOCKOUT: ClaimText(
            title=f"Knockout lowers the rating of {target} in particular",
            rule=f"Setting each factor's projection to {knocked_out_to} lowers the high set's rating, {beyond}.",
            clause=f"removing a factor lowers {target} itself",
        ),
        Claim.USED: ClaimText(
            title=f"The model uses its direction for {' and for '.join(spec.factor_names)}",
            rule=f"Pushed up and pushed down, each factor's direction has a share above {bounds.share:g}, and above "
            "every matched placebo's and random direction's. It moves no control question further than the real "
            f"sentence does, nor the other way, to within a share of {bounds.share_gap:g}.",
            clause=f"the model's rating of {target} rests on its direction for {' and for '.join(spec.factor_names)}",
        ),
        Claim.SEPARATE: ClaimText(
            title="The factors are separate",
            rule="On a factor's own sentence, its direction has a larger share than each other factor's: of the "
            f"rating, and by over {bounds.share_gap:g} of the answer to that factor's question. Only that answer can "
            f"refute the claim. Either way, the direction's own share of it must be above {bounds.share:g}.",
            clause=f"the model keeps {factors} apart",
        ),
    }
