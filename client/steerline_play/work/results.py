"""The stored results in the page's folder, and the one that is open."""

import asyncio
from functools import partial
from pathlib import Path

import polars as pl

import steerline as sl
from steerline_play.work.contrast import WANTED
from steerline_play.work.findings import Finding
from steerline_play.work.folder import Folder, Listing
from steerline_play.work.jobs import Job, Run


class StoredResults:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.listing_job = Job()
        self.listing: Listing | None = None
        self.job = Job()
        self.opened: str | None = None  # its path
        self.contrast: str | None = None  # with which it is summarised
        self.finding: Finding | None = None

    def look(self) -> None:
        self.listing_job.start(self._list)

    def open(self, path: str) -> None:
        self.opened = path
        self.finding = None
        self.job.start(partial(self._open, path))

    async def _list(self, run: Run) -> None:
        run.report("Looking through the folder")
        self.listing = await asyncio.to_thread(self._folder.listing)

    async def _open(self, path: str, run: Run) -> None:
        run.report("Summarising")
        full = await asyncio.to_thread(self._folder.inside, path)
        self.contrast = await asyncio.to_thread(_contrast_of, full)
        self.finding = await asyncio.to_thread(_finding, full, self.contrast)


def _contrast_of(path: Path) -> str | None:
    """Returns the grid's contrast for a loss that has its column, so that its effects are the ones that Find shows."""
    if sl.stored_kind(path) != "results" or not path.is_dir():
        return None
    results = sl.load(path)
    has_sides = results.scan().collect_schema().get(WANTED) == pl.Boolean
    return WANTED if results.manifest.kind == "loss" and has_sides else None


def _finding(path: Path, contrast: str | None) -> Finding:
    overview = sl.overview(path, contrast=contrast)
    tuned = sl.Tuned.load(path) if sl.stored_kind(path) == "tuned" else None
    return Finding.of_overview(overview, tuned)
