"""What the tests of both releases' files use."""

import polars as pl
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

from steerline_cli.main import app


def contents(folder):
    """Returns every file's bytes, but for the lock that any writer leaves."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def study_command(*args):
    return CliRunner().invoke(app, ["study", *map(str, args)], catch_exceptions=False)


def assert_same_tables(run, other):
    names = sorted(path.name for path in (other / "tables").iterdir())
    assert len(names) > 10
    for name in names:
        then = pl.read_parquet(other / "tables" / name)
        assert_frame_equal(pl.read_parquet(run / "tables" / name).select(then.columns), then, abs_tol=1e-3)
