"""How large a study must be for each claim to get a verdict."""

from collections.abc import Iterable
from dataclasses import dataclass

from steerline_analysis.report.claim_texts import Claim
from steerline_analysis.report.wording import claims_in_words, listing
from steerline_analysis.statistics.inference import MIN_UNITS, fewest_to_exceed
from steerline_analysis.study.data import Study


@dataclass(frozen=True)
class Size:
    """How many independent units a claim is judged on, and how many it needs."""

    count: int
    needed: int
    unit: str

    @property
    def is_enough(self) -> bool:
        return self.count >= self.needed


def size_for(claim: Claim, study: Study) -> Size:
    if claim in (Claim.READABLE, Claim.NO_TRANSFER):
        fewest = min(len(study.pairs[name]) for name in (study.spec.target.name, *study.spec.terms))
        return Size(fewest, MIN_UNITS, "pairs")
    if claim in (Claim.FACTOR_WEIGHTS, Claim.PLACEBO_WEIGHT, Claim.FIT, Claim.TREND):
        return Size(len(study.families), MIN_UNITS, "families")
    return Size(len(study.families), 2 * MIN_UNITS, "families")  # half of them choose a layer, and half test it


def too_small_for(claims: Iterable[Claim], study: Study) -> str | None:
    """Returns a sentence that says which of the claims the study is too small to decide, and what size would do."""
    undecided: dict[Size, list[int]] = {}
    for claim in claims:
        size = size_for(claim, study)
        if claim.applies_to(study.spec) and not size.is_enough:
            undecided.setdefault(size, []).append(claim.value)
    if not undecided:
        return None
    has = listing(dict.fromkeys(f"{size.count} {size.unit}" for size in undecided))
    needs = [f"{size.needed} {size.unit} for {claims_in_words(numbers)}" for size, numbers in undecided.items()]
    return f"With {has} the study is too small to decide some claims: it takes {listing(needs)}."


def too_few_pairs_to_support(study: Study) -> str | None:
    """Returns a sentence if the pairs are enough to refute claim 1, but too few to support it with all read rightly."""
    size = size_for(Claim.READABLE, study)
    needed = fewest_to_exceed(study.spec.bounds.accuracy)
    if not size.is_enough or size.count >= needed:
        return None
    return f"With {size.count} pairs, claim 1 can be refuted but not supported: that takes {needed} pairs."
