"""Starting vLLM for `steerline serve --engine vllm`."""

import gc
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import torch
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.weight_utils import (
    filter_duplicate_safetensors_files,
    filter_files_not_needed_for_inference,
)
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from steerline_data.errors import SteerlineError
from steerline_server.engines.checkpoint import Checkpoint, find_checkpoint
from steerline_server.engines.checkpoint.dtypes import stored_dtype
from steerline_server.engines.checkpoint.errors import cannot_load, loading
from steerline_server.engines.checkpoint.model_files import PROCESSOR_FILES
from steerline_server.engines.torch.models.fit import check_fit
from steerline_server.engines.torch.models.loading import default_dtype, dtype_named, load_model
from steerline_server.engines.torch.models.model_class import auto_class, outline
from steerline_server.engines.vllm.options import KEY

# vLLM's flags that would make the server's results differ from what it records or promises, each with its advice.
_RESERVED_FLAGS = {
    "model": "give MODEL before the --",
    "dtype": "give it before the --",
    "trust_remote_code": "give it before the --",
    "revision": "give it before the --",
    "code_revision": "every file comes from the model's one revision",
    "tokenizer_revision": "every file comes from the model's one revision",
    "hf_config_path": "every file comes from the model's one revision",
    "tokenizer": "Steerline tokenises with the model's own",
    "logprobs_mode": "logprobs are always the model's own",
}


@contextmanager
def merged(checkpoint: Checkpoint, dtype: str | None) -> Iterator[Checkpoint]:
    """Yields the checkpoint or, if it has an adapter, a temporary one with that merged as the torch engine does."""
    if not checkpoint.adapter:
        yield checkpoint
        return
    with tempfile.TemporaryDirectory(prefix="steerline-merged-") as folder:
        with loading(checkpoint.name, "it could not be saved for vLLM with its adapter merged; set TMPDIR"):
            load_model(checkpoint, dtype or _default_dtype(checkpoint), "cpu").save_pretrained(folder)
            checkpoint.tokenizer.save_pretrained(folder)
            for name in PROCESSOR_FILES:
                if file := checkpoint.base.file(name):
                    shutil.copyfile(file, Path(folder, name))
        gc.collect()  # vLLM sizes its cache by the memory that is free
        yield find_checkpoint(folder, checkpoint.trust_remote_code)


def engine_config(checkpoint: Checkpoint, dtype: str | None, max_steers: int, flags: Sequence[str]) -> VllmConfig:
    """Returns vLLM's configuration, with the plugin on."""
    args = _parse_flags(flags)
    args.model = checkpoint.base.name
    args.dtype = dtype or _default_dtype(checkpoint)
    precision = dtype_named(args.dtype)
    args.revision = checkpoint.base.commit
    args.tokenizer_revision = checkpoint.base.commit
    # vLLM would prefer Mistral's own files. The revision of a folder does not cover those weights, and our tokens
    # come from transformers.
    for option in ("config_format", "load_format", "tokenizer_mode"):
        if getattr(args, option) == "auto":
            setattr(args, option, "hf")
    if checkpoint.base.commit is None:
        _check_no_other_weights(checkpoint)
    if current_platform.is_cpu() and args.nnodes == 1 and not checkpoint.quantization:
        _check_fits_in_host_memory(checkpoint, precision)
    args.trust_remote_code = checkpoint.trust_remote_code
    args.language_model_only = True
    args.disable_log_stats = True
    args.max_logprobs = -1  # the service has a limit of its own
    plugin_options = args.additional_config.get(KEY, {}) | {"max_steers": max_steers, "_reads": True}
    args.additional_config = args.additional_config | {KEY: plugin_options}
    try:
        config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)  # for a server's sizes of batch
    except (ValueError, ImportError) as error:
        cause = " ".join(str(error).split())
        if checkpoint.quantization:
            remedy = "the unquantised model"
            if precision == torch.float32:  # in which many quantised products do not run
                remedy = f"--dtype bfloat16 or {remedy}"
            reason = f"vLLM refuses its options, or its quantisation, for which use {remedy}. ({cause})"
            raise cannot_load(checkpoint.name, reason) from None
        _refuse_flags(cause)
    if "options" not in config.additional_config[KEY]:
        raise SteerlineError(f"vLLM did not load our plugin; if VLLM_PLUGINS is set, add {KEY} to it")
    return config


def _parse_flags(flags: Sequence[str]) -> AsyncEngineArgs:
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    parser.error = _refuse_flags
    given = parser.parse_args(list(flags))
    for name, advice in _RESERVED_FLAGS.items():
        if getattr(given, name) != parser.get_default(name):
            _refuse_flags(f"--{name.replace('_', '-')} cannot be passed on; {advice}")
    return AsyncEngineArgs.from_cli_args(given)


def _refuse_flags(message: str) -> NoReturn:
    raise SteerlineError(f"vLLM's options: {message}")


def _check_no_other_weights(checkpoint: Checkpoint) -> None:
    """Refuses a folder with stray weights. vLLM finds a folder's weights by their endings, and not their names."""
    folder = Path(checkpoint.base.name)
    safetensors_files = [str(path) for path in folder.glob("*.safetensors")]
    read_by_vllm = filter_duplicate_safetensors_files(safetensors_files, str(folder), SAFE_WEIGHTS_INDEX_NAME)
    if not read_by_vllm:
        read_by_vllm = filter_files_not_needed_for_inference([str(path) for path in folder.glob("*.bin")])
    if others := sorted(set(map(Path, read_by_vllm)) - set(checkpoint.base.weights())):
        raise cannot_load(checkpoint.name, f"vLLM would read {others[0].name} as part of it; move that file elsewhere")


def _check_fits_in_host_memory(checkpoint: Checkpoint, dtype: torch.dtype) -> None:
    """Refuses weights for which the system would kill vLLM's worker without a word."""
    try:
        parameters = outline(checkpoint, auto_class(checkpoint)).num_parameters()
    except (ValueError, TypeError, AttributeError, ImportError):  # vLLM runs some models that transformers cannot
        return
    check_fit(checkpoint.name, parameters, dtype, torch.device("cpu"))


def _default_dtype(checkpoint: Checkpoint) -> str:
    """Chooses as the torch engine does. vLLM's "auto" would turn a float32 checkpoint into half precision."""
    if current_platform.is_cpu():
        return default_dtype(checkpoint, torch.device("cpu"))
    stored = stored_dtype(checkpoint)
    return str(stored).removeprefix("torch.") if stored in current_platform.supported_dtypes else "float32"
