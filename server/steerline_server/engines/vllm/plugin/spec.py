"""From a request's `extra_args["steerline"]` to checked edits."""

import functools
import operator

from steerline_data.errors import SteerlineError
from steerline_data.vectors import Vectors
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.edits.from_steers import make_case
from steerline_server.engines.edits.vector_resolver import VectorResolver, check_fits
from steerline_server.engines.request_spec import check_scorable, read_spec
from steerline_server.engines.vllm.options import PluginOptions


class SpecReader:
    def __init__(self, model: ModelInfo, options: PluginOptions) -> None:
        self.model = model
        self._max_steers = options.max_steers
        self._preloaded: list[Vectors] = []
        if options.vectors:
            joined = functools.reduce(operator.or_, map(Vectors.load, options.vectors))
            self._preloaded.append(check_fits(joined, model))
        self._resolver = VectorResolver(model, self._preloaded)

    def case(self, given: object, scores_prompt: bool) -> Case:
        """Returns a spec's edits. `scores_prompt` says that the request asks for its prompt's logprobs."""
        spec = read_spec(given, self.model)
        if spec.monitors:
            raise SteerlineError(
                "vLLM by itself cannot report monitors' readings or stop at them; serve the model with "
                "`steerline serve MODEL --engine vllm --http-port PORT`, which takes the same request"
            )
        if scores_prompt:
            check_scorable(spec.steers)
        resolver = VectorResolver(self.model, [*self._preloaded, *spec.sets]) if spec.sets else self._resolver
        return make_case(spec.steers, resolver, self._max_steers)
