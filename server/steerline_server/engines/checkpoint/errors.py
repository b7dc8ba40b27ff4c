"""Turns the libraries' errors while a model loads into one line with a remedy."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from safetensors import SafetensorError

from steerline_data.errors import SteerlineError

_LONGEST_CAUSE = 400  # characters
_WHAT_LOADS = "give the hub name, or the folder, of a causal language model or of a LoRA adapter"


def cannot_load(model: str, reason: str) -> SteerlineError:
    return SteerlineError(f"cannot load {model!r}; {reason}")


@contextmanager
def loading(model: str, advice: str = _WHAT_LOADS) -> Iterator[None]:
    """Refuses the model if the block raises a library's error, with `advice` unless the error calls for better."""
    try:
        yield
    except SteerlineError:
        raise
    except (pickle.UnpicklingError, EOFError):
        # PyTorch's own words advise loading it unsafely.
        reason = "a .bin file is damaged, or holds more than tensors; save the weights as safetensors"
        raise cannot_load(model, reason) from None
    except (OSError, ValueError, LookupError, TypeError, ImportError, RuntimeError, SafetensorError) as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            advice = "it is gated: accept its terms on huggingface.co, then run `hf auth login` or set HF_TOKEN"
        elif isinstance(error, RevisionNotFoundError):
            advice = "the hub has no such revision of it; give a branch, a tag or a commit"
        elif isinstance(error, SafetensorError):
            advice = "a file of its weights is damaged or incomplete; copy or download it again"
        elif "trust_remote_code" in str(error):
            advice = "it has code of its own; read that, and if you trust it, use `steerline serve --trust-remote-code`"
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
        raise cannot_load(model, f"{advice}. ({cause})") from None
