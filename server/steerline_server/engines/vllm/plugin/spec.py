"""From a request's `extra_args["steerline"]` to checked instructions."""

import functools
import operator

from vllm.sampling_params import SamplingParams

from steerline_data.errors import SteerlineError
from steerline_data.vectors import Vectors
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.edit import Case
from steerline_server.engines.edits.from_steers import check_positions, make_case
from steerline_server.engines.edits.vector_resolver import VectorResolver, check_fits
from steerline_server.engines.request_spec import check_scorable, read_spec
from steerline_server.engines.vllm.options import PluginOptions, how_to_switch_on
from steerline_server.engines.vllm.packing import CasePacker
from steerline_server.engines.vllm.payloads import Instructions


class SpecReader:
    def __init__(self, model: ModelInfo, options: PluginOptions) -> None:
        self._model = model
        self._options = options
        self._packer = CasePacker(model, options)
        self._preloaded: list[Vectors] = []
        if options.vectors:
            joined = functools.reduce(operator.or_, map(Vectors.load, options.vectors))
            self._preloaded.append(check_fits(joined, model))
        self._resolver = VectorResolver(model, self._preloaded)

    def instructions(self, given: object, prompt_length: int, params: SamplingParams) -> Instructions:
        case = self._case(given, scores_prompt=params.prompt_logprobs is not None)
        for edit in case:
            site = edit.site.component
            if site not in self._options.sites:
                raise SteerlineError(f"steer {edit.steer}: the site {site!r} is switched off; {how_to_switch_on(site)}")
        check_positions(case, prompt_length, continued=params.max_tokens != 1)
        return self._packer.instructions(case, prompt_length)

    def _case(self, given: object, scores_prompt: bool) -> Case:
        """Returns a spec's edits. `scores_prompt` says that the request asks for its prompt's logprobs."""
        spec = read_spec(given, self._model)
        if spec.monitors:
            raise SteerlineError(
                "vLLM by itself cannot report monitors' readings or stop at them; serve the model with "
                "`steerline serve MODEL --engine vllm --http-port PORT`, which takes the same request"
            )
        if scores_prompt:
            check_scorable(spec.steers)
        resolver = VectorResolver(self._model, [*self._preloaded, *spec.sets]) if spec.sets else self._resolver
        return make_case(spec.steers, resolver, self._options.max_steers)
