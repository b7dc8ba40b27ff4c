"""All that one browser tab holds. It lives here and not in the browser, so a reload loses nothing, not even work."""

from functools import partial
from typing import Literal

import steerline as sl
from steerline_play.work.chat import Chat
from steerline_play.work.contrast import Contrast
from steerline_play.work.examples import EXAMPLES, Example
from steerline_play.work.find import Find
from steerline_play.work.folder import Folder
from steerline_play.work.inspection import Inspection
from steerline_play.work.jobs import Job, Run
from steerline_play.work.library import Library
from steerline_play.work.model import Model
from steerline_play.work.results import StoredResults
from steerline_play.work.steering import Steering

Part = Literal["chat", "find", "inspect", "results"]
# An example steers this band of the model's depth, whose layers share this multiple of the lists' mean difference.
_BAND = (5 / 16, 11 / 16)
_BAND_DOSE = 2.0


class Tab:
    def __init__(self, model: Model, folder: Folder) -> None:
        self.model = model
        self.folder = folder
        self.part: Part = "chat"
        self.is_dark: bool | None = None  # None follows the system
        self.library = Library(model.info)
        self.steering = Steering(self.library)
        self.chat = Chat(model, self.steering)
        self.find = Find(model, folder, self.library)
        self.inspection = Inspection(model, self.steering)
        self.results = StoredResults(folder)
        self.intake = Job()  # which brings a steer into the chat

    def refresh(self) -> None:
        """Follows a change of the steers or of the part that is shown."""
        self.chat.refresh()
        if self.part == "inspect":
            self.inspection.refresh()

    def show(self, part: Part) -> None:
        self.part = part
        self.refresh()
        if part == "results":
            self.results.look()

    def try_example(self, example: Example) -> None:
        """Also puts the example's lists into Find, unless something has been typed there."""
        self.intake.start(partial(self._try, example))
        if self.find.lists.are_empty and not self.find.trait and not self.find.upload:
            self.find.fill_in(example)

    def take_to_chat(self, steers: list[sl.Steer], vectors: sl.Vectors) -> None:
        try:
            self._steer_chat(steers, vectors, EXAMPLES[0])
        except sl.SteerlineError as error:
            self.intake.fail(str(error))
        else:
            self.intake.clear()
        self.show("chat")

    def stop(self) -> None:
        """Stops all the tab's work."""
        jobs = [self.intake, self.find.job, self.find.grid_job, self.inspection.job]
        jobs += [self.results.listing_job, self.results.job, self.chat.plain.job, self.chat.steered.job]
        for job in jobs:
            job.stop()

    def _steer_chat(self, steers: list[sl.Steer], vectors: sl.Vectors, example: Example) -> None:
        """Puts the chat under these steers alone. If nothing has been asked there, the example's question is."""
        self.steering.take(steers, vectors)
        if not self.chat.questions:
            self.chat.ask(example.question if self.chat.is_chat else example.opening)
        self.refresh()

    async def _try(self, example: Example, run: Run) -> None:
        run.report("Making the vector")
        contrast = Contrast.of_lists(example.lists(), is_chat=not self.model.lacks.chat)
        call = contrast.split().for_the_vector.extraction(example.name).call  # as in Find, so that it is one vector
        client = await self.model.client()
        vectors = await client.extract(*call.arguments, **call.keywords)
        band = _band(self.model.info.layers)
        steer = sl.Steer(example.name, band, alpha=round(_BAND_DOSE / len(band), 2), positions="reply")
        self._steer_chat([steer], vectors, example)


class Tabs:
    """The tabs by their ids. Past a limit, the one that was loaded longest ago and has no page is forgotten."""

    MOST_CLOSED = 20

    def __init__(self, model: Model, folder: Folder) -> None:
        self._model = model
        self._folder = folder
        self._tabs: dict[str, Tab] = {}  # in the order in which they were last loaded

    def load(self, tab_id: str, open_ids: set[str]) -> Tab:
        tab = self._tabs.pop(tab_id, None) or Tab(self._model, self._folder)
        closed_ids = [other for other in self._tabs if other not in open_ids]
        for forgotten in closed_ids[: -self.MOST_CLOSED]:
            self._tabs.pop(forgotten).stop()
        self._tabs[tab_id] = tab
        return tab

    def stop(self) -> None:
        for tab in self._tabs.values():
            tab.stop()


def _band(depth: int) -> range:
    first, stop = (int(share * depth) for share in _BAND)
    return range(first, max(stop, first + 1))
