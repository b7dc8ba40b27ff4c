"""From steers, as users write them, to the edits that an engine applies."""

from collections import Counter
from collections.abc import Sequence

from steerline_data.errors import SteerlineError, about
from steerline_data.layers import model_layers
from steerline_data.positions import parse_positions
from steerline_data.steer import Steer
from steerline_server.calls.vector_sets import Scope
from steerline_server.engines.base import Edit, Effect, Gate, Variant


def make_variant(steers: Sequence[Steer], scope: Scope, layers: int, per_layer: int) -> Variant:
    edits = []
    for index, steer in enumerate(steers):
        with about(f"steer {index}"):
            edits += [make_edit(steer, layer, scope, index) for layer in model_layers(steer.layers, layers)]
    for layer, count in Counter(edit.effect.layer for edit in edits).items():
        if count > per_layer:
            raise SteerlineError(
                f"layer {layer} has {count} steers and the limit is {per_layer}; "
                "add their vectors together, or serve with --limit steers_per_layer=N (in a vLLM plugin, max_steers)"
            )
    return tuple(sorted(edits, key=lambda edit: edit.effect.layer))


def make_edit(steer: Steer, layer: int, scope: Scope, index: int = 0) -> Edit:
    row = layer if steer.from_layer is None else steer.from_layer
    direction, norm = scope.unit(steer.vector, row)
    constant, per_norm, per_projection = {
        ("add", "absolute"): (steer.alpha * norm, 0.0, 0.0),
        ("add", "relative"): (0.0, steer.alpha, 0.0),
        ("project_out", "absolute"): (0.0, 0.0, -steer.alpha),
        ("clamp", "absolute"): (steer.alpha, 0.0, -1.0),
        ("clamp", "relative"): (0.0, steer.alpha, -1.0),
    }[steer.op, steer.scale]
    gate = None
    if steer.when is not None:
        with about("when"):
            name = steer.when["vector"]
            sign, threshold = (1.0, steer.when["above"]) if "above" in steer.when else (-1.0, steer.when["below"])
            gate = Gate(sign, threshold, (scope.owner(name).hash, name, layer), scope.unit(name, layer)[0])
    key = (scope.owner(steer.vector).hash, steer.vector, row)
    effect = Effect(layer, constant, per_norm, per_projection, steer.keep_norm, key, direction, gate)
    return Edit(effect, parse_positions(steer.positions), index)
