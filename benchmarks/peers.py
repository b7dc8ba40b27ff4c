"""What people write by hand with transformers. A cell is a steer of the last token: (unit vector, layer, alpha)."""

from contextlib import ExitStack

import torch
import transformers

from workloads import CHOICES


class Hooks:
    """All prompts in one left-padded batch for each steer, with logits for the last token only."""

    def __init__(self, name, dtype):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self.choices = self.tokenizer.convert_tokens_to_ids(CHOICES)

    def encode(self, prompts):
        batch = self.tokenizer(prompts, padding=True, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"], (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)

    @torch.inference_mode()
    def score(self, prompts, cell):
        ids, mask, positions = self.encode(prompts)
        with self.steering(cell, slice(None)):
            output = self.model(ids, mask, positions, use_cache=False, logits_to_keep=1)
        return output.logits[:, -1, self.choices].float().softmax(-1).numpy()

    def steering(self, cell, rows):
        unit, layer, alpha = cell

        def hook(module, args, h):
            last = h[rows, -1].float()
            h[rows, -1] = last + alpha * last.norm(dim=-1, keepdim=True) * torch.tensor(unit)

        return self.model.model.layers[layer].register_forward_hook(hook)


class Cached:
    """The prompts run once, but for their last token. That one runs for each steer on their KV cache, many at once."""

    def __init__(self, hooks):
        self.hooks = hooks

    @torch.inference_mode()
    def prefill(self, prompts, cells_at_once):
        ids, mask, positions = self.hooks.encode(prompts)
        self.cache = self.hooks.model.model(ids[:, :-1], mask[:, :-1], positions[:, :-1]).past_key_values
        self.cache.batch_repeat_interleave(cells_at_once)
        self.inputs = [part.repeat_interleave(cells_at_once, 0) for part in (ids[:, -1:], mask, positions[:, -1:])]

    @torch.inference_mode()
    def score(self, cells):
        """[prompts, cells, choices]"""
        model = self.hooks.model
        with ExitStack() as stack:
            for index, cell in enumerate(cells):
                stack.enter_context(self.hooks.steering(cell, slice(index, None, len(cells))))
            h = model.model(*self.inputs, past_key_values=self.cache).last_hidden_state[:, -1]
        self.cache.crop(-1)
        logits = h.float() @ model.lm_head.weight[self.hooks.choices].float().T
        return logits.softmax(-1).unflatten(0, (-1, len(cells))).numpy()
