"""The rule that turns a claim's evidence into a verdict.

A claim is a list of checks. It is supported if all hold, not supported if one fails, and otherwise inconclusive.
Whatever its checks say, it is inconclusive if it has too few units, or rests on a manipulation check that did not pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from steerline_analysis.report.sizes import Size
from steerline_analysis.summary_fields import ClaimCheck, ManipulationCheck, Verdict

NOT_SETTLED = "Not settled"
"""Starts the reason that an open check gives."""


@dataclass(frozen=True)
class Evidence:
    checks: list[ClaimCheck]
    rests_on: Sequence[ManipulationCheck] = ()
    missing_controls: str | None = None
    """The controls that the claim needs and the study lacks, as a sentence."""
    measured_on: Size | None = None
    """The units that gave the checks, where those may be fewer than the study's size implies."""


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    too_few: str | None
    why: list[str]
    """The reasons that it is inconclusive."""


def judge(evidence: Evidence, size: Size) -> Judgement:
    if size.is_enough and evidence.measured_on:
        size = evidence.measured_on
    why = []
    too_few = None
    if not size.is_enough:
        too_few = f"{size.count} {size.unit}, of {size.needed} needed"
        why.append(f"The run is too small: {too_few}.")
    if failed := [check["name"] for check in evidence.rests_on if not check["passes"]]:
        why.append(f"A manipulation check did not pass: it is not shown that {', or that '.join(failed)}.")
    # Missing controls keep a claim from being supported, but a check that fails refutes it even so.
    if not why and any(check["outcome"] == "fails" for check in evidence.checks):
        return Judgement("not supported", too_few, why)
    if evidence.missing_controls:
        why.append(evidence.missing_controls)
    if not why:
        why = [f"{NOT_SETTLED}: {check['text']}." for check in evidence.checks if check["outcome"] == "open"]
    return Judgement("inconclusive" if why else "supported", too_few, why)
