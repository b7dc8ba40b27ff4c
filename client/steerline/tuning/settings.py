"""What a search is run with, and so what its folder must agree with before it is resumed."""

from steerline.records import Info
from steerline_data.errors import SteerlineError
from steerline_data.trait import Trait
from steerline_data.tuned.description import given_fields
from steerline_data.tuning import METHODS, TuneSpec

_VERSION = 1  # of the search. Raise it when a stage changes, so that no folder mixes the stages of two.


def checked_methods(spec: TuneSpec, info: Info) -> tuple[str, ...]:
    """Returns the methods that were asked for, or else all that the server has."""
    can_train = "gradients" in info.readouts
    if spec.methods is None:
        return METHODS if can_train else ("means",)
    if "train" in spec.methods and not can_train:
        raise SteerlineError(
            f"the {info.engine} engine does not support 'gradients' for this model, which the method 'train' needs; "
            "use the method 'means'"
        )
    return tuple(method for method in METHODS if method in spec.methods)


def search_settings(
    spec: TuneSpec, trait: Trait, info: Info, methods: tuple[str, ...], judge: str
) -> dict[str, object]:
    return {
        "version": _VERSION,
        "trait": given_fields(trait),
        "model": info.model,
        "revision": info.revision,
        "dtype": info.dtype,
        "engine": info.engine,
        "judge": judge,
        "methods": methods,
        "seed": spec.seed,
        "max_tokens": spec.max_tokens,
        "template_options": spec.template_options,
        "bos": spec.bos,
    }
