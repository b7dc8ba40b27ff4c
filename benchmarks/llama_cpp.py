"""llama.cpp with a control vector, on a Llama checkpoint that is written here as GGUF, in each unquantised type."""

import json
import re
import subprocess
from pathlib import Path

import gguf
import torch

import steerline as sl
from timing import Timed

_FILE_TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "float16": gguf.GGMLQuantizationType.F16,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
}
_TRIAL_TOKENS = 16
_MILLISECONDS = re.compile(r"eval time =\s*([\d.]+) ms")  # which it prints for the prompt, and for the other tokens


class LlamaCpp:
    """Runs `llama-completion` from the folder `programs`. Its time is its own count, which leaves out the loading."""

    def __init__(self, programs, hooks, folder):
        self._program = Path(programs, "llama-completion")
        self._folder = folder
        self._files = {name: folder / f"{name}.gguf" for name in _FILE_TYPES}
        for name, path in self._files.items():
            write_model(hooks.model, hooks.tokenizer, path, name)
        self.file_type = None  # the fastest, once it has generated

    def generate(self, prompt, steer, new_tokens):
        """Returns the greedy text, under a steer of all positions."""
        if self.file_type is None:
            seconds = {name: self._run(name, prompt, steer, _TRIAL_TOKENS).seconds for name in self._files}
            self.file_type = min(seconds, key=seconds.get)
        return self._run(self.file_type, prompt, steer, new_tokens)

    def _run(self, file_type, prompt, steer, new_tokens):
        control_vector = self._folder / "control.gguf"
        sl.Vectors({"v": {steer.layer: steer.unit * steer.alpha}}).save(control_vector)
        command = [self._program, "--offline", "--model", self._files[file_type], "--control-vector", control_vector]
        command += ["--prompt", prompt, "--no-display-prompt", "-no-cnv", "--ctx-size", 512]
        command += ["--predict", new_tokens, "--temp", 0, "--ignore-eos", "--threads", torch.get_num_threads()]
        ran = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
        milliseconds = _MILLISECONDS.findall(ran.stderr)
        if ran.returncode or len(milliseconds) != 2:
            raise RuntimeError(f"llama.cpp failed: {ran.stderr[-500:]}")
        return Timed(ran.stdout, sum(map(float, milliseconds)) / 1000)


def write_model(model, tokenizer, path, file_type):
    """Writes one of transformers' SmolLM2 models as GGUF, with its matrices in a type of `_FILE_TYPES`."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers turns each number with the one half a head further on, and llama.cpp with its neighbour.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored_type = _FILE_TYPES[file_type if weight.ndim == 2 else "float32"]
        stored = gguf.quantize(weight.numpy(), stored_type)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, tokenizer):
    """Describes SmolLM2's byte-level tokenizer."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
