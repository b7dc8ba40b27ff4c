"""Readers of other tools' sparse autoencoders."""

from pathlib import Path

from steerline_data.errors import SteerlineError
from steerline_data.readers.saes.files import Found, Weights, as_settings
from steerline_data.readers.saes.gemma_scope import read_gemma_scope
from steerline_data.readers.saes.saelens import read_saelens
from steerline_data.readers.saes.sparsify import read_sparsify
from steerline_data.sae_settings import SaeSettings
from steerline_data.sites import check_site

_READERS = {
    "sae_weights.safetensors": read_saelens,
    "sae.safetensors": read_sparsify,
    "params.safetensors": read_gemma_scope,
    "params.npz": read_gemma_scope,
}


def read_sae(
    path: Path, site: str | None, layer: int | None, center: bool | None, bos: bool | None
) -> tuple[Weights, SaeSettings]:
    """`path` is the SAE's folder, or a file in it."""
    path.stat()
    folder = path if path.is_dir() else path.parent
    file = path if path.name in _READERS else next((folder / n for n in _READERS if (folder / n).is_file()), None)
    if path.suffix == ".npz":
        weights, found = read_gemma_scope(path)
    elif file and (path in (folder, file) or path.suffix == ".json"):
        weights, found = _READERS[file.name](file)
    else:
        raise SteerlineError(f"it is no SAE; give the folder of one, which holds one of {', '.join(_READERS)}")
    _supply(found, "site", site and check_site(site))
    _supply(found, "layer", layer)
    if found.get("site") in ("heads", "neurons"):  # TransformerLens centres only what is written to the stream
        found.pop("center", None)
    _supply(found, "center", center)
    if bos is not None:
        found["bos"] = bos
    if not found.keys() >= {"site", "layer"}:
        raise SteerlineError(
            "neither its files nor their path say where it reads; give its site and layer, "
            "as in --sae NAME=PATH@resid_post:12"
        )
    return weights, as_settings(found)


def _supply(found: Found, name: str, given: object) -> None:
    """Takes a setting from the user where the files lack it, and refuses one that contradicts them."""
    if given is None:
        return
    if found.get(name) not in (None, given):
        raise SteerlineError(f"its {name} is {found[name]!r}, not {given!r}")
    found[name] = given
