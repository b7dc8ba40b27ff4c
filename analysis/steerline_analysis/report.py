"""The self-contained HTML pages: a run's report, and a comparison of runs."""

from collections.abc import Mapping
from typing import Any

import jinja2
import polars as pl

from steerline_analysis.figures.canvas import Picture
from steerline_analysis.run_folder import RunFolder
from steerline_analysis.study_file import to_yaml
from steerline_analysis.summary import Findings
from steerline_analysis.wording import interval, number
from steerline_data.layers import format_layers


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("steerline_analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"interval": interval, "number": number, "layers": format_layers}
    return environment.get_template(template).render(values)


def render_report(run: RunFolder, findings: Findings, pictures: Mapping[str, Picture]) -> str:
    texts = {(concept, pair.id): pair.cells for concept, pairs in run.study.pairs.items() for pair in pairs}
    dropped = findings.tables["pairs"].filter(~pl.col("kept")).iter_rows(named=True)
    return render(
        "report.html",
        **findings.summary,
        pictures=pictures,
        cells=findings.tables["cells"].fill_null(float("nan")).rename({"mean": "value"}).to_dicts(),
        dropped=[{**row, **texts[row["concept"], row["pair"]]} for row in dropped],
        study_file=to_yaml(run.study.spec),
        manifest=run.manifest,
    )
