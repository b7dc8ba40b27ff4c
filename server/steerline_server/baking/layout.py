"""Where a checkpoint keeps each writer, and what its configuration lets us add."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from steerline_data.errors import SteerlineError
from steerline_server.baking.stored_tensors import Stored
from steerline_server.baking.writers import EMBEDDINGS, Writer
from steerline_server.engines.checkpoint import Checkpoint
from steerline_server.engines.torch.models.architectures import FAMILIES, decoder_blocks
from steerline_server.engines.torch.models.model_class import auto_class, outline

# The families in which a setting gives a writer a bias, in transformers and in vLLM alike. Qwen3 has
# `attention_bias` too, but vLLM gives its output projection none.
_WITH_BIAS_SETTINGS = ("llama", "granite", "smollm3")
_BIAS_SETTINGS = {"attention": "attention_bias", "mlp": "mlp_bias"}
_ALWAYS_TIED = ("cohere", "cohere2")  # vLLM passes over a head of their own


class StoredModule(NamedTuple):
    """The names of a module's tensors in the files."""

    weight: str
    bias: str  # which the files may lack
    is_transposed: bool  # whether the weight is [inputs, hidden], as that of an embedding or of GPT-2 is


class TiedHead(NamedTuple):
    name: str  # of the tensor that it needs, to stand by itself
    embeddings: str  # the tensor that it shares


class Layout:
    def __init__(self, checkpoint: Checkpoint, tensors: Mapping[str, Stored]) -> None:
        self.model_type = checkpoint.config.model_type
        if self.model_type not in FAMILIES:
            raise SteerlineError(
                f"bake does not know where the type {self.model_type!r} writes to its stream; export the steer"
            )
        self._checkpoint = checkpoint
        self._tensors = tensors
        self._sites = FAMILIES[self.model_type].block
        self._model = outline(checkpoint, auto_class(checkpoint))
        self._module_names = {module: name for name, module in self._model.named_modules()}

    @property
    def multiplier(self) -> float:
        """Returns the factor on what attention and the MLP return, as a block adds that to the stream."""
        setting = self._sites.multiplier
        return float(getattr(self._model.config, setting)) if setting else 1.0

    @property
    def norms_the_writers(self) -> bool:
        return self._sites.norms_outputs

    def modules(self, writer: Writer) -> list[StoredModule]:
        """Returns the writer's module or, for the embeddings, those of the tokens and of any positions."""
        if writer == EMBEDDINGS:
            return [self._stored(module) for module in self._embeddings()]
        block = decoder_blocks(self._model)[writer.layer]
        path = self._sites.heads if writer.kind == "attention" else self._sites.neurons
        module = dict(block.named_modules()).get(path or "")
        if not isinstance(module, torch.nn.Linear | Conv1D):
            raise SteerlineError(
                f"layer {writer.layer} of this {self.model_type} model has experts, whose weights bake does not edit"
            )
        return [self._stored(module)]

    def bias_setting(self, writer: Writer) -> str:
        """Names the setting that gives the writer a bias, or refuses."""
        if writer == EMBEDDINGS:
            raise SteerlineError("the embeddings have no bias to hold an addition; add at a later site")
        if self.model_type not in _WITH_BIAS_SETTINGS:
            raise SteerlineError(
                f"a {self.model_type} model has no bias after its {writer.kind} to hold an addition, and no setting "
                "gives it one in both transformers and vLLM; export the steer, or serve it"
            )
        return _BIAS_SETTINGS[writer.kind]

    def biases_under(self, setting: str) -> dict[str, Stored]:
        """Returns the biases that the setting adds, in every block. Each goes into the file of its weight."""
        config = copy.deepcopy(self._checkpoint.config)
        setattr(config, setting, True)
        changed = replace(self._checkpoint, config=config)
        before = dict(self._model.named_parameters())
        biases = {}
        for name, bias in outline(changed, auto_class(changed)).named_parameters():
            if name not in before:
                stored = self._stored(self._model.get_submodule(name.removesuffix(".bias")))
                biases[stored.bias] = self._tensors[stored.weight]._replace(shape=bias.shape)
        return biases

    def tied_head(self) -> TiedHead | None:
        """Returns the head, if it shares the tokens' embeddings, or refuses one that cannot be parted from them."""
        head = self._model.get_output_embeddings()
        embeddings = self._model.get_input_embeddings()
        if head.weight is not embeddings.weight:
            return None
        if self.model_type in _ALWAYS_TIED:
            raise SteerlineError(
                f"a {self.model_type} model's embeddings are its head too, which the projection would change; "
                "project at the sites attn_out and mlp_out"
            )
        return TiedHead(f"{self._module_names[head]}.weight", self._stored(embeddings).weight)

    def _embeddings(self) -> list[torch.nn.Module]:
        embeddings = [
            module for module in self._model.get_decoder().modules() if isinstance(module, torch.nn.Embedding)
        ]
        hidden = self._model.config.get_text_config().hidden_size
        if any(module.embedding_dim != hidden for module in embeddings):
            raise SteerlineError("this model's embeddings are not as wide as its stream, and bake does not edit them")
        return list(embeddings)

    def _stored(self, module: torch.nn.Module) -> StoredModule:
        """Finds the module in the files, where its name may have another start: GPT-2's has no `transformer.`."""
        decoder_name = self._module_names[self._model.get_decoder()]
        ending = f"{self._module_names[module].removeprefix(decoder_name)}.weight"  # ".layers.3.mlp.down_proj.weight"
        names = [name for name in self._tensors if f".{name}".endswith(ending)]
        if len(names) != 1:
            raise SteerlineError(f"bake needs one tensor whose name ends in {ending}, and the files have {len(names)}")
        [weight] = names
        bias = weight.removesuffix("weight") + "bias"
        return StoredModule(weight, bias, is_transposed=not isinstance(module, torch.nn.Linear))
