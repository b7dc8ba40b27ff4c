"""Each call of a recorded search, done again by batched transformers with forward hooks."""

import itertools
import math
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM

_GENERATING_BATCH = 64
_SCORING_BATCH = 16
_BETA = 2.0  # of the preference between a pair's replies, as `train` has it


class Replies:
    """Prompts with spans to be predicted, padded on the right, which a causal model needs no mask for."""

    def __init__(self, prompts, spans=("reply",)):
        width = max(len(prompt.token_ids) for prompt in prompts)
        ids = torch.zeros(len(prompts), width, dtype=torch.long)
        self.predicts = torch.zeros(len(prompts), width - 1, dtype=torch.bool)  # the positions that are steered, too
        for number, prompt in enumerate(prompts):
            ids[number, : len(prompt.token_ids)] = torch.tensor(prompt.token_ids)
            for span in spans:
                start, stop = _ends(prompt.spans[span])
                self.predicts[number, start - 1 : stop - 1] = True
        self.ids = ids[:, :-1]
        self.targets = ids[:, 1:][self.predicts]

    def means(self, values):
        """Returns each reply's mean, given a value for each token of all of them."""
        return torch.stack([part.mean() for part in values.split(self.predicts.sum(1).tolist())])


class Hooks:
    def __init__(self, name, dtype):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False)
        self.differences = []  # between each text's mean likelihood, or KL, here and in Steerline
        self.added = {}  # by layer: [hidden] for every text or, in a generation, [texts, 1, hidden]
        self.steered = None  # [texts, tokens] or, in a generation, None: there each pass steers its last token
        for layer, block in enumerate(self.model.get_decoder().layers):
            block.register_forward_hook(partial(self._add, layer))

    def warm_up(self):
        self._generate([([1, 2, 3], {})], {"temperature": 1.0, "top_p": 1.0, "max_tokens": 2})

    def _add(self, layer, module, args, states):
        if layer not in self.added:
            return states
        added = self.added[layer].to(states.dtype)
        if self.steered is None:
            states[:, -1:] += added
            return states
        return states + self.steered[..., None] * added

    def _compare(self, means, steerlines):
        self.differences += np.abs(means.numpy() - np.asarray(steerlines, float)).tolist()

    def _logprobs(self, replies, added):
        """Returns [the replies' tokens, vocabulary]. The head runs only where a token counts."""
        self.added, self.steered = added, replies.predicts
        final = self.model.get_decoder()(input_ids=replies.ids, use_cache=False).last_hidden_state
        return self.model.lm_head(final[replies.predicts]).log_softmax(1, dtype=torch.float32)

    def _likelihoods(self, replies, added):
        return replies.means(self._logprobs(replies, added).gather(1, replies.targets[:, None])[:, 0])

    @torch.inference_mode()
    def complete(self, call):
        texts = []
        for row, case, ids in call.result.select("row", "case", "prompt_ids").rows():
            steers = call.options["cases"][case] if case else call.prompts[row].steers
            texts.append((ids, _additions(steers, call.options["vectors"])))
        batches = math.ceil(len(texts) / _GENERATING_BATCH)
        for batch in _parts(texts, math.ceil(len(texts) / batches)):
            self._generate(batch, call.options)

    def _generate(self, texts, options):
        width = max(len(ids) for ids, _ in texts)
        ids = torch.tensor([[0] * (width - len(ids)) + ids for ids, _ in texts])
        mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids, _ in texts])
        nothing = torch.zeros(self.model.config.hidden_size)
        layers = {layer for _, added in texts for layer in added}
        self.added = {
            layer: torch.stack([added.get(layer, nothing) for _, added in texts])[:, None] for layer in layers
        }
        self.steered = None
        sampling = {"do_sample": True, "temperature": options["temperature"], "top_p": options["top_p"], "top_k": 0}
        self.model.generate(ids, attention_mask=mask, max_new_tokens=options["max_tokens"], **sampling)

    @torch.inference_mode()
    def capture(self, call):
        self.added = {}
        for numbers in _of_like_length(call.prompts):
            replies = Replies([call.prompts[number] for number in numbers])
            layers = self.model.get_decoder()(input_ids=replies.ids, use_cache=False, output_hidden_states=True)
            weights = replies.predicts / replies.predicts.sum(1, keepdim=True)
            torch.einsum("lpth,pt->plh", torch.stack(layers.hidden_states).float(), weights)

    @torch.inference_mode()
    def logprobs(self, call):
        """Gives the judge its likelihoods."""
        for numbers in _of_like_length(call.prompts):
            replies = Replies([call.prompts[number] for number in numbers], call.options["spans"])
            self._compare(self._likelihoods(replies, {}), [call.result[number].mean() for number in numbers])

    @torch.inference_mode()
    def loss(self, call):
        """Gives the screen its likelihoods, and a lone steer its KL."""
        vectors = call.options["vectors"]
        for numbers in _of_like_length(call.prompts):
            replies = Replies([call.prompts[number] for number in numbers])
            ours = call.result.filter(call.result["row"].is_in(numbers)).sort("row")
            unsteered = self._logprobs(replies, {})
            if "steers" in call.options:
                steered = self._logprobs(replies, _additions(call.options["steers"], vectors))
                kl = replies.means((unsteered.exp() * (unsteered - steered)).sum(1))
                self._compare(kl, ours.drop_nulls("case")["kl"])
            for case, steers in call.options.get("cases", {}).items():
                nll = -self._likelihoods(replies, _additions(steers, vectors))
                self._compare(nll, ours.filter(case=case)["nll"])

    def train(self, call):
        """Takes as many steps, on batches of the same size, and measures the held-out pairs as often."""
        trained = call.result
        held_out = Replies([reply for number in trained.held_out for reply in call.prompts[number]])
        pairs = [pair for number, pair in enumerate(call.prompts) if number not in trained.held_out]
        size = min(call.options["batch_size"], len(pairs))
        full_parts = [part for part in _parts(pairs, size) if len(part) == size]
        batches = [Replies([reply for pair in part for reply in pair]) for part in full_parts]
        hidden = self.model.config.hidden_size
        added = {layer: torch.zeros(hidden, requires_grad=True) for layer in call.options["layers"]}
        adam = torch.optim.Adam(added.values(), lr=call.options["learning_rate"])
        with torch.no_grad():
            later_batches = batches[1 : len(trained.history) - 1]
            unsteered = {batch: self._likelihoods(batch, {}) for batch in [held_out, *later_batches]}

        def loss_of(batch):
            likelihoods = self._likelihoods(batch, added)
            if batch not in unsteered:  # the first step, whose vectors are still zero
                unsteered[batch] = likelihoods.detach()
            gains = likelihoods - unsteered[batch]
            preference = torch.nn.functional.logsigmoid(_BETA * (gains[0::2] - gains[1::2]))
            return -(likelihoods[0::2] + preference).mean()

        for held_out_loss, batch in zip(trained.history["held_out_loss"][1:], itertools.cycle(batches), strict=False):
            adam.zero_grad()
            loss_of(batch).backward()
            adam.step()
            if held_out_loss is not None:
                with torch.no_grad():
                    loss_of(held_out)


def _ends(span):
    """Takes a prompt's span, or one that `tokenize` returned."""
    return (span.start, span.stop) if isinstance(span, range) else span


def _additions(steers, vectors):
    """Returns what the steers add, by layer."""
    return {
        layer: steer.alpha * torch.tensor(vectors[steer.vector][layer]) for steer in steers for layer in steer.layers
    }


def _of_like_length(prompts):
    """Returns batches of the prompts' numbers, each ascending, so that little is padded."""
    by_length = sorted(range(len(prompts)), key=lambda number: len(prompts[number].token_ids))
    return [sorted(numbers) for numbers in _parts(by_length, _SCORING_BATCH)]


def _parts(members, size):
    return [members[first : first + size] for first in range(0, len(members), size)]
