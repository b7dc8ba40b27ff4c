"""What the part Inspect is asked for, and the picture that it has."""

from contextlib import aclosing
from dataclasses import replace
from functools import partial

from steerline_play.work.insides import Picture, Request, Texts, View, attention, lens, patching
from steerline_play.work.jobs import Job, Run
from steerline_play.work.model import Model
from steerline_play.work.steering import Applied, Steering


class Inspection:
    def __init__(self, model: Model, steering: Steering) -> None:
        self._model = model
        self._steering = steering
        self.lacks: dict[View, str] = {
            "lens": model.lacks.lens,
            "attention": model.lacks.attention,
            "patching": model.lacks.patching,
        }
        self.view: View = next((view for view, reason in self.lacks.items() if not reason), "lens")
        self.texts = Texts()
        self.is_chat = False
        self.is_steered = True
        # Those whose attention can be shown. Where there are none, the greyed control still needs some to list.
        self.layers = model.info.attention_layers or list(range(model.info.layers))
        self.layer = self.layers[len(self.layers) // 2]
        self.head = 0
        self.job = Job()
        self.picture: Picture | None = None
        self._request: Request | None = None

    @property
    def obstacle(self) -> str:
        """Says why there is nothing to show, or is ""."""
        if self.is_steered and self._steering.has_problem:
            return "A steer needs mending."
        return self.lacks[self.view]

    def describe_steers(self) -> str:
        """Says which steers the picture is under."""
        steers = self._request.applied.steers if self._request else ()
        if not steers:
            return "No steer acts."
        description = f"Under {', '.join(str(steer.vector or steer.op) for steer in steers)}."
        if any(steer.positions == "reply" for steer in steers):
            description += " A steer at the positions “reply” acts here on the last token alone; “all” steers each."
        return description

    def submit(self) -> None:
        """Draws the picture again in any case."""
        self._request = None
        self.refresh()

    def refresh(self) -> None:
        """Draws the picture again if anything that decides it has changed."""
        request = None
        if not self.obstacle:
            applied = self._steering.applied() if self.is_steered else Applied()
            request = Request(self.view, replace(self.texts), self.is_chat, applied, self.layer, self.head)
        if request == self._request:
            return
        self._request = request
        self.picture = None
        if request:
            self.job.start(partial(self._draw, request))
        else:
            self.job.clear()

    async def _draw(self, request: Request, run: Run) -> None:
        run.report("Running the prompt")
        client = await self._model.client()
        if request.view == "lens":
            self.picture = await lens(client, request)
        elif request.view == "attention":
            self.picture = await attention(client, request)
        else:
            async with aclosing(patching(client, request, self._model.info.layers, run)) as pictures:
                async for picture in pictures:
                    self.picture = picture
