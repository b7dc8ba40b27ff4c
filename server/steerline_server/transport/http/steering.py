"""What steers and watches a request: the preset that it names as its model, and then its own `vllm_xargs.steerline`."""

from collections.abc import Mapping
from typing import NamedTuple

from steerline_data.cases import Preset
from steerline_data.errors import SteerlineError, error_context
from steerline_data.steer import Steer
from steerline_server.calls.common import Backend
from steerline_server.calls.monitors import CheckedMonitors, check_monitors
from steerline_server.engines.edits.from_steers import make_case
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.request_spec import KEY, RequestSpec, check_scorable, read_spec
from steerline_server.errors import NotFound
from steerline_server.transport.http.bodies import GeneratingBody


class Steering(NamedTuple):
    """A request's steers and monitors. In each, its preset's come first."""

    steers: list[Steer]
    monitors: CheckedMonitors
    resolver: VectorResolver  # finds their vectors


class Models:
    """The served model, under the name that it was started with, and its presets."""

    def __init__(self, name: str, presets: Mapping[str, Preset]) -> None:
        if name in presets:
            raise SteerlineError(f"a preset cannot have the model's own name, {name!r}")
        self.name = name
        self.by_name = {name: Preset(), **presets}

    def check(self, backend: Backend) -> None:
        """Refuses a preset that cannot run on this model."""
        resolver = backend.vector_sets.resolver(())
        for name, preset in self.by_name.items():
            with error_context(f"preset {name!r}"):
                make_case(preset.steers, resolver, backend.limits.steers_per_layer)
                check_monitors(preset.monitors, resolver)
                if any(steer.parsed_positions().spans for steer in preset.steers):
                    raise SteerlineError("a request over HTTP has no spans for its positions to name")

    def named(self, name: str | None) -> str:
        """Returns the name of the model that a request asks for, or refuses one that is not served."""
        if name is None and len(self.by_name) > 1:
            raise SteerlineError("this server has presets, so the request must name its model; see /v1/models")
        if name is not None and name not in self.by_name:
            raise NotFound(f"the model {name!r:.200} does not exist; /v1/models lists those that do")
        return name or self.name

    def wants_bos(self, backend: Backend, name: str | None) -> bool:
        """Returns whether the preset runs an SAE that was trained on texts with a start token."""
        preset = self.by_name[self.named(name or self.name)]
        return backend.vector_sets.resolver(()).wants_bos([*preset.steers, *preset.monitors])

    def steering(self, backend: Backend, body: GeneratingBody) -> Steering:
        name = self.named(body.model)
        preset = self.by_name[name]
        own = _own_spec(backend, body)
        with error_context(f"preset {name!r}"):
            if any(monitor.can_trip for monitor in preset.monitors):
                _check_does_not_evade(body, own)
            if body.scores_prompt:
                check_scorable(preset.steers)
        resolver = VectorResolver(backend.model, [*backend.vector_sets.preloaded, *own.sets])
        monitors = check_monitors([*preset.monitors, *own.monitors], resolver)
        return Steering([*preset.steers, *own.steers], monitors, resolver)


def _own_spec(backend: Backend, body: GeneratingBody) -> RequestSpec:
    if unknown := sorted(body.vllm_xargs.keys() - {KEY}):
        raise SteerlineError(f"vllm_xargs has {unknown[0]!r:.40}, and only {KEY!r} is understood")
    if KEY not in body.vllm_xargs:
        return RequestSpec()
    with error_context(f"vllm_xargs.{KEY}"):
        spec = read_spec(body.vllm_xargs[KEY], backend.model)
        if body.scores_prompt:
            check_scorable(spec.steers)
    return spec


def _check_does_not_evade(body: GeneratingBody, own: RequestSpec) -> None:
    """Refuses what would take a request round a preset's threshold.

    A steer can set a reading to anything. Readings of the request's choice can spell out the state that made a
    withheld token. And a prompt's logprobs say what the model would write, where no monitor reads.
    """
    if own.steers or own.sets or own.monitors:
        raise SteerlineError(
            "it has a monitor with a threshold, which a request's own steers, vectors or monitors could get round; "
            "leave them out, or name the served model itself and give all steers and monitors in vllm_xargs"
        )
    if body.scores_prompt:
        raise SteerlineError(
            "it has a monitor with a threshold, which does not watch a prompt's logprobs; leave those out, or ask a "
            "preset that has no threshold"
        )
