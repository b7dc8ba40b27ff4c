"""Tiny models that bitsandbytes has quantised."""

import shutil

import pytest
import torch
import transformers as tf

from support.reference import Reference


def save_quantised(source, folder, bits):
    """Saves the model in 4 or 8 bits. Returns a reference that has the same weights, as float32."""
    bitsandbytes = pytest.importorskip("bitsandbytes")  # which `make gpu-check` does not need
    shutil.copytree(source, folder, dirs_exist_ok=True)
    settings = tf.BitsAndBytesConfig(load_in_8bit=bits == 8, load_in_4bit=bits == 4)
    model = tf.AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, device_map="cpu")
    model.save_pretrained(folder)
    reference = Reference(source)
    for path, weight in model.named_parameters():
        if weight.dtype == torch.uint8:
            widened = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
            reference.model.get_parameter(path).data = widened
        elif weight.dtype == torch.int8:
            reference.model.get_parameter(path).data = weight.data * weight.SCB[:, None] / 127
    return reference
