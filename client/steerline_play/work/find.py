"""Finding a steer: from a trait, from two lists of examples, or from a file. Each way ends in a grid."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import steerline as sl
from steerline_play.work.contrast import Contrast, Lists
from steerline_play.work.examples import Example
from steerline_play.work.findings import Finding
from steerline_play.work.folder import Folder, own_path
from steerline_play.work.grid import DEFAULT_DOSES, Grid, parse_doses
from steerline_play.work.jobs import Job, Run
from steerline_play.work.layer_order import coarse_to_fine
from steerline_play.work.library import Library
from steerline_play.work.model import Model
from steerline_play.work.recipes import Call, Recipe
from steerline_play.work.uploads import Upload, read_upload
from steerline_play.work.yardsticks import Yardstick

Way = Literal["trait", "examples", "file"]
_LONGEST_NAME = 40
_OF_A_SEARCH = (
    "Each cell steers one layer along the mean difference between the search's replies with the trait and without. "
    "That is another vector than the tuned steer's, which has only its own layers."
)
_OF_EXAMPLES = "Each cell steers one layer. It is measured on the end of each list, which the vector never saw."
_OF_A_FILE = "Each cell steers one of the vector's layers."


class Find:
    def __init__(self, model: Model, folder: Folder, library: Library) -> None:
        self._model = model
        self._folder = folder
        self._library = library
        self._is_chat = not model.lacks.chat
        # The form.
        self.way: Way = "examples" if model.lacks.trait else "trait"
        self.trait = ""
        self.name = "mine"
        self.lists = Lists()
        self.upload: Upload | None = None
        self.upload_layers = ""
        self.upload_lists = Lists()  # on which to measure it
        self.doses = DEFAULT_DOSES
        # What has been found.
        self.job = Job()
        self.finding: Finding | None = None
        self.recipe: Recipe | None = None  # of the finding
        self.found: Sequence[str] = ()  # the vectors that a grid can be of
        # Its grid.
        self.grid_job = Job()
        self.grid_vector = ""
        self.grid_subject = ""  # what that vector is, and what it is measured on
        self.grid: Grid | None = None
        self._yardstick: Yardstick | None = None

    def fill_in(self, example: Example) -> None:
        self.way = "examples"
        self.name = example.name
        typed = example.lists()
        self.lists.wanted = typed.wanted  # in place, since the fields on the screen are bound to these lists
        self.lists.unwanted = typed.unwanted

    def start(self) -> None:
        """Begins from the form as it stands. What was found before stays until the form has passed its checks."""
        if self.way == "trait":
            self.job.start(partial(self._search, self.trait))
        elif self.way == "examples":
            self.job.start(partial(self._extract, self.name, replace(self.lists)))
        else:
            self.job.start(partial(self._read, self.upload, self.upload_layers, replace(self.upload_lists)))

    def refuse(self, reason: str) -> None:
        """Reports a file that the browser would not send."""
        self.upload = None
        self.job.fail(reason)

    def measure(self, vector: str) -> None:
        """Starts the grid of one of the vectors that were found."""
        self.grid_vector = vector
        self.grid_job.start(self._fill_grid)

    def _forget(self) -> None:
        self.finding = None
        self.recipe = None
        self.found = ()
        self.grid = None
        self.grid_job.clear()

    async def _search(self, description: str, run: Run) -> None:
        trait = sl.Trait(description)  # a plain string could name a file
        client = await self._model.client()
        self._forget()
        out = own_path(trait.description, identity=trait.description + self._model.info.fingerprint)
        run.report("Waiting for the same search to end")
        async with self._folder.writers[out]:
            run.report("Loading the judge")
            tuned = await client.tune(trait, out=self._folder.inside(out), progress=run.report)
        run.report("Drawing the result")
        self.finding = await asyncio.to_thread(lambda: Finding.of_overview(sl.overview(tuned), tuned))
        self.recipe = Recipe(
            title="The search, which is read from its folder now that it is finished",
            call=Call("tune", [trait], {"out": str(out)}),
            printing="print(result)",
            command=["tune", _as_argument(trait.description)],
        )
        if contrast := Contrast.of_search(tuned):
            run.report("Reading the replies' states")
            split = contrast.split()
            call = split.for_the_vector.extraction(f"{trait.description[:_LONGEST_NAME]} (means)").call
            fitted = await client.extract(*call.arguments, **call.keywords)
            self._offer([fitted], Yardstick.of_contrast(split.held_out), _OF_A_SEARCH)
        else:
            run.warn("There is no grid, since fewer than two of the search's replies are fluent and show the trait.")

    async def _extract(self, name: str, lists: Lists, run: Run) -> None:
        split = Contrast.of_lists(lists, is_chat=self._is_chat).split()
        if not name.strip():
            raise sl.SteerlineError("give the vector a name")
        recipe = split.for_the_vector.extraction(name.strip())
        client = await self._model.client()
        self._forget()
        progress = partial(run.report, "Reading the examples' states")
        fitted = await client.extract(*recipe.call.arguments, **recipe.call.keywords, progress=progress)
        self._offer([fitted], Yardstick.of_contrast(split.held_out), _OF_EXAMPLES)
        self.finding = Finding.of_fitted(fitted)
        self.recipe = recipe

    async def _read(self, upload: Upload | None, layers: str, lists: Lists, run: Run) -> None:
        if upload is None:
            raise sl.SteerlineError("choose a vector file first")
        run.report("Reading the file")
        vectors = await asyncio.to_thread(read_upload, upload, layers)
        sets = [vectors.only([name]) for name in vectors]
        for one in sets:
            await self._model.check_fits(one.renamed(self._library.name_for(one)))
        if lists.are_empty:
            run.report("Generating plain replies to measure on")
            yardstick = await Yardstick.of_plain_replies(await self._model.client(), is_chat=self._is_chat)
        else:
            yardstick = Yardstick.of_contrast(Contrast.of_lists(lists, is_chat=self._is_chat).first_few())
        self._forget()
        self._offer(sets, yardstick, _OF_A_FILE)
        note = f"Its vectors here: {', '.join(self.found)}."
        if layers.strip():
            note += f" As you asked, they have only the layers {layers.strip()}."
        self.finding = Finding(f"{upload.name} fits this model", [note])

    def _offer(self, sets: Sequence[sl.Vectors], yardstick: Yardstick, subject: str) -> None:
        """Keeps the vectors, and starts the first one's grid."""
        self.found = [self._library.add(vectors) for vectors in sets]
        self._yardstick = yardstick
        self.grid_subject = subject
        self.measure(self.found[0])

    async def _fill_grid(self, run: Run) -> None:
        """A grid that was stopped goes on, unless the vector or the doses have changed."""
        assert self._yardstick is not None
        doses = parse_doses(self.doses)
        if self.grid is None or (self.grid.name, self.grid.doses) != (self.grid_vector, doses):
            [vectors] = self._library.sets([self.grid_vector])
            self.grid = Grid(vectors, doses, self._yardstick)
        grid = self.grid
        client = await self._model.client()
        for layers in coarse_to_fine(grid.layers):
            run.report("Measuring every layer and dose", len(grid.points), len(grid.layers) * len(grid.doses))
            if not any(point.layer in layers for point in grid.points):
                grid = await grid.with_more_points(client, layers)
                self.grid = grid


def _as_argument(description: str) -> str:
    """Leads all but a plain phrase with a space, which the command strips, so that it is no flag and names no file."""
    is_plain_phrase = re.fullmatch(r"\w+( \w+)+", description)
    return description if is_plain_phrase else f" {description}"
