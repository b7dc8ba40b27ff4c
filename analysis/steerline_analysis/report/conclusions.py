"""What each verdict means, in plain words. Nothing here goes further than the verdicts do."""

from collections.abc import Sequence

from steerline_analysis.report.claim_texts import ClaimText
from steerline_analysis.report.verdicts import NOT_SETTLED, Evidence, Judgement
from steerline_analysis.summary_fields import Conclusions, JudgedClaim


def conclusion_of(text: ClaimText, evidence: Evidence, judgement: Judgement) -> str:
    if judgement.verdict == "supported":
        return f"It holds that {text.clause}."
    if judgement.verdict == "not supported":
        failed = next(check["text"] for check in evidence.checks if check["outcome"] == "fails")
        return f"It does not hold that {text.clause}. The check that fails: {failed}."
    reasons = judgement.why
    if reasons[0].startswith(NOT_SETTLED):  # of several open checks, the first stands for all
        reasons = reasons[:1]
    return f"This run does not say whether {text.clause}. {' '.join(reasons)}"


def conclude(claims: Sequence[JudgedClaim]) -> Conclusions:
    """Returns the conclusions of the claims that are settled, and of those that are not."""
    return Conclusions(
        can=[claim["conclusion"] for claim in claims if claim["verdict"] in ("supported", "not supported")],
        cannot=[claim["conclusion"] for claim in claims if claim["verdict"] == "inconclusive"],
    )
