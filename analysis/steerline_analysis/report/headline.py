"""A run's findings in three or four sentences, for a reader who knows the study's topic and not its method."""

from collections.abc import Sequence

from steerline_analysis.report.checks import rating_r_with_truth
from steerline_analysis.report.claim_texts import Claim
from steerline_analysis.report.sizes import too_small_for
from steerline_analysis.report.wording import listing, number
from steerline_analysis.study.data import Study
from steerline_analysis.study.file import Bounds, StudyFile
from steerline_analysis.summary_fields import FactorInterchange, JudgedClaim, Measurements, Verdict

_MOST_SENTENCES = 4


def headline(study: Study, summary: Measurements, claims: Sequence[JudgedClaim]) -> list[str]:
    """Returns the first four of these that the run has: task, shares, their verdicts, size, steering and reading."""
    spec = study.spec
    judged = {Claim(claim["number"]): claim for claim in claims}
    sentences = [_task(spec, summary)]
    if Claim.USED in judged:
        sentences += [_shares(summary), _use(spec, summary, judged[Claim.USED], judged[Claim.SEPARATE])]
    if too_small := too_small_for(judged, study):
        sentences.append(too_small)
    sentences.append(_steering(spec, judged[Claim.STEERABLE]["verdict"]))
    sentences.append(_reading(spec, summary))
    return sentences[:_MOST_SENTENCES]


def _task(spec: StudyFile, summary: Measurements) -> str:
    terms = summary["weights"]["design"]["rating"]
    effects = listing(f"{number(terms[name]['effect']['value'])} for {name}" for name in spec.factor_names)
    follows = "follows the stories"
    if not rating_r_with_truth(summary)["passes"]:
        follows = "is not shown to follow the stories, which leaves most claims open"
    scale = f"{spec.rating.scale[0]} to {spec.rating.scale[-1]}"
    return (
        f"The model's rating of {spec.target.name}, from {scale}, {follows}: changing a factor's sentence "
        f"moves it, on average, by {effects}."
    )


def _shares(summary: Measurements) -> str:
    with_share = {name: found for name, found in summary["interchange"].items() if found["raises_rating"]}
    without = [name for name in summary["interchange"] if name not in with_share]
    if not with_share:
        return (
            "No factor's sentence is shown to raise the rating enough, so a push inside the model has nothing to match."
        )
    shares = listing(_share_in_words(name, found) for name, found in with_share.items())
    unmeasured = f"; the sentence for {listing(without)} is not shown to raise the rating enough" if without else ""
    return (
        f"Of what the sentence does in the test stories, a push along the factor's direction inside the model gives "
        f"{shares}{unmeasured}."
    )


def _share_in_words(factor: str, found: FactorInterchange) -> str:
    share = found["share"]
    interval = f"{_percent(share['low'])} to {_percent(share['high'])}"
    return f"{_percent(share['value'])} for {factor} ({interval}, at layer {found['layer']})"


def _percent(share: float) -> str:
    return f"{round(100 * share)}%"


def _use(spec: StudyFile, summary: Measurements, used: JudgedClaim, separate: JudgedClaim) -> str:
    wordings = {
        "supported": "the model uses the direction for {}",
        "inconclusive": "it is not settled whether the model uses the direction for {}",
    }
    clauses = []
    for verdict, wording in wordings.items():
        if factors := [name for name in spec.factor_names if used["by_factor"][name] == verdict]:
            clauses.append(wording.format(" and for ".join(factors)))
    for name in spec.factor_names:
        if used["by_factor"][name] == "not supported":
            fault = _fault(summary["interchange"][name], spec.bounds)
            clauses.append(f"the direction for {name} fails the test of use, as {fault}")
    separations = {
        "supported": "the model keeps the factors apart",
        "not supported": "the model mixes the factors, as one's direction also moves the answer about another",
        "inconclusive": "whether the model keeps the factors apart is open",
    }
    if separate["verdict"] in separations:
        clauses.append(separations[separate["verdict"]])
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _fault(found: FactorInterchange, bounds: Bounds) -> str:
    """Returns the first reason that a direction fails claim 10, as a clause."""
    for way, share in found["ways"].items():
        if share["high"] <= bounds.share:
            return f"it gives {_percent(share['value'])} when pushed {way} and needs {_percent(bounds.share)}"
    for lead in found["over_placebos"]:
        if lead["high"] <= 0:
            return f"an irrelevant direction ({lead['rival']}) moves the rating further when pushed {lead['way']}"
    return "it moves an unrelated or opposite rating in a way that the sentence does not"


def _steering(spec: StudyFile, verdict: Verdict) -> str:
    steers = {
        "supported": "steers",
        "not supported": "fails the test of steering",
        "inconclusive": "is not shown to steer",
    }
    return f"A push of fixed size {steers[verdict]} {spec.target.name} in particular."


def _reading(spec: StudyFile, summary: Measurements) -> str:
    starts = [summary["reading"][name]["readable_from"] for name in (spec.target.name, *spec.terms)]
    of_readable = [start for start in starts if start is not None]
    if len(of_readable) < len(starts):
        return "Not every concept can be read well from the model's states."
    return f"Every concept can be read from the model's states, from layer {max(of_readable)} on."
