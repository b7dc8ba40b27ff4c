"""Whether a dump holds the kind of states that a probe was fitted to."""

import warnings
from collections.abc import Mapping

from steerline.probing.record import Source
from steerline_data.errors import SteerlineError
from steerline_data.store.manifest import Manifest

_REVISION_SHOWN = 12


def check_same_model(metadata: Mapping[str, str], manifest: Manifest) -> None:
    """Refuses a dump of other weights than the probe's metadata records.

    A revision is a commit or a hash of the files, so it knows a model that has been moved or renamed. A set that was
    computed from a probe has only the name.
    """
    if "revision" in metadata:
        if metadata["revision"] == manifest.revision:
            return
    elif metadata.get("model", manifest.model) == manifest.model:
        return
    fitted_on = metadata.get("model", "a model")
    dumped_on = manifest.model
    if fitted_on == dumped_on:
        fitted_on += f" at revision {metadata['revision']:.{_REVISION_SHOWN}}"
        dumped_on += f" at revision {manifest.revision:.{_REVISION_SHOWN}}"
    raise SteerlineError(
        f"the probe was fitted on {fitted_on}, and the dump is of another model, {dumped_on}; dump with the probe's "
        "model or, to test it on a fine-tune, take `probe.for_any_model()` (--any-model)"
    )


def check_same_sae(fitted: Source, dumped: Source) -> None:
    """Refuses a dump that is not shown to hold the features of the probe's SAE.

    A manifest has an SAE's name, and its hash among those of all the sets that the request could draw on. No request
    has two SAEs of one name. So if one dump's hashes are all among the other's, that name is of the same SAE in both.
    """
    if dumped.sae is None:
        raise SteerlineError(
            f"the probe reads the features of the SAE {fitted.sae!r}, and the dump holds states; dump with --encode"
        )
    if dumped.sae != fitted.sae:
        raise SteerlineError(
            f"the probe reads the features of the SAE {fitted.sae!r}, and the dump holds those of {dumped.sae!r}; "
            f"dump with the same SAE, under the same name: Sae.load(PATH, {fitted.sae!r}), or --sae {fitted.sae}=PATH"
        )
    fitted_hashes = set(fitted.set_hashes)
    dumped_hashes = set(dumped.set_hashes)
    if fitted_hashes.isdisjoint(dumped_hashes):
        raise SteerlineError(
            f"the dump is of another SAE than the probe's, though both are named {fitted.sae!r}: their weights or "
            "settings differ; dump with the same SAE"
        )
    if not (fitted_hashes <= dumped_hashes or dumped_hashes <= fitted_hashes):
        raise SteerlineError(
            f"the probe's dump and this one were each made with a vector set or an SAE that the other lacked, so "
            f"{fitted.sae!r} may name two SAEs; dump with that SAE alone, on a server that holds no other sets"
        )


def check_same_pooling(fitted: Source, dumped: Source) -> None:
    if fitted.pool == dumped.pool:
        return
    remedy = f"with --pool {fitted.pool}" if fitted.pool else "without --pool"
    raise SteerlineError(
        f"the probe was fitted to {fitted.describe()}, and the dump has another pooling: it holds {dumped.describe()}; "
        f"dump {remedy}"
    )


def warn_of_differences(fitted: Source, dumped: Source) -> None:
    """Names the differences that may be the very thing under test, and that move a score if they are an oversight."""
    differences = []
    if fitted.positions != dumped.positions:
        differences.append(f"was read at positions {dumped.positions!r}, and the probe's at {fitted.positions!r}")
    if dumped.bos and not fitted.bos:
        differences.append("was made with a start token (--bos), and the probe's without")
    if fitted.bos and not dumped.bos:
        differences.append("was made without a start token (--bos), and the probe's with one")
    if fitted.template_options != dumped.template_options:
        differences.append(
            f"has the template options {dumped.template_options}, and the probe's had {fitted.template_options}"
        )
    if fitted.steers != dumped.steers:
        differences.append(
            "was made under other steers than the probe's" if dumped.steers else "lacks the probe's steers"
        )
    for difference in differences:
        warnings.warn(f"the dump {difference}, so the probe is also tested across that change", stacklevel=1)
