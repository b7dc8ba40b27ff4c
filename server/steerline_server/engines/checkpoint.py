"""Finding a model: its configuration, its tokenizer, and a name and revision to record."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import GatedRepoError
from transformers.utils.hub import cached_file

from steerline_data.errors import SteerlineError


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str
    config: Any
    tokenizer: Any
    stop_tokens: frozenset[int]
    trust_remote_code: bool

    @property
    def max_tokens(self) -> int:
        # State-space and ALiBi models state no limit of their own.
        return int(getattr(self.config.get_text_config(), "max_position_embeddings", None) or 1 << 15)


def find_checkpoint(model: str, trust_remote_code: bool = False) -> Checkpoint:
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    folder = Path(model).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else model
    with loading(model):
        config_file = Path(cached_file(name, "config.json") or "")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # The hub's cache keeps each file under snapshots/<commit>/.
    revision = _fingerprint(folder) if folder.is_dir() else config_file.parent.name
    return Checkpoint(name, revision, config, tokenizer, _stop_tokens(name, config, tokenizer), trust_remote_code)


@contextmanager
def loading(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error.__cause__, GatedRepoError):
            advice = "it is gated: accept its terms on huggingface.co, then run `hf auth login` or set HF_TOKEN"
        elif "trust_remote_code" in str(error):
            advice = "it has code of its own; read that, and if you trust it, use `steerline serve --trust-remote-code`"
        else:
            advice = "give the hub name, or the folder, of a causal language model with safetensors weights"
        raise SteerlineError(f"cannot load {model!r}; {advice}. ({str(error).strip().splitlines()[0]})") from None


def _stop_tokens(name: str, config: Any, tokenizer: Any) -> frozenset[int]:
    """Chat models often name the token that ends a turn only in their generation config."""
    sources = [tokenizer, config.get_text_config()]
    with suppress(OSError):
        sources.append(transformers.GenerationConfig.from_pretrained(name))
    named = (getattr(source, "eos_token_id", None) for source in sources)
    return frozenset(token for ids in named for token in ([ids] if isinstance(ids, int) else ids or ()))


def _fingerprint(folder: Path) -> str:
    """Changes when a folder is trained over, so that a dump is not resumed with other weights."""
    files = sorted(
        path for path in folder.iterdir() if path.suffix in {".safetensors", ".json", ".jinja", ".model", ".py"}
    )
    listing = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return "local-" + hashlib.sha256(repr(listing).encode()).hexdigest()[:16]
