"""From monitors, as users write them, to what an engine reads for each token."""

from collections.abc import Sequence
from dataclasses import dataclass

from steerline_data.errors import error_context
from steerline_data.generating import Monitor
from steerline_data.layers import model_layers
from steerline_data.sae import check_feature
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.generation import MonitorDirection, Monitored, MonitorFeature
from steerline_server.limits import OverLimit

_MOST_MONITORS = 4096


@dataclass(frozen=True)
class CheckedMonitors:
    given: Sequence[Monitor]
    monitored: Sequence[Monitored]  # one for each

    def first_tripped(self, readings: Sequence[float]) -> int | None:
        """Returns the index of the first monitor whose reading is past its threshold, if there is one."""
        for index, (monitor, reading) in enumerate(zip(self.given, readings, strict=True)):
            if monitor.trips(reading):
                return index
        return None


def check_monitors(monitors: Sequence[Monitor], resolver: VectorResolver) -> CheckedMonitors:
    """Finds what each monitor reads, or refuses one that the model or the engine cannot read."""
    if len(monitors) > _MOST_MONITORS:
        raise OverLimit(f"{len(monitors)} monitors are over the limit of {_MOST_MONITORS}; capture projections instead")
    monitored = []
    for index, monitor in enumerate(monitors):
        with error_context(f"monitor {index}"):
            monitored.append(_monitored(monitor, resolver))
    return CheckedMonitors(monitors, monitored)


def _monitored(monitor: Monitor, resolver: VectorResolver) -> Monitored:
    model = resolver.model
    if monitor.encoder and monitor.feature is not None:
        model.require("features")
        sae = resolver.sae(monitor.encoder)
        check_feature(monitor.encoder, monitor.feature, sae.features)
        return MonitorFeature(sae, monitor.feature)
    assert monitor.vector and monitor.layer is not None
    [layer] = model_layers(monitor.layer, model.layers)
    site = model.site(layer, monitor.site, monitor.heads)
    return MonitorDirection(site.whole, resolver.probe(monitor.vector, site))
