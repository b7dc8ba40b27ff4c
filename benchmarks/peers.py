"""What people write by hand with transformers, and with nnsight. Each steer here is a `UnitSteer`."""

from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import transformers

from inputs import CHOICES

_CPU_BATCH_TOKENS = 1024  # in a batch of a dump, with its padding
_GPU_BATCH_TOKENS = 16 * 1024


class Hooks:
    """Runs all prompts in one left-padded batch for each steer, with logits for the last token only."""

    def __init__(self, name, dtype, device):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        self.decoder = self.model.base_model
        self.blocks = next(module for module in self.decoder.modules() if isinstance(module, torch.nn.ModuleList))
        self.choices = self.tokenizer.convert_tokens_to_ids(CHOICES)

    def encode(self, prompts):
        """Returns the model's inputs, each [prompts, tokens]."""
        batch = self.tokenizer(prompts, padding=True, return_tensors="pt").to(self.model.device)
        mask = batch["attention_mask"]
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        return {"input_ids": batch["input_ids"], "attention_mask": mask, "position_ids": positions}

    def score(self, prompts, steer):
        return self.score_each(prompts, [steer])

    @torch.inference_mode()
    def score_each(self, prompts, steers):
        """Returns the probs [prompts, choices] of one batch, whose prompts take the steers in turn."""
        with self.steering_each(steers):
            output = self.model(**self.encode(prompts), use_cache=False, logits_to_keep=1)
        return output.logits[:, -1, self.choices].float().softmax(-1).cpu().numpy()

    @torch.inference_mode()
    def logprobs(self, prompt, steer, tokens):
        """Returns the logprob of each of the tokens that were generated after a prompt."""
        prompt_ids = self.tokenizer(prompt)["input_ids"]
        ids = torch.tensor([prompt_ids + tokens[:-1]], device=self.model.device)
        with self._adding([steer], answer_start=len(prompt_ids) - 1):
            [logits] = self.model(ids, use_cache=False, logits_to_keep=len(tokens)).logits  # [tokens, vocabulary]
        return logits.float().log_softmax(-1)[range(len(tokens)), tokens].cpu().numpy()

    @torch.inference_mode()
    def states(self, prompts, layers, positions):
        """Returns the states [positions of every prompt, layers, hidden]. The head does not run."""
        lengths = [len(ids) for ids in self.tokenizer(prompts)["input_ids"]]
        first_kept = -1 if positions == "last" else 0
        layer_outputs = []  # of the current batch, each [prompts, kept tokens, hidden]

        def keep(module, args, output):
            layer_outputs.append(output[:, first_kept:].clone())

        by_prompt = [None] * len(prompts)
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(self.blocks[layer].register_forward_hook(keep))
            for batch in self._batches_of_like_length(lengths):
                self.decoder(**self.encode([prompts[index] for index in batch]), use_cache=False)
                batch_states = torch.stack(layer_outputs, 2).cpu()  # [prompts, kept tokens, layers, hidden]
                for index, states in zip(batch, batch_states, strict=True):
                    by_prompt[index] = states[-lengths[index] :]  # without the padding
                layer_outputs.clear()
        return torch.cat(by_prompt).float().numpy()

    @torch.inference_mode()
    def generate(self, prompts, steers, new_tokens):
        """Returns the ids that one batch writes, in which each prompt has its own steer."""
        inputs = self.tokenizer(prompts, padding=True, return_tensors="pt").to(self.model.device)
        settings = {"do_sample": False, "max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0}
        with self._adding(steers, answer_start=-1):
            return self.model.generate(**inputs, **settings)[:, -new_tokens:].tolist()

    @contextmanager
    def steering_each(self, steers):
        """Applies relative steers during the block. A batch's prompts take them in turn."""
        with ExitStack() as stack:
            for index, steer in enumerate(steers):
                stack.enter_context(self._steering(steer, steered_prompts=slice(index, None, len(steers))))
            yield

    def _steering(self, steer, steered_prompts):
        unit = torch.tensor(steer.unit, device=self.model.device)
        tokens = -1 if steer.positions == "last" else slice(None)

        def hook(module, args, output):
            states = output[steered_prompts, tokens].float()
            output[steered_prompts, tokens] = states + steer.alpha * states.norm(dim=-1, keepdim=True) * unit

        return self.blocks[steer.layer].register_forward_hook(hook)

    @contextmanager
    def _adding(self, steers, answer_start):
        """Adds each prompt's own vector during the block, with one hook on each steered layer."""
        first_steered = answer_start if steers[0].positions == "answer" else 0

        def hook(added, module, args, output):
            output[:, first_steered:] = output[:, first_steered:].float() + added[:, None]

        with ExitStack() as stack:
            for layer in {steer.layer for steer in steers}:
                vectors = np.zeros((len(steers), len(steers[0].unit)), np.float32)  # [prompts, hidden]
                for index, steer in enumerate(steers):
                    if steer.layer == layer:
                        vectors[index] = steer.unit * steer.alpha
                added = torch.tensor(vectors, device=self.model.device)
                stack.enter_context(self.blocks[layer].register_forward_hook(partial(hook, added)))
            yield

    def _batches_of_like_length(self, lengths):
        """Yields the indices of each batch's prompts, from the longest to the shortest."""
        room = _GPU_BATCH_TOKENS if self.model.device.type == "cuda" else _CPU_BATCH_TOKENS
        waiting = list(reversed(np.argsort(lengths)))
        while waiting:
            longest = lengths[waiting[0]]
            size = max(room // longest, 1)
            yield waiting[:size]
            waiting = waiting[size:]


class CachedHooks:
    """Runs the prompts once, but for their last token. That one runs for each steer on their KV cache, many at once."""

    def __init__(self, hooks):
        self.hooks = hooks

    @torch.inference_mode()
    def prefill(self, prompts, steers_at_once):
        inputs = self.hooks.encode(prompts)
        all_but_last = {name: tensor[:, :-1] for name, tensor in inputs.items()}
        self.cache = self.hooks.decoder(**all_but_last).past_key_values
        self.cache.batch_repeat_interleave(steers_at_once)
        last = {name: tensor[:, -1:] for name, tensor in inputs.items()}
        last["attention_mask"] = inputs["attention_mask"]  # which covers the cached tokens too
        self.inputs = {name: tensor.repeat_interleave(steers_at_once, 0) for name, tensor in last.items()}

    @torch.inference_mode()
    def score(self, steers):
        """Returns the probs [prompts, steers, choices]."""
        with self.hooks.steering_each(steers):
            output = self.hooks.decoder(**self.inputs, past_key_values=self.cache)
        self.cache.crop(-1)  # forgets the steered token
        states = output.last_hidden_state[:, -1]  # [prompts x steers, hidden]
        head = self.hooks.model.lm_head.weight[self.hooks.choices]  # [choices, hidden]
        logits = states.float() @ head.float().T
        return logits.softmax(-1).unflatten(0, (-1, len(steers))).cpu().numpy()


class Nnsight:
    """Runs one trace over all prompts for each steer of the last token."""

    def __init__(self, name, dtype):
        import nnsight

        self.model = nnsight.TransformersModel(name, task="text-generation", dispatch=True, dtype=dtype, device="cpu")
        self.choices = self.model.tokenizer.convert_tokens_to_ids(CHOICES)

    def score(self, prompts, steer):
        with torch.no_grad(), self.model.trace(prompts, logits_to_keep=1, use_cache=False):
            states = self.model.model.layers[steer.layer].output
            last = states[:, -1].float()
            states[:, -1] = last + steer.alpha * last.norm(dim=-1, keepdim=True) * torch.tensor(steer.unit)
            logits = self.model.output.logits[:, -1].save()
        return logits[:, self.choices].float().softmax(-1).numpy()
