"""Starting vLLM for `steerline serve --engine vllm`."""

import gc
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.weight_utils import (
    filter_duplicate_safetensors_files,
    filter_files_not_needed_for_inference,
)
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from steerline_data.errors import SteerlineError
from steerline_server.engines.checkpoint import Checkpoint, find_checkpoint
from steerline_server.engines.checkpoint.dtypes import stored_dtype
from steerline_server.engines.checkpoint.errors import cannot_load, loading
from steerline_server.engines.checkpoint.model_files import PROCESSOR_FILES
from steerline_server.engines.torch.models.fit import check_fit
from steerline_server.engines.torch.models.loading import default_dtype, dtype_named, load_model
from steerline_server.engines.torch.models.model_class import auto_class, outline
from steerline_server.engines.vllm.client import cpu_defaults
from steerline_server.engines.vllm.client.flags import parse_flags, refuse_flags
from steerline_server.engines.vllm.options import KEY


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
    args, chosen = parse_flags(flags)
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
    weight_bytes = None
    if current_platform.is_cpu():
        cpu_defaults.choose_mode(args, chosen)
        if args.nnodes == 1 and not checkpoint.quantization:
            weight_bytes = _weights_in_host_memory(checkpoint, precision)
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
        refuse_flags(cause)
    if "options" not in config.additional_config[KEY]:
        raise SteerlineError(f"vLLM did not load our plugin; if VLLM_PLUGINS is set, add {KEY} to it")
    if weight_bytes is not None:
        cpu_defaults.limit_kv_cache(config, chosen, weight_bytes)
    return config


def _check_no_other_weights(checkpoint: Checkpoint) -> None:
    """Refuses a folder with stray weights. vLLM finds a folder's weights by their endings, and not their names."""
    folder = Path(checkpoint.base.name)
    safetensors_files = [str(path) for path in folder.glob("*.safetensors")]
    read_by_vllm = filter_duplicate_safetensors_files(safetensors_files, str(folder), SAFE_WEIGHTS_INDEX_NAME)
    if not read_by_vllm:
        read_by_vllm = filter_files_not_needed_for_inference([str(path) for path in folder.glob("*.bin")])
    if others := sorted(set(map(Path, read_by_vllm)) - set(checkpoint.base.weights())):
        raise cannot_load(checkpoint.name, f"vLLM would read {others[0].name} as part of it; move that file elsewhere")


def _weights_in_host_memory(checkpoint: Checkpoint, dtype: torch.dtype) -> int | None:
    """Returns their bytes, if known. Refuses weights for which the system would kill vLLM's worker without a word."""
    try:
        parameters = outline(checkpoint, auto_class(checkpoint)).num_parameters()
    except (ValueError, TypeError, AttributeError, ImportError):  # vLLM runs some models that transformers cannot
        return None
    check_fit(checkpoint.name, parameters, dtype, torch.device("cpu"))
    return parameters * dtype.itemsize


def _default_dtype(checkpoint: Checkpoint) -> str:
    """Chooses as the torch engine does. vLLM's "auto" would turn a float32 checkpoint into half precision."""
    if current_platform.is_cpu():
        return default_dtype(checkpoint, torch.device("cpu"))
    stored = stored_dtype(checkpoint)
    return str(stored).removeprefix("torch.") if stored in current_platform.supported_dtypes else "float32"


def what_is_awaited(config: VllmConfig) -> str:
    """Says what vLLM does before it can answer, and how to change that."""
    if config.model_config.enforce_eager:
        return "Waiting for vLLM to start its processes and load the weights, with nothing to compile. Allow a minute."
    if current_platform.is_cpu():
        cost = "On a CPU that may take minutes, at every start"
    else:
        cost = "That may take minutes, and less once it is cached"
    return f"Waiting for vLLM to load the weights and compile the model. {cost}; `-- --enforce-eager` skips it."
