"""Whether a dump can show what its features mean, and what a reader should be told of it."""

from collections.abc import Sequence

from steerline_data.errors import SteerlineError
from steerline_data.features.totals import Totals
from steerline_data.sae import Sae, check_feature
from steerline_data.store.manifest import Manifest
from steerline_data.store.results import Results

_EVERY_POSITION = 'positions="all" (--positions all)'


def check_has_features(dump: Results) -> None:
    """Refuses what is not a dump of single tokens' features."""
    if not isinstance(dump, Results):
        raise SteerlineError(f"give what `capture` or `load` returned, or a dump's folder; not {type(dump).__name__}")
    manifest = dump.manifest
    if not manifest.sae_name:
        raise SteerlineError(
            f"this {manifest.kind} holds no SAE's features; make a dump with encode= (--encode) and {_EVERY_POSITION}"
        )
    if manifest.request.get("pool"):
        raise SteerlineError(
            f"this dump holds each text's mean, and no tokens to show; make one with {_EVERY_POSITION} and no pool"
        )


def check_has_contexts(manifest: Manifest, totals: Totals) -> None:
    if not totals.has_neighbours:
        raise SteerlineError(
            f"this dump holds only lone tokens, at the positions {manifest.request['positions']!r}, and so no "
            f"contexts; make one of whole texts, with {_EVERY_POSITION}"
        )


def check_model(manifest: Manifest, model: str, revision: str) -> None:
    """Refuses a model other than the dump's. A folder's revision is a hash of its files, so it may have moved."""
    if revision == manifest.revision:
        return
    if model == manifest.model:
        raise SteerlineError(
            f"the dump was made on {model} at revision {manifest.revision}, and this one is {revision}; "
            "load the dump's revision (--revision), or make the dump again"
        )
    raise SteerlineError(
        f"the dump was made on {manifest.model}, and its tokens and features mean nothing in {model}; "
        "use the dump's model"
    )


def identifies_its_sae(manifest: Manifest) -> bool:
    """Before format 3, an SAE was hashed in another way, and some were read differently."""
    return manifest.format_version >= 3


def check_sae(manifest: Manifest, sae: Sae, features: Sequence[int]) -> None:
    """Refuses an SAE other than the dump's, whatever its name is now, and a feature that it lacks."""
    name = manifest.sae_name
    if identifies_its_sae(manifest) and sae.hash_if_named(name) not in manifest.set_hashes:
        raise SteerlineError(
            f"this SAE is not the one that the dump was made with, {name!r}; give the same files, and load them with "
            "the same site, layer, center and bos"
        )
    for feature in features:
        check_feature(name, feature, sae.features)


def title(dump: Results) -> str:
    site, layer = dump.scan().select("site", "layer").head(1).collect().row(0)
    return f"Features of {dump.manifest.sae_name}, at {site} of layer {layer} in {dump.manifest.model}"


def notes(manifest: Manifest, totals: Totals) -> list[str]:
    """Returns sentences on what the figures are of."""
    sentences = [f"From {totals.tokens:,} tokens, without position 0."]
    if not manifest.complete:
        sentences.append("The dump is unfinished, and only the rows that it has were read.")
    if manifest.request["positions"] not in ("all", "prompt"):
        sentences.append(
            f"The dump holds only the positions {manifest.request['positions']!r}, and so do the contexts."
        )
    if manifest.request.get("steers"):
        sentences.append("The model was steered while the dump was made.")
    return sentences
