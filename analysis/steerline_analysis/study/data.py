"""A study with its data: pairs, families of slot sentences, and the vignettes composed from them."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import resources
from itertools import product
from pathlib import Path

import polars as pl

from steerline_analysis.study.file import StudyFile, read_study_file, to_yaml
from steerline_analysis.study.prompts import template_faults
from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.tables import read_table
from steerline_data.readers.prompts.unseen import warn_of_unseen

STUDY_FILE = "study.yaml"
MIN_FAMILIES = 4
"""Two to choose a layer and two to test it."""
MOST_VIGNETTES = 200_000
_FAULTS_SHOWN = 20


@dataclass(frozen=True)
class Record:
    """A pair (`positive`, `negative`) or a family (its slot sentences)."""

    id: str
    cells: Mapping[str, str]
    where: str


@dataclass(frozen=True)
class Study:
    spec: StudyFile
    pairs: Mapping[str, list[Record]]
    families: list[Record]

    @cached_property
    def vignettes(self) -> pl.DataFrame:
        """`id`, `family`, `text`, `truth`, and `levels`: a struct of each factor's and placebo's 0 or 1."""
        return pl.DataFrame(
            {
                "id": f"{family.id}:{''.join(map(str, levels.values()))}",
                "family": family.id,
                "text": " ".join(
                    family.cells[f"{slot}_{levels[slot]}" if slot in levels else slot]
                    for slot in self.spec.vignettes.slots
                ),
                "truth": self.spec.vignettes.truth_of(levels),
                "levels": levels,
            }
            for family in self.families
            for levels in crossings(self.spec.terms)
        )

    def quick(self) -> "Study":
        size = self.spec.quick
        pairs = {name: records[: size.pairs] for name, records in self.pairs.items()}
        return replace(self, pairs=pairs, families=self.families[: size.families])

    def files(self) -> dict[str, str]:
        """The study as a self-contained folder: each file's path and text."""
        spec = self.spec.model_dump()
        files = {}
        for concept in (spec["target"], *spec["factors"], *spec["placebos"], *spec["matched_placebos"]):
            concept["pairs"] = f"data/pairs/{concept['name']}.jsonl"
            files[concept["pairs"]] = _json_lines(self.pairs[concept["name"]], "id")
        spec["vignettes"]["families"] = "data/families.jsonl"
        files[spec["vignettes"]["families"]] = _json_lines(self.families, "family")
        return files | {STUDY_FILE: to_yaml(StudyFile.model_validate(spec))}


def shipped_studies() -> dict[str, Path]:
    root = Path(str(resources.files("steerline_data") / "studies"))
    return {path.parent.name: path for path in sorted(root.glob(f"*/{STUDY_FILE}"))}


def find_study(given: str | os.PathLike[str]) -> Path:
    """A study file, the name of a shipped study, or a folder that holds a study file."""
    path, shipped = Path(given), shipped_studies()
    if path.is_file():
        return path
    if os.fspath(given) in shipped:
        # A run's folder is often named after its study, and holds a copy; anything else of that name is ambiguous.
        if (path / STUDY_FILE).is_file() and not (path / "manifest.json").exists():
            raise SteerlineError(f"{given} is both a shipped study and a folder here; for yours, write ./{given}")
        return shipped[os.fspath(given)]
    if (path / STUDY_FILE).is_file():
        return path / STUDY_FILE
    raise SteerlineError(f"{given} is neither a study file nor a shipped study ({', '.join(shipped)})")


def load_study(path: Path, encoding: str | None = None) -> Study:
    study, faults = read_study(path, encoding)
    if len(faults) > _FAULTS_SHOWN:
        faults[_FAULTS_SHOWN:] = [f"and {len(faults) - _FAULTS_SHOWN} more, which `steerline study check` lists"]
    if faults:
        raise SteerlineError("\n".join(faults))
    return study


def read_study(path: Path, encoding: str | None = None) -> tuple[Study, list[str]]:
    """The study's sound rows, and every fault that keeps it from running."""
    spec = read_study_file(path)
    faults = [f"{path}: {fault}" for fault in (*template_faults(spec), *_truth_faults(spec))]
    pairs = {}
    for concept in spec.concepts:
        file = path.parent / concept.pairs
        pairs[concept.name] = _read_records(file, "id", ["positive", "negative"], spec.settings.folds, encoding, faults)
    columns = [c for slot in spec.vignettes.slots for c in (sides(slot) if slot in spec.terms else [slot])]
    families = _read_records(path.parent / spec.vignettes.families, "family", columns, MIN_FAMILIES, encoding, faults)
    if (vignettes := len(families) * 2 ** len(spec.terms)) > MOST_VIGNETTES:
        raise SteerlineError(
            f"{path}: {len(families):,} families and {len(spec.terms)} factors and placebos make {vignettes:,} "
            f"vignettes, and a study has at most {MOST_VIGNETTES:,}; use fewer of either"
        )

    contrasts = [(pair, ("positive", "negative")) for records in pairs.values() for pair in records]
    contrasts += [(family, sides(term)) for family in families for term in spec.terms]
    faults += [f"{r.where}: {a} and {b} are the same text" for r, (a, b) in contrasts if r.cells[a] == r.cells[b]]
    first: dict[tuple[str, ...], Record] = {}
    for family in families:
        if (original := first.setdefault(tuple(family.cells.values()), family)) is not family:
            faults.append(f"{family.where}: duplicate of the family {original.id!r}, which would count twice")
    return Study(spec, pairs, families), faults


def sides(term: str) -> tuple[str, str]:
    """The columns that hold a factor's sentence when it is present, and when it is absent."""
    return f"{term}_1", f"{term}_0"


def crossings(names: list[str]) -> list[dict[str, int]]:
    return [dict(zip(names, levels, strict=True)) for levels in product((0, 1), repeat=len(names))]


def _read_records(
    path: Path, key: str, columns: list[str], fewest: int, encoding: str | None, faults: list[str]
) -> list[Record]:
    try:
        table = read_table([path], columns, encoding)
        table.require(*columns)
    except SteerlineError as error:
        faults.append(str(error))
        return []
    warn_of_unseen(table, [" ".join(str(row[column]).strip() for column in columns).strip() for row in table.rows])
    if len(table.rows) < fewest:
        faults.append(f"{path}: {len(table.rows)} rows are too few; the study needs {fewest} or more")
    records: dict[str, Record] = {}
    for index, row in enumerate(table.rows):
        where = table.where(index)
        name = row[key] if key in table.columns else index  # as in every table of ours
        given = {column: row[column] for column in columns} | {key: "" if name is None else str(name)}
        cells = {column: cell.strip() for column, cell in given.items() if isinstance(cell, str) and cell.strip()}
        if missing := [column for column in given if column not in cells]:
            faults.append(f"{where}: missing text in {', '.join(missing)}")
        elif (id := cells.pop(key)) in records:
            faults.append(f"{where}: duplicate {key} {id!r}, first used at {records[id].where}")
        else:
            records[id] = Record(id, cells, where)
    return list(records.values())


def _truth_faults(spec: StudyFile) -> Iterator[str]:
    truths = []
    for levels in crossings(spec.factor_names):
        if (truth := spec.vignettes.truth_of(levels)) is None:
            yield f"vignettes.truth has no rule for {levels}; a last rule without `when` fits every vignette"
            return
        truths.append(truth)
    if min(truths) == max(truths):
        yield f"vignettes.truth is constant: every vignette gets {truths[0]:g}"
        return
    if min(truths) > spec.rating.low_set.truth:
        yield f"the low set would be empty: no truth is as low as rating.low_set.truth ({spec.rating.low_set.truth:g})"
    if max(truths) < spec.rating.high_set.truth:
        yield f"the high set would be empty: no truth reaches rating.high_set.truth ({spec.rating.high_set.truth:g})"


def _json_lines(records: list[Record], key: str) -> str:
    return "".join(json.dumps({key: record.id, **record.cells}, ensure_ascii=False) + "\n" for record in records)
