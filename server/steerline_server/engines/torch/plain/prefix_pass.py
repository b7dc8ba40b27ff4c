"""The pass that caches shared prefixes, for scores and for generations."""

from collections.abc import Sequence

from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.plain.cached_model import CachedModel
from steerline_server.engines.torch.plain.caches import CachedTexts
from steerline_server.engines.torch.plain.hooks import FedSequence, PlainHooks
from steerline_server.engines.torch.plain.prefixes import Candidate, Prefix


def run_prefixes(
    model: CachedModel, sites: ModelSites, prefixes: Sequence[Prefix], candidates: Sequence[Candidate]
) -> CachedTexts:
    """Returns a cache with a row for each prefix. Any of a prefix's members says how it is steered."""
    texts = []
    fed = []
    for prefix in prefixes:
        member = candidates[prefix.members[0]]
        texts.append(member.tokens[: prefix.length])
        fed.append(FedSequence(member.case, member.prompt_length, range(prefix.length)))
    with PlainHooks(model.model, sites, fed, padded_on_left=True).attached():
        cached = model.predict(texts).cached
    assert cached is not None  # or the trial at the start would have allowed no prefix
    return cached
