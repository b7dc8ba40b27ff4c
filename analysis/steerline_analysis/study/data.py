"""A study with its data: pairs, families of slot sentences, and the vignettes composed from them."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import resources
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from steerline_analysis.study.file import StudyFile, read_study_file, to_yaml
from steerline_analysis.study.prompts import template_faults
from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.tables import read_table
from steerline_data.readers.prompts.unseen import warn_of_unseen

STUDY_FILE = "study.yaml"
SIDES = ("positive", "negative")
"""The columns of a file of pairs."""
MIN_FAMILIES = 4
"""It takes two families to choose a layer, and two to test it."""
MOST_VIGNETTES = 200_000
_FAULTS_SHOWN = 20


@dataclass(frozen=True)
class StudyRow:
    """A row of one of the study's files: a pair (`positive`, `negative`) or a family (its slot sentences)."""

    id: str
    cells: Mapping[str, str]
    where: str
    """The file and the line, for a message."""


@dataclass(frozen=True)
class Study:
    spec: StudyFile
    pairs: Mapping[str, list[StudyRow]]
    families: list[StudyRow]

    @cached_property
    def vignettes(self) -> pl.DataFrame:
        """A row for each family at each crossing of the terms. `levels` is a struct of each term's 0 or 1."""
        return pl.DataFrame(
            {
                "id": vignette_id(family, levels),
                "family": family.id,
                "text": " ".join(vignette_sentences(family, self.spec.vignettes.slots, levels)),
                "truth": self.spec.vignettes.truth_of(levels),
                "levels": levels,
            }
            for family in self.families
            for levels in crossings(self.spec.terms)
        )

    def quick(self) -> "Study":
        """Returns the study with only as many pairs and families as `--quick` takes."""
        size = self.spec.quick
        pairs = {name: rows[: size.pairs] for name, rows in self.pairs.items()}
        return replace(self, pairs=pairs, families=self.families[: size.families])

    def files(self) -> dict[str, str]:
        """Returns the study as a self-contained folder: each file's path and text."""
        spec = self.spec.model_dump()
        files = {}
        for concept in (spec["target"], *spec["factors"], *spec["placebos"], *spec["matched_placebos"]):
            concept["pairs"] = f"data/pairs/{concept['name']}.jsonl"
            files[concept["pairs"]] = _json_lines(self.pairs[concept["name"]], "id")
        spec["vignettes"]["families"] = "data/families.jsonl"
        files[spec["vignettes"]["families"]] = _json_lines(self.families, "family")
        spec["bounds"] = self.spec.bounds  # as the object, which knows the bounds that the file itself gave
        return files | {STUDY_FILE: to_yaml(StudyFile.model_validate(spec))}


def shipped_studies() -> dict[str, Path]:
    root = Path(str(resources.files("steerline_data") / "studies"))
    return {path.parent.name: path for path in sorted(root.glob(f"*/{STUDY_FILE}"))}


def find_study(given: str | os.PathLike[str]) -> Path:
    """Returns the study file, given its path, the folder that holds it, or the name of a shipped study."""
    path = Path(given)
    shipped = shipped_studies()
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
        more = f"and {len(faults) - _FAULTS_SHOWN} more, which `steerline study check` lists"
        faults = [*faults[:_FAULTS_SHOWN], more]
    if faults:
        raise SteerlineError("\n".join(faults))
    return study


def read_study(path: Path, encoding: str | None = None) -> tuple[Study, list[str]]:
    """Returns the study with its well-formed rows, and every fault that keeps it from running."""
    spec = read_study_file(path)
    faults = [f"{path}: {fault}" for fault in (*template_faults(spec), *_truth_faults(spec))]
    pairs = {}
    for concept in spec.concepts:
        file = path.parent / concept.pairs
        pairs[concept.name] = _read_rows(file, "id", list(SIDES), spec.settings.folds, encoding, faults)
    file = path.parent / spec.vignettes.families
    families = _read_rows(file, "family", _family_columns(spec), MIN_FAMILIES, encoding, faults)
    vignettes = len(families) * 2 ** len(spec.terms)
    if vignettes > MOST_VIGNETTES:
        raise SteerlineError(
            f"{path}: {len(families):,} families and {len(spec.terms)} factors and placebos make {vignettes:,} "
            f"vignettes, and a study has at most {MOST_VIGNETTES:,}; use fewer of either"
        )
    study = Study(spec, pairs, families)
    faults += _same_text_faults(study)
    faults += _duplicate_family_faults(families)
    return study, faults


def level_columns(term: str) -> tuple[str, str]:
    """Returns the columns that hold a term's sentence when it is present, and when it is absent."""
    return f"{term}_1", f"{term}_0"


def crossings(names: list[str]) -> list[dict[str, int]]:
    """Returns every way to give each name the level 0 or 1."""
    return [dict(zip(names, levels, strict=True)) for levels in product((0, 1), repeat=len(names))]


def vignette_id(family: StudyRow, levels: Mapping[str, int]) -> str:
    """Returns an id such as `f2:101`, given all the terms' levels in the study's order."""
    digits = "".join(str(level) for level in levels.values())
    return f"{family.id}:{digits}"


def levels_of(vignettes: pl.DataFrame, terms: Sequence[str]) -> dict[str, NDArray[np.integer]]:
    """Returns each term's 0 or 1 [vignettes], from rows of `Study.vignettes`."""
    return {term: vignettes["levels"].struct.field(term).to_numpy() for term in terms}


def vignette_sentences(family: StudyRow, slots: Sequence[str], levels: Mapping[str, int]) -> list[str]:
    """Returns each slot's sentence. Joined with spaces, they are the vignette."""
    columns = [f"{slot}_{levels[slot]}" if slot in levels else slot for slot in slots]
    return [family.cells[column] for column in columns]


def _family_columns(spec: StudyFile) -> list[str]:
    columns: list[str] = []
    for slot in spec.vignettes.slots:
        if slot in spec.terms:
            columns += level_columns(slot)
        else:
            columns.append(slot)
    return columns


def _read_rows(
    path: Path, id_column: str, columns: list[str], fewest: int, encoding: str | None, faults: list[str]
) -> list[StudyRow]:
    """Returns a file's well-formed rows, and adds to `faults` what is wrong with the file or with its other rows."""
    try:
        table = read_table([path], columns, encoding)
        table.require(*columns)
    except SteerlineError as error:
        faults.append(str(error))
        return []
    texts = [" ".join(str(row[column]).strip() for column in columns).strip() for row in table.rows]
    warn_of_unseen(table, texts)
    if len(table.rows) < fewest:
        faults.append(f"{path}: {len(table.rows)} rows are too few; the study needs {fewest} or more")
    rows: dict[str, StudyRow] = {}
    for index, row in enumerate(table.rows):
        where = table.where(index)
        given_id = row[id_column] if id_column in table.columns else index
        id = "" if given_id is None else str(given_id).strip()
        cells = {column: _cell_text(row[column]) for column in columns}
        missing = [column for column, text in (cells | {id_column: id}).items() if not text]
        if missing:
            faults.append(f"{where}: missing text in {', '.join(missing)}")
        elif id in rows:
            faults.append(f"{where}: duplicate {id_column} {id!r}, first used at {rows[id].where}")
        else:
            rows[id] = StudyRow(id, cells, where)
    return list(rows.values())


def _cell_text(cell: object) -> str:
    return cell.strip() if isinstance(cell, str) else ""


def _same_text_faults(study: Study) -> Iterator[str]:
    contrasts = [(pair, SIDES) for pairs in study.pairs.values() for pair in pairs]
    contrasts += [(family, level_columns(term)) for family in study.families for term in study.spec.terms]
    for row, (first, second) in contrasts:
        if row.cells[first] == row.cells[second]:
            yield f"{row.where}: {first} and {second} are the same text"


def _duplicate_family_faults(families: Sequence[StudyRow]) -> Iterator[str]:
    first_with_texts: dict[tuple[str, ...], StudyRow] = {}
    for family in families:
        original = first_with_texts.setdefault(tuple(family.cells.values()), family)
        if original is not family:
            yield f"{family.where}: duplicate of the family {original.id!r}, which would count twice"


def _truth_faults(spec: StudyFile) -> Iterator[str]:
    truths = []
    for levels in crossings(spec.factor_names):
        truth = spec.vignettes.truth_of(levels)
        if truth is None:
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


def _json_lines(rows: list[StudyRow], id_column: str) -> str:
    return "".join(json.dumps({id_column: row.id, **row.cells}, ensure_ascii=False) + "\n" for row in rows)
