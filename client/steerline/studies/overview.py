"""The overview of a study's run: its headline, its verdicts, and its main figures as they were stored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import polars as pl
import pydantic
from matplotlib.figure import Figure

from steerline_analysis.report.comparison import format_1_caution
from steerline_analysis.report.summary import FORMAT
from steerline_analysis.report.wording import claims_in_words
from steerline_analysis.run.folder import FIGURES, REPORT, SUMMARY, read_versioned
from steerline_data.display import visible
from steerline_data.errors import SteerlineError
from steerline_data.overviews.overview import Listing, Overview, PicturePath
from steerline_data.store.links import check_inside

# The captions of the main figures, by their files' names. Only a run with the interchange has the first.
_MAIN_FIGURES = {
    "interchange.png": "How much of its sentence's effect a push along each factor's direction has, by layer",
    "2-accuracy.png": "Each concept's accuracy on held-out pairs, by layer",
    "5-weights.png": "Each factor's weight in the target's projection, by layer",
    "8-steering.png": "The shift of the rating when one layer is steered",
}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


class _Claim(pydantic.BaseModel):
    number: int = pydantic.Field(ge=0, lt=1000)
    claim: str
    verdict: str
    too_few: str | None = None


class _Model(pydantic.BaseModel):
    name: str


class _Findings(pydantic.BaseModel):
    cautions: list[str]


class _Shown(pydantic.BaseModel):
    """What an overview takes from a summary of any format."""

    format_version: int
    title: str
    model: _Model
    headline: list[str] = []  # from format 3 on
    claims: list[_Claim]
    findings: _Findings


class StudyOverview(Overview):
    picture_caption = "The main figures"

    def __init__(self, folder: Path, summary: Mapping[str, object], most_rows: int | None) -> None:
        self._folder = folder
        try:
            shown = _Shown.model_validate(summary)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise SteerlineError(f"{folder / SUMMARY} is damaged ({field}: {first['msg']}); {self._remedy}") from None
        explanations = list(shown.headline)
        if shown.format_version == 1:
            explanations.append(format_1_caution("this run", folder))
        undecided = [claim.number for claim in shown.claims if claim.too_few is not None]
        if undecided and not shown.headline:  # which would say it
            explanations.append(f"The run is too small to decide {claims_in_words(undecided)}.")
        claims = [
            {"number": claim.number, "verdict": visible(claim.verdict), "claim": visible(claim.claim)}
            for claim in shown.claims
        ]
        cautions = [*shown.findings.cautions, f"The folder's {REPORT} has the evidence for each claim."]
        title = f"{shown.title}, on {shown.model.name}"
        super().__init__(title, explanations, [Listing("Verdicts", pl.DataFrame(claims))], most_rows, cautions)

    @classmethod
    def load(cls, folder: Path, most_rows: int | None) -> Self:
        check_inside(folder, folder / SUMMARY)
        return cls(folder, read_versioned(folder / SUMMARY, FORMAT), most_rows)

    def plot(self, path: PicturePath = None) -> Figure:
        raise SteerlineError(f"a study's figures are drawn already; take them from {self._folder / FIGURES}")

    def pictures(self) -> Mapping[str, bytes]:
        """Reads those of the main figures that the run has."""
        pictures = {}
        for name, caption in _MAIN_FIGURES.items():
            path = self._folder / FIGURES / name
            check_inside(self._folder, path)
            try:
                pictures[caption] = path.read_bytes()
            except FileNotFoundError:
                continue
            except OSError as error:
                raise SteerlineError(f"cannot read {path}: {error.strerror}") from None
            if not pictures[caption].startswith(_PNG_SIGNATURE):
                raise SteerlineError(f"{path} is no PNG; {self._remedy}")
        if not pictures:
            raise SteerlineError(f"{self._folder} has no figures; {self._remedy}")
        return pictures

    @property
    def _remedy(self) -> str:
        return f"`steerline study analyze {self._folder}` rebuilds the findings, with no model"
