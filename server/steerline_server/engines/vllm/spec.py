"""From a request's `extra_args["steerline"]` to checked edits."""

import functools
import json
import operator
from collections.abc import Mapping
from typing import Any

from steerline_data.errors import SteerlineError, about
from steerline_data.layers import model_layers
from steerline_data.steer import Steer, steer_from_fields
from steerline_data.vectors import Vectors
from steerline_server.calls.steers import make_variant
from steerline_server.calls.vector_sets import Scope, VectorSets
from steerline_server.engines.base import ModelInfo, Variant
from steerline_server.engines.vllm.options import Options

_SHAPE = '{"steers": [...]}, with "vectors": {NAME: {LAYER: [numbers]}} if it brings its own'


class SpecReader:
    def __init__(self, model: ModelInfo, options: Options) -> None:
        self.model = model
        self._max_steers = options.max_steers
        files = map(Vectors.load, options.vectors)
        self._sets = VectorSets(model, functools.reduce(operator.or_, files) if options.vectors else None, capacity=0)
        self._scope = self._sets.scope([])

    def variant(self, spec: object) -> Variant:
        if isinstance(spec, str):  # `vllm_xargs` carries no nested values
            try:
                spec = json.loads(spec)
            except (ValueError, RecursionError) as error:
                raise SteerlineError(f"it is not JSON: {error}") from None
        if not isinstance(spec, Mapping) or not isinstance(spec.get("steers"), list | tuple):
            raise SteerlineError(f"it must be {_SHAPE}")
        if unknown := spec.keys() - {"steers", "vectors"}:
            raise SteerlineError(f"it has no field {unknown.pop()!r:.40}; it must be {_SHAPE}")
        steers = []
        for index, given in enumerate(spec["steers"]):
            with about(f"steer {index}"):
                steers.append(given if isinstance(given, Steer) else steer_from_fields(given))
        scope = self._scope
        if spec.get("vectors") not in (None, {}):
            with about("vectors"):
                inline = self._sets.fitting(self._inline(spec["vectors"]))
                scope = Scope([*filter(None, [self._sets.preloaded]), inline])
        return make_variant(steers, scope, self.model.layers, self._max_steers)

    def _inline(self, given: object) -> Vectors:
        if isinstance(given, Vectors):
            return given
        if not isinstance(given, Mapping) or any(isinstance(rows, str) for rows in given.values()):
            raise SteerlineError("give {NAME: {LAYER: [numbers]}}; files are named when the server starts")
        return Vectors({name: self._rows(rows) for name, rows in given.items()})

    def _rows(self, rows: Any) -> Any:
        if not isinstance(rows, Mapping):
            return rows
        # JSON's keys are strings. They are checked first because the highest layer sets the size of an array.
        layers = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 9 else key for key in rows]
        return dict(zip(model_layers(layers, self.model.layers), rows.values(), strict=True))
