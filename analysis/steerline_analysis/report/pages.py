"""The self-contained HTML pages: a run's report, and a comparison of runs."""

from collections.abc import Mapping, Sequence

import polars as pl

from steerline_analysis.report.figures.canvas import SavedFigure
from steerline_analysis.report.summary import Findings
from steerline_analysis.report.wording import INTERVENTIONS, interval, number
from steerline_analysis.run.folder import RunFolder
from steerline_analysis.study.file import to_yaml
from steerline_analysis.summary_fields import QuestionShift
from steerline_data.layers import format_layers
from steerline_data.pages import environment


def render(template: str, **values: object) -> str:
    templates = environment("steerline_analysis.report")
    templates.filters |= {"interval": interval, "number": number, "layers": format_layers}
    return templates.get_template(template).render(values)


def render_report(run: RunFolder, findings: Findings, pictures: Mapping[str, SavedFigure]) -> str:
    texts = {(concept, pair.id): pair.cells for concept, pairs in run.study.pairs.items() for pair in pairs}
    dropped = findings.tables["pairs"].filter(~pl.col("kept")).iter_rows(named=True)
    return render(
        "report.html",
        **findings.summary,
        numbered={claim["number"]: claim for claim in findings.summary["claims"]},
        pictures=pictures,
        interventions=INTERVENTIONS,
        shifts=_side_by_side(findings.summary["steering"]["specificity"]),
        pushes=_held_out_pushes(findings),
        cells=findings.tables["cells"].fill_null(float("nan")).rename({"mean": "value"}).to_dicts(),
        dropped=[{**row, **texts[row["concept"], row["pair"]]} for row in dropped],
        study_file=to_yaml(run.study.spec),
        manifest=run.manifest,
    )


def _held_out_pushes(findings: Findings) -> list[dict[str, object]]:
    """Returns the interchange's rows for each factor's own direction, with the `value` that `interval` prints."""
    if "interchange" not in findings.tables:
        return []
    own = findings.tables["interchange"].filter(half="test", role="own")
    return own.with_columns(pl.col(pl.Float64).fill_null(float("nan"))).rename({"share": "value"}).to_dicts()


def _side_by_side(rows: Sequence[QuestionShift]) -> dict[tuple[str, str], list[dict[str, object]]]:
    """Returns the shifts under each question, by concept and intervention, with the `value` that `interval` prints."""
    grouped: dict[tuple[str, str], list[dict[str, object]]] = {}
    for row in rows:
        grouped.setdefault((row["concept"], row["intervention"]), []).append({**row, "value": row["delta"]})
    return grouped
