"""The stored results in the page's folder, and the one that is open."""

import asyncio
from functools import partial

import steerline as sl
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
        self.finding = await asyncio.to_thread(self._finding, path)

    def _finding(self, path: str) -> Finding:
        full = self._folder.inside(path)
        overview = sl.overview(full)  # first, since it refuses whatever is no plain file
        tuned = sl.Tuned.load(full) if sl.stored_kind(full) == "tuned" else None
        return Finding.of_overview(overview, tuned)
