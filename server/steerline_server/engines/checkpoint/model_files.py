"""Where a model's files come from: a folder, or one commit of a repository on the hub."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionResolutionError,
)
from transformers.utils.hub import has_file

from steerline_server.engines.checkpoint.digests import Stamp, file_digest, wait_for_next_tick
from steerline_server.engines.checkpoint.errors import cannot_load

ADAPTER_CONFIG = "adapter_config.json"
_MAIN_FILES = ("config.json", ADAPTER_CONFIG)  # a model has at least one
_OUT_OF_REACH = "the hub cannot be reached, or HF_HUB_OFFLINE is set, and that revision is not in the cache"
_REVISION_DIGITS = 32
# Each in order of preference.
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# What shapes a result, beside the weights.
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    ADAPTER_CONFIG,
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
# vLLM reads these for a model with a vision tower, even when it is given only text.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


class ModelFiles(ABC):
    """The files of a model, or of an adapter, at one revision."""

    name: str
    revision: str  # what results record
    commit: str | None = None  # the `revision` that transformers and vLLM are given

    @abstractmethod
    def file(self, name: str) -> Path | None:
        """Returns the file's path on this machine, downloading it if need be; or None if there is no such file."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Says whether there is such a file, without downloading it."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Refuses if the files may no longer be the ones that `revision` stands for."""

    def has_weights(self) -> bool:
        return any(map(self.has, self._weight_names()))

    def weights(self) -> list[Path]:
        """Returns the one file of weights, or all those that an index names."""
        main_file = self._first_of(self._weight_names())
        if main_file is None:
            raise cannot_load(self.name, f"found none of {', '.join(self._weight_names())}")
        if main_file.suffix != ".json":
            return [main_file]
        file_of_weight: dict[str, str] = json.loads(main_file.read_bytes())["weight_map"]
        paths = []
        for name in sorted(set(file_of_weight.values())):
            path = self.file(name)
            if path is None:
                raise cannot_load(self.name, f"{name} is missing; copy or download it again")
            paths.append(path)
        return paths

    def adapter_weights(self) -> Path:
        path = self._first_of(_ADAPTER_WEIGHTS)
        if path is None:
            raise cannot_load(self.name, f"it has an {ADAPTER_CONFIG}, and no {_ADAPTER_WEIGHTS[0]}")
        return path

    def _first_of(self, names: Iterable[str]) -> Path | None:
        for name in names:
            if path := self.file(name):
                return path
        return None

    def _weight_names(self) -> tuple[str, ...]:
        """Returns the names that the weights' file may have: the one that config.json gives, or the usual ones."""
        config = self.file("config.json")
        named = json.loads(config.read_bytes()).get("transformers_weights") if config else None
        return (named,) if named else _WEIGHTS


class HubRepository(ModelFiles):
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        try:
            commit = huggingface_hub.resolve_revision(name, revision=revision).resolved
        except RevisionResolutionError:
            raise cannot_load(name, _OUT_OF_REACH) from None
        self.commit = commit
        self.revision = commit
        cached = (huggingface_hub.try_to_load_from_cache(name, file, revision=commit) for file in _MAIN_FILES)
        self._downloaded_before = any(isinstance(path, str) for path in cached)

    def file(self, name: str) -> Path | None:
        cached = huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.commit)
        if cached is not None:  # the cache also knows of files that do not exist
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.commit))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A mirror's 404 may lack the header by which the library knows a missing file.
            cause = error.__cause__
            if isinstance(cause, HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND:
                return None
            # Without the hub, an earlier download is taken to be whole. A first one must not pass over an adapter.
            if self._downloaded_before:
                return None
            raise cannot_load(self.name, _OUT_OF_REACH) from None

    def has(self, name: str) -> bool:
        return bool(has_file(self.name, name, revision=self.commit))

    def check_unchanged(self) -> None:
        """Does nothing, since a commit never changes."""


class Folder(ModelFiles):
    """A folder on this machine. Its revision is a hash of the files that shape results."""

    def __init__(self, path: Path, with_code: bool) -> None:
        self._path = path
        self.name = str(path)
        self._patterns = (*SETTINGS_FILES, "*.py") if with_code else SETTINGS_FILES
        if not any(map(self.has, _MAIN_FILES)):
            raise FileNotFoundError(f"it has neither config.json nor {ADAPTER_CONFIG}")
        self._stamps = self._stamp_files()
        wait_for_next_tick(self._stamps.values())
        listing = sorted((name, file_digest(path / name, stamp)) for name, stamp in self._stamps.items())
        self.revision = "sha256-" + hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:_REVISION_DIGITS]

    def file(self, name: str) -> Path | None:
        return self._path / name if self.has(name) else None

    def has(self, name: str) -> bool:
        return (self._path / name).is_file()

    def check_unchanged(self) -> None:
        if self._stamp_files() != self._stamps:
            raise cannot_load(
                self.name, "its files changed while they were being read; start again when they are whole"
            )

    def _stamp_files(self) -> dict[str, Stamp]:
        files = [path for pattern in self._patterns for path in self._path.glob(pattern) if path.is_file()]
        if self.has_weights():
            files += self.weights()
        if self.has(ADAPTER_CONFIG):
            files.append(self.adapter_weights())
        return {path.relative_to(self._path).as_posix(): Stamp.of(path) for path in files}


def find_files(model: str, revision: str | None, trust_remote_code: bool) -> ModelFiles:
    """Takes `model` as a folder if there is one, and otherwise as a name on the hub."""
    path = Path(model).expanduser()
    if path.is_file():
        raise cannot_load(model, "it is a file; give the folder that holds config.json and the weights")
    if not path.is_dir():
        can_only_be_a_path = path.is_absolute() or model.startswith(".") or model.count("/") > 1
        if can_only_be_a_path:
            raise FileNotFoundError("there is no such folder")
        return HubRepository(model, revision)
    folder = Folder(path.resolve(), trust_remote_code)
    if revision not in (None, folder.revision):
        raise cannot_load(model, f"a folder has one revision, and this one's is {folder.revision}, not {revision}")
    return folder
