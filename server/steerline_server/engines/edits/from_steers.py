"""From steers, as users write them, to the edits that an engine applies."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import model_layers
from steerline_data.sites import Site
from steerline_data.steer import Steer
from steerline_server.engines.edits.edit import Case, Edit
from steerline_server.engines.edits.operators import Direction, Feature, Gate, Operator, RankOne, Subspace
from steerline_server.engines.edits.vector_resolver import VectorResolver


def make_case(steers: Sequence[Steer], resolver: VectorResolver, per_site: int, background: Case = ()) -> Case:
    edits = list(background)
    for index, steer in enumerate(steers):
        with error_context(f"steer {index}"):
            edits += _edits(steer, resolver, index)
    for site, count in Counter(edit.site for edit in edits).items() if len(edits) > per_site else ():
        if count > per_site:
            remedy = "serve with --limit steers_per_layer=N (in a vLLM plugin, max_steers)"
            if not background and _equal_their_sum([steers[edit.steer] for edit in edits if edit.site == site]):
                remedy = f"add their vectors together, each times its alpha, or {remedy}"
            raise SteerlineError(f"layer {site.layer} has {count} steers and the limit is {per_site}; {remedy}")
    return in_order(edits)


def in_order(edits: Iterable[Edit]) -> Case:
    return tuple(sorted(edits, key=lambda edit: edit.site.order))


def check_positions(case: Iterable[Edit], length: int, continued: bool) -> None:
    """Refuses a steer that would act on nothing. With `continued`, tokens run through the model after the prompt."""
    for positions, steer in {edit.positions: edit.steer for edit in case}.items():
        with error_context(f"steer {steer}"):
            positions.check(length, continued)


def _edits(steer: Steer, resolver: VectorResolver, index: int) -> Iterator[Edit]:
    """One for each layer and each chosen head."""
    model, positions = resolver.model, steer.parsed_positions()
    if steer.sae_name:
        sae = resolver.sae(steer.sae_name)
        sites = [Site(sae.layer, sae.site)]
    else:
        assert steer.layers is not None
        first, *others = model_layers(steer.layers, model.layers)
        site = model.site(first, steer.site, steer.heads)
        each_head: list[tuple[int, ...]] = [(head,) for head in site.heads] or [()]
        sites = [Site(layer, site.component, heads) for layer in (first, *others) for heads in each_head]
    for site in sites:
        gate = None
        if steer.when is not None:
            with error_context("when"):
                sign, threshold = (1.0, steer.when["above"]) if "above" in steer.when else (-1.0, steer.when["below"])
                gate = Gate(resolver.direction(steer.when["vector"], site)[0], sign, threshold)
        operator = _operator(steer, site, resolver)
        for part in _of_rank_one(operator, gate, model.engine) if model.rank_one_only else [operator]:
            yield Edit(site, positions, part, gate, steer.keep_norm, index)


def _operator(steer: Steer, site: Site, resolver: VectorResolver) -> Operator:
    origin = site if steer.from_layer is None else site._replace(layer=steer.from_layer)
    if steer.sae_name and steer.feature is not None:
        direction, norm = resolver.decoder_row(steer.sae_name, steer.feature)
        if steer.op == "clamp":
            return Feature(resolver.sae(steer.sae_name), steer.feature, steer.alpha)
    elif steer.vector is None:
        return RankOne(None, erase=True)
    elif not isinstance(steer.vector, str):
        return Subspace(resolver.basis(tuple(steer.vector), origin), steer.alpha)
    else:
        direction, norm = resolver.direction(steer.vector, origin)
    if steer.op == "project_out":
        return RankOne(direction, per_projection=-steer.alpha)
    absolute = steer.alpha if steer.op == "clamp" else steer.alpha * norm
    constant, per_norm = (absolute, 0.0) if steer.scale == "absolute" else (0.0, steer.alpha)
    return RankOne(direction, constant, per_norm, -float(steer.op == "clamp"), erase=steer.op == "replace")


def _of_rank_one(operator: Operator, gate: Gate | None, engine: str) -> list[RankOne]:
    if isinstance(operator, RankOne):
        return [operator]
    if not isinstance(operator, Subspace) or gate:  # the gate would be read anew for each direction
        what = "project out a subspace under a gate" if isinstance(operator, Subspace) else "clamp an SAE's feature"
        raise SteerlineError(f"the {engine} engine cannot {what}; use the torch engine")
    rows = enumerate(operator.basis.unit)
    return [RankOne(Direction((operator.basis.key, at), row), per_projection=-operator.alpha) for at, row in rows]


def _equal_their_sum(steers: Sequence[Steer]) -> bool:
    """Whether one steer along the sum of their vectors does the same. Only plain additions commute like that."""
    plain = all((s.op, s.scale, s.keep_norm, s.when) == ("add", "absolute", False, None) for s in steers)
    return plain and len({steer.positions for steer in steers}) == 1
