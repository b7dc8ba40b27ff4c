"""Models with random weights, which need no download. Their tokenizer has a token for each word of the workloads."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from inputs import vocabulary

SHAPES = {
    "random-llama-8b": {
        "num_hidden_layers": 32,
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "near-empty": {  # so narrow that all the time is the host's
        "num_hidden_layers": 32,
        "vocab_size": 512,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
    "random-small": {
        "num_hidden_layers": 4,
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}


def random_model(name, parent, device="cpu"):
    """Returns the path of the model's folder in `parent`, after writing it if it is not there."""
    folder = parent / name
    if not (folder / "tokenizer.json").exists():
        _write_weights(SHAPES[name], folder, device)
        _write_tokenizer(folder)
    return str(folder.resolve())


def _write_weights(shape, folder, device):
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(**shape, max_position_embeddings=8192)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def _write_tokenizer(folder):
    ids = {word: index for index, word in enumerate(["<pad>", "<unk>", *vocabulary()])}
    tokenizer = Tokenizer(models.WordLevel(ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
