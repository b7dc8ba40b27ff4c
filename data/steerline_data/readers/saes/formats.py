"""Choosing an SAE's reader, and completing the settings in its files with the user's."""

from pathlib import Path

import pydantic

from steerline_data.errors import SteerlineError
from steerline_data.readers.saes.files import SaeWeights, StatedSettings, StoredSae
from steerline_data.readers.saes.gemma_scope import read_gemma_scope
from steerline_data.readers.saes.saelens import read_saelens
from steerline_data.readers.saes.sparsify import read_sparsify
from steerline_data.sae_settings import SaeSettings
from steerline_data.sites import SITES_WITH_HEADS, check_site

_READERS = {  # by the name of the file of weights
    "sae_weights.safetensors": read_saelens,
    "sae.safetensors": read_sparsify,
    "params.safetensors": read_gemma_scope,
    "params.npz": read_gemma_scope,
}


def read_sae(
    path: Path, *, site: str | None, layer: int | None, center: bool | None, bos: bool | None
) -> tuple[SaeWeights, SaeSettings]:
    """Returns the weights and the settings of the SAE whose folder, weights or config is at `path`."""
    weights, stated = _read_files(path)
    if site is not None:
        _supply(stated, "site", check_site(site))
    _supply(stated, "layer", layer)
    if stated.get("site") in (*SITES_WITH_HEADS, "neurons"):  # TransformerLens centres only the stream's writers
        stated.pop("center", None)
    _supply(stated, "center", center)
    if bos is not None:
        stated["bos"] = bos
    return weights, _validated(stated)


def _read_files(path: Path) -> StoredSae:
    path.stat()  # raises the system's own error for a path that is not there
    if path.suffix == ".npz":
        return read_gemma_scope(path)
    if path.name in _READERS:
        return _READERS[path.name](path)
    if path.is_dir() or path.suffix == ".json":
        folder = path if path.is_dir() else path.parent
        for name, read in _READERS.items():
            if (folder / name).is_file():
                return read(folder / name)
    raise SteerlineError(f"it is no SAE; give the folder of one, which holds one of {', '.join(_READERS)}")


def _supply(stated: StatedSettings, name: str, given: object) -> None:
    """Takes a setting from the user where the files lack it, and refuses one that contradicts them."""
    if given is None:
        return
    if stated.get(name) not in (None, given):
        raise SteerlineError(f"its {name} is {stated[name]!r}, not {given!r}")
    stated[name] = given


def _validated(stated: StatedSettings) -> SaeSettings:
    if "site" not in stated or "layer" not in stated:
        raise SteerlineError(
            "neither its files nor their path say where it reads; give its site and layer, "
            "as in --sae NAME=PATH@resid_post:12"
        )
    try:
        return SaeSettings.model_validate(stated)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise SteerlineError(f"its {fault['loc'][0]} is {fault['input']!r:.40}: {fault['msg'].lower()}") from None
