"""Writes a model with random weights in the shape of Llama-3.1-8B, so that a GPU can be measured without downloads."""

import argparse

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from workloads import vocabulary

SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.manual_seed(0)
    with torch.device(args.device):
        config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=args.layers)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(args.folder)
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["<pad>", *vocabulary()])}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(args.folder)
