"""The stored results in the page's folder, and the one that is open."""

import asyncio
from functools import partial
from typing import NamedTuple

import polars as pl

import steerline as sl
from steerline_play.work.contrast import WANTED
from steerline_play.work.findings import Finding
from steerline_play.work.folder import Folder, Listing
from steerline_play.work.jobs import Job, Run


class _Summarised(NamedTuple):
    finding: Finding
    contrast: str | None = None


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
        summarised = await asyncio.to_thread(self._summarise, path)
        self.finding = summarised.finding
        self.contrast = summarised.contrast

    def _summarise(self, path: str) -> _Summarised:
        full = self._folder.inside(path)
        kind = sl.stored_kind(full)
        if kind == "tuned":
            tuned = sl.Tuned.load(full)
            return _Summarised(Finding.of_overview(sl.overview(tuned), tuned))
        if kind == "results" and full.is_dir():
            results = sl.load(full)
            contrast = _contrast_of(results)
            return _Summarised(Finding.of_overview(sl.overview(results, contrast=contrast)), contrast)
        return _Summarised(Finding.of_overview(sl.overview(full)))


def _contrast_of(results: sl.Results) -> str | None:
    """Returns the grid's contrast for a loss that has both its sides, so that its effects are those that Find shows."""
    table = results.scan()
    if results.manifest.kind != "loss" or table.collect_schema().get(WANTED) != pl.Boolean:
        return None
    sides = table.select(WANTED).unique().collect()[WANTED]
    return WANTED if set(sides) == {True, False} else None
