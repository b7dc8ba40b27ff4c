"""The two stages of an estimated patch as one table: every point's estimate, and the exact runs of a few.

In a folder, the estimates are the shards, and the exact runs are a patch's folder of their own inside it.
"""

from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from steerline_data.errors import SteerlineError
from steerline_data.schemas import CHANGE, PUSH_EFFECTS
from steerline_data.store.batches import RowGroup
from steerline_data.store.manifest import Manifest, begun_manifest


def verified_folder(folder: Path, points: int) -> Path:
    """Returns where so many points' exact rows are. pandas passes over a name that starts with `_`, as a glob does."""
    return folder / f"_verified-{points}"


def check_verified_folders(folder: Path, estimates: Manifest) -> None:
    """Refuses a folder of estimates that has the exact rows of another job inside it."""
    for inner in sorted(folder.glob("_verified-*")):
        exact = begun_manifest(inner)
        if exact is None:
            continue
        request = exact.request | {"method": estimates.request.get("method")}
        request.pop("points", None)
        if differences := exact.model_copy(update={"request": request}).differences(estimates):
            raise SteerlineError(
                f"{inner} holds the exact rows of another job ({'; '.join(differences)}); move it away"
            )


def with_exact_rows(estimates: pa.Table, exact: pa.Table) -> pa.Table:
    """Joins the two stages' tables of the same pairs. Each pair has its exact rows, and then its estimates.

    The prompt's and the source's rows are those of `exact`, which are rounded as its patched rows are.
    """
    columns = estimates.column_names
    if PUSH_EFFECTS.name in exact.column_names and PUSH_EFFECTS.name not in columns:
        columns.insert(columns.index(CHANGE.name) + 1, PUSH_EFFECTS.name)  # before any labels
    estimated = estimates.filter(pc.equal(estimates["run"], "estimated"))
    both = pa.concat_tables([exact, estimated], promote_options="default")
    return both.select(columns).sort_by("row")  # which is stable


def groups_with_exact_rows(estimates: list[RowGroup], exact: pa.Table) -> list[RowGroup]:
    """Does `with_exact_rows` to each part of a table. A pair's exact rows go to the part in which the pair begins."""
    groups = []
    for group in estimates:
        runs = group.read(["row", "run"])
        begun = runs["row"].filter(pc.equal(runs["run"], "prompt"))
        of_these_pairs = exact.filter(pc.is_in(exact["row"], begun))
        rows = len(of_these_pairs) + pc.sum(pc.equal(runs["run"], "estimated")).as_py()
        groups.append(RowGroup(rows, partial(_read_with_exact_rows, group, of_these_pairs)))
    return groups


def _read_with_exact_rows(estimates: RowGroup, exact: pa.Table, columns: list[str] | None) -> pa.Table:
    table = with_exact_rows(estimates.read(None), exact)
    return table if columns is None else table.select(columns)
