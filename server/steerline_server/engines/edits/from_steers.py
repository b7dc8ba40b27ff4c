"""From steers, as users write them, to the edits that an engine applies."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import model_layers
from steerline_data.sites import DEFAULT_SITE, Site
from steerline_data.steer import Steer
from steerline_server.engines.edits.edit import Case, Edit
from steerline_server.engines.edits.operators import Direction, Feature, Gate, Operator, RankOne, Subspace
from steerline_server.engines.edits.vector_resolver import PolarVector, VectorResolver


def make_case(steers: Sequence[Steer], resolver: VectorResolver, per_site: int, background: Case = ()) -> Case:
    """Returns the background's edits and the steers', in order. Refuses more than `per_site` of them at one site."""
    edits = list(background)
    for number, steer in enumerate(steers):
        with error_context(f"steer {number}"):
            edits += _edits(steer, resolver, number)
    if len(edits) > per_site:
        _check_count_at_each_site(edits, per_site, steers, has_background=bool(background))
    return in_order(edits)


def in_order(edits: Iterable[Edit]) -> Case:
    return tuple(sorted(edits, key=lambda edit: edit.site.order))


def check_positions(case: Iterable[Edit], length: int, continued: bool) -> None:
    """Refuses a steer that would act on nothing. With `continued`, tokens run through the model after the prompt."""
    steer_by_positions = {edit.positions: edit.steer for edit in case}
    for positions, steer in steer_by_positions.items():
        with error_context(f"steer {steer}"):
            positions.check(length, continued)


def _check_count_at_each_site(edits: list[Edit], limit: int, steers: Sequence[Steer], has_background: bool) -> None:
    for site, count in Counter(edit.site for edit in edits).items():
        if count > limit:
            remedy = "serve with --limit steers_per_layer=N (in a vLLM plugin, max_steers)"
            if not has_background:
                steers_at_site = [steers[edit.steer] for edit in edits if edit.site == site]
                if _equal_their_sum(steers_at_site):
                    remedy = f"add their vectors together, each times its alpha, or {remedy}"
            if count > len({edit.steer for edit in edits if edit.site == site}) and not has_background:
                remedy = f"a subspace counts once for each of its dimensions; {remedy}"
            raise SteerlineError(f"{_named(site)} has {count} steers and the limit is {limit}; {remedy}")


def _named(site: Site) -> str:
    layer = f"layer {site.layer}"
    if site.heads:
        return f"head {site.heads[0]} of {site.component} at {layer}"
    return layer if site.component == DEFAULT_SITE else f"{site.component} at {layer}"


def _edits(steer: Steer, resolver: VectorResolver, number: int) -> Iterator[Edit]:
    """Yields an edit for each layer and each chosen head. `number` is the steer's place in its request."""
    positions = steer.parsed_positions()
    for site in _sites(steer, resolver):
        gate = _gate(steer, site, resolver)
        operator = _operator(steer, site, resolver)
        operators: Sequence[Operator] = [operator]
        if resolver.model.rank_one_only:
            operators = _as_rank_one(operator, gate, resolver.model.engine)
        for part in operators:
            yield Edit(site, positions, part, gate, steer.keep_norm, number)


def _sites(steer: Steer, resolver: VectorResolver) -> list[Site]:
    if steer.sae_name:
        sae = resolver.sae(steer.sae_name)
        return [sae.layer_site]
    assert steer.layers is not None
    layers = model_layers(steer.layers, resolver.model.layers)
    if len(layers) == resolver.model.layers:  # which is how "all" arrives in a message
        layers = resolver.model.layers_with(steer.site)
    sites = resolver.model.sites(layers, steer.site, steer.heads)
    if not sites[0].heads:
        return list(sites)
    return [site._replace(heads=(head,)) for site in sites for head in site.heads]


def _gate(steer: Steer, site: Site, resolver: VectorResolver) -> Gate | None:
    if steer.when is None:
        return None
    with error_context("when"):
        direction = resolver.direction(steer.when["vector"], site).direction
    if "above" in steer.when:
        return Gate(direction, sign=1.0, threshold=steer.when["above"])
    return Gate(direction, sign=-1.0, threshold=steer.when["below"])


def _operator(steer: Steer, site: Site, resolver: VectorResolver) -> Operator:
    if steer.sae_name and steer.feature is not None:
        decoder_row = resolver.decoder_row(steer.sae_name, steer.feature)  # which checks the feature, for a clamp too
        if steer.op == "clamp":
            return Feature(resolver.sae(steer.sae_name), steer.feature, steer.alpha)
        return _along(decoder_row, steer)
    if steer.vector is None:  # it zeroes the site
        return RankOne(None, erase=True)
    if isinstance(steer.vector, str):
        return _along(resolver.direction(steer.vector, site, steer.from_layer), steer)
    return Subspace(resolver.basis(tuple(steer.vector), site, steer.from_layer), steer.alpha)


def _along(vector: PolarVector, steer: Steer) -> RankOne:
    """Returns the steer's op along one vector. docs/steering.md has the equation of each."""
    if steer.op == "project_out":
        return RankOne(vector.direction, per_projection=-steer.alpha)
    per_projection = -1.0 if steer.op == "clamp" else 0.0  # a clamp first takes away what the state has
    erase = steer.op == "replace"
    if steer.scale == "relative":
        return RankOne(vector.direction, per_norm=steer.alpha, per_projection=per_projection, erase=erase)
    length = steer.alpha if steer.op == "clamp" else steer.alpha * vector.norm
    return RankOne(vector.direction, constant=length, per_projection=per_projection, erase=erase)


def _as_rank_one(operator: Operator, gate: Gate | None, engine: str) -> list[RankOne]:
    """Returns operators of rank one that do the same in turn, or refuses."""
    if isinstance(operator, RankOne):
        return [operator]
    if not isinstance(operator, Subspace):
        raise SteerlineError(f"the {engine} engine cannot clamp an SAE's feature; use the torch engine")
    if gate:  # it would be read anew for each direction
        raise SteerlineError(f"the {engine} engine cannot project out a subspace under a gate; use the torch engine")
    directions = [Direction((operator.basis.key, number), unit) for number, unit in enumerate(operator.basis.unit)]
    return [RankOne(direction, per_projection=-operator.alpha) for direction in directions]


def _equal_their_sum(steers: Sequence[Steer]) -> bool:
    """Says whether one steer along the sum of their vectors does the same. Only plain additions commute like that."""
    for steer in steers:
        if steer.op != "add" or steer.scale != "absolute" or steer.keep_norm or steer.when is not None:
            return False
    return len({steer.positions for steer in steers}) == 1
