"""`run_study`. The analysis takes seconds to import, so it is imported only when a study runs."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steerline.client import Client, client_of
from steerline.revisions import revision_to_resume
from steerline_data.errors import SteerlineError
from steerline_data.specs import TemplateOptions, TokenizeSpec

if TYPE_CHECKING:
    from steerline_analysis.study.data import Study

OnLine = Callable[[str], object]
"""Is given each line that says what a run does next."""
OnStageProgress = Callable[[str, int, int], object]
"""Is given a stage's title, how many of its prompts are done, and how many it has."""


@dataclass(frozen=True)
class StudyRun:
    """A finished run of a study."""

    folder: Path
    report: Path
    summary: dict[str, Any] = field(repr=False)
    """The content of `summary.json`, as `steerline_analysis.analyze` returns it."""
    data_warnings: list[str] = field(repr=False)
    """What `steerline study check` would warn of in the data that was used."""

    @property
    def claims(self) -> list[dict[str, Any]]:
        """Returns the claims in order, each with its `number`, `claim` and `verdict`."""
        return list(self.summary["claims"])

    def _repr_html_(self) -> str:
        from steerline.studies.overview import StudyOverview
        from steerline_data.overviews.notebook import displayed
        from steerline_data.overviews.overview import NOTEBOOK_ROWS

        return displayed(self, lambda: StudyOverview(self.folder, self.summary, NOTEBOOK_ROWS))


def run_study(
    study: str | os.PathLike[str],
    model: Client | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    quick: bool = False,
    as_published: bool = False,
    alpha: float | None = None,
    template_options: TemplateOptions = None,
    encoding: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    engine: str | None = None,
    revision: str | None = None,
    log: OnLine | None = None,
    progress: OnStageProgress | None = None,
) -> StudyRun:
    """Runs a study on a model, and writes its tables, figures and report into the folder `out`.

    `study` is a shipped study's name, a study file, or a folder that holds one. `model` is a client, which stays open,
    or a hub name or a folder, which is launched for this call with `dtype`, `device`, `engine` and `revision`. The
    same `out` again resumes. Nothing is printed: `log=print` shows how large each stage is.
    """
    from steerline.studies.model_work import finish_run
    from steerline_analysis.run.folder import REPORT, earlier_run
    from steerline_analysis.study import overrides
    from steerline_analysis.study.lint import lint_study

    log = log or _ignore
    folder = Path(out)

    # Whatever can be refused without the model is refused before it loads.
    loaded = _load(study, encoding, quick, alpha)
    options = _checked_template_options(template_options, loaded)
    earlier = earlier_run(folder)
    data_warnings = lint_study(loaded)
    if data_warnings:
        log(f"Warnings about the study's data: {len(data_warnings)}. `steerline study check {study}` lists them.")

    if earlier and not revision and isinstance(model, str | os.PathLike):
        revision = revision_to_resume(
            os.fspath(model), stored_model=earlier.model.name, stored_revision=earlier.model.revision
        )
    with client_of(model, dtype=dtype, device=device, engine=engine, revision=revision) as client:
        if as_published:
            loaded = replace(loaded, spec=overrides.as_published(loaded.spec, client.info().model, alpha))
        summary = finish_run(client, loaded, folder, options, log, progress or _ignore)
    return StudyRun(folder=folder, report=folder / REPORT, summary=summary, data_warnings=data_warnings)


def _load(study: str | os.PathLike[str], encoding: str | None, quick: bool, alpha: float | None) -> "Study":
    """Returns the study with its data, cut to its quick subset and given the dose `alpha` if those are asked for."""
    from steerline_analysis.study import overrides
    from steerline_analysis.study.data import find_study, load_study

    loaded = load_study(find_study(study), encoding)
    if quick:
        loaded = loaded.quick()
    if alpha is not None:
        loaded = replace(loaded, spec=overrides.with_alpha(loaded.spec, alpha))
    return loaded


def _checked_template_options(given: TemplateOptions, study: "Study") -> TemplateOptions:
    """Returns the options as plain JSON. The run's manifest records them before any call would check them."""
    options = TokenizeSpec(template_options=given).template_options
    if options and study.spec.format == "raw":
        raise SteerlineError("template options are for a chat template, and this study has `format: raw`")
    return options


def _ignore(*_: object) -> None:
    """Stands in for a callback that was not given."""
