"""What a request is steered by: the preset that it names as its model, and then its own `vllm_xargs.steerline`."""

from collections.abc import Mapping, Sequence

from steerline_data.errors import SteerlineError, error_context
from steerline_data.steer import Steer
from steerline_server.calls.common import Backend
from steerline_server.engines.edits.from_steers import make_case
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.request_spec import KEY, check_scorable, read_spec
from steerline_server.errors import NotFound
from steerline_server.transport.http.bodies import GeneratingBody


class Models:
    """The served model, under the name that it was started with, and its presets."""

    def __init__(self, name: str, presets: Mapping[str, Sequence[Steer]]) -> None:
        if name in presets:
            raise SteerlineError(f"a preset cannot have the model's own name, {name!r}")
        self.name = name
        self.steers_by_name = {name: (), **presets}

    def check(self, backend: Backend) -> None:
        """Refuses a preset that cannot run on this model."""
        for name, steers in self.steers_by_name.items():
            with error_context(f"preset {name!r}"):
                make_case(steers, backend.vector_sets.resolver(()), backend.limits.steers_per_layer)
                if any(steer.parsed_positions().spans for steer in steers):
                    raise SteerlineError("a request over HTTP has no spans for its positions to name")

    def named(self, name: str | None) -> str:
        """Returns the name of the model that a request asks for, or refuses one that is not served."""
        if name is None and len(self.steers_by_name) > 1:
            raise SteerlineError("this server has presets, so the request must name its model; see /v1/models")
        if name is not None and name not in self.steers_by_name:
            raise NotFound(f"the model {name!r:.200} does not exist; /v1/models lists those that do")
        return name or self.name

    def wants_bos(self, backend: Backend, name: str | None) -> bool:
        """Returns whether the preset runs an SAE that was trained on texts with a start token."""
        steers = self.steers_by_name[self.named(name or self.name)]
        return backend.vector_sets.resolver(()).wants_bos(steers)

    def steering(self, backend: Backend, body: GeneratingBody) -> tuple[list[Steer], VectorResolver]:
        """Returns the preset's steers and then the request's own, and what finds their vectors."""
        name = self.named(body.model)
        steers = list(self.steers_by_name[name])
        sets = list(backend.vector_sets.preloaded)
        if body.scores_prompt:
            with error_context(f"preset {name!r}"):
                check_scorable(steers)
        if unknown := sorted(body.vllm_xargs.keys() - {KEY}):
            raise SteerlineError(f"vllm_xargs has {unknown[0]!r:.40}, and only {KEY!r} is understood")
        if KEY in body.vllm_xargs:
            with error_context(f"vllm_xargs.{KEY}"):
                request_steers, inline_sets = read_spec(body.vllm_xargs[KEY], backend.model)
                if body.scores_prompt:
                    check_scorable(request_steers)
            steers += request_steers
            sets += inline_sets
        return steers, VectorResolver(backend.model, sets)
