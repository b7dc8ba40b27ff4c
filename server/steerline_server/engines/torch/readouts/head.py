"""What is read through a model's head, from the last block's output. The shared and the plain path end alike."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from steerline_server.engines.choices import choice_tree
from steerline_server.engines.items import Item, Output, Promoted
from steerline_server.engines.planner.trees import NONE, Index
from steerline_server.engines.torch.allocator import in_parts
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.kernels.softmax import Softmax

_LOGITS_AT_ONCE = 1 << 24
_WEIGHTS_AT_ONCE = 1 << 22


class Head(Protocol):
    """The final norm, the unembedding, and any cap or scale after it."""

    device: torch.device
    logit_count: int
    softmax: Softmax

    def logits(self, h: torch.Tensor) -> torch.Tensor:
        """[rows, vocabulary]. Unless the head is quantised, its product is in float32 whatever the model's dtype."""
        ...

    def logits_of(self, h: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """The same for some tokens alone, [rows, tokens]."""
        ...


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Whether its `weight` is all that it multiplies by. That of a quantised layer lacks its scales, or is packed."""
    if type(module) is not torch.nn.Linear or module.state_dict().keys() - {"weight", "bias"}:
        return False
    weight = module.weight.data
    return type(weight) is torch.Tensor and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)


def float32_logits(head: torch.nn.Linear, states: torch.Tensor, tokens: torch.Tensor | slice) -> torch.Tensor:
    """The logits of `tokens`, from a head that passes `is_plain_linear`.

    In bfloat16, a logit near 20 would be rounded to a multiple of 1/8, and GPT-2's, near -100, to one of 1/2.
    """
    bias = None if head.bias is None else head.bias[tokens].float()
    return torch.nn.functional.linear(states.float(), head.weight[tokens].float(), bias)


def all_float32_logits(head: torch.nn.Linear, states: torch.Tensor) -> torch.Tensor:
    """Widens the weights a few tokens at a time, so that there is never a second copy of them."""
    logits = torch.empty(*states.shape[:-1], head.out_features, device=states.device)
    step = max(_WEIGHTS_AT_ONCE // head.in_features, 1)
    for start in range(0, head.out_features, step):
        tokens = slice(start, start + step)
        logits[..., tokens] = float32_logits(head, states, tokens)
    return logits


def score(head: Head, h: torch.Tensor, items: Sequence[Item], rows: Mapping[int, Index], outputs: list[Output]) -> None:
    """Fills in the logprobs. `rows` has, for an item, [cases, its `predicted` tokens]: which of `h` predicts each."""
    row, base, token, whole = np.concatenate([_questions(items[index], its) for index, its in rows.items()], axis=1)
    count = max([1, *(item.tokens_scored.top for item in items if item.tokens_scored)])
    logprob, kl = np.empty(len(row)), np.zeros(len(row))
    top, top_logprob = np.full((len(row), count), NONE), np.zeros((len(row), count))
    if (some := whole > 0).any():
        found = _over_the_vocabulary(head, h, row[some], base[some], token[some], count)
        logprob[some], top[some], top_logprob[some], kl[some] = found
    if (rest := ~some).any():
        (states, at_row), (tokens, at_token) = (np.unique(one[rest], return_inverse=True) for one in (row, token))
        table = head.logits_of(h[upload(states, head.device)], upload(tokens, head.device))
        logprob[rest] = table.cpu().numpy()[at_row, at_token]
    start = 0
    for index, its in rows.items():
        item, output, own = items[index], outputs[index], slice(start, start := start + its.size)
        logprobs, tops, kls = (one[own].reshape(its.shape) for one in (logprob, top[:, 0], kl))
        if item.choices:
            choice = np.array(choice_tree(item.endings).picks)[:, 0]
            output.logprobs = np.add.reduceat(logprobs, choice.searchsorted(np.arange(len(item.endings))), axis=1)
            output.top_token, kls = None if tops[0, 0] == NONE else int(tops[0, 0]), kls[:, :1]
        else:
            output.logprobs, output.greedy = logprobs.copy(), tops == item.predicted
        if item.tokens_scored and (wanted := item.tokens_scored.top):
            output.top_ids = top[own, :wanted].reshape(*its.shape, -1).copy()
            output.top_logprobs = top_logprob[own, :wanted].reshape(*its.shape, -1).copy()
        output.kl = kls.copy() if item.reads_kl else None


def lens(head: Head, states: torch.Tensor, count: int, vocabulary: int) -> torch.Tensor:
    """[rows, 2 * count]: the logprobs of the top tokens, were each state the last block's output, then their ids."""
    size = _LOGITS_AT_ONCE // head.logit_count
    return in_parts(lambda part: _top(head.logits(part).log_softmax(-1), count, vocabulary), size, states)


def promoted(head: Head, wanted: Promoted, vocabulary: int) -> Output:
    """Half the difference between the logits of a direction and of its opposite, in which the head's biases cancel."""
    states = upload(wanted.directions, head.device) * wanted.directions.shape[1] ** 0.5
    size = _LOGITS_AT_ONCE // head.logit_count
    tops = in_parts(lambda h: _top((head.logits(h) - head.logits(-h)) / 2, wanted.count, vocabulary), size, states)
    return Output(states=tops[:, None].cpu().numpy())


def _top(scores: torch.Tensor, count: int, vocabulary: int) -> torch.Tensor:
    values, ids = scores[:, :vocabulary].topk(count)
    return torch.cat([values, ids.float()], 1)


def _questions(item: Item, rows: Index) -> Index:
    """For each case and token: its row, the row to take the KL from, the token, and whether it needs every logit."""
    base, whole = np.full_like(rows, NONE), np.ones_like(rows)
    if item.reads_kl:
        base = np.where(rows == rows[:, :1], rows[0, 0], NONE) if item.choices else base * 0 + rows[0]
    elif item.choices and item.choices.logits_suffice and all(len(choice) == 1 for choice in item.endings):
        whole[item.choices.baseline :] = 0
    return np.stack(np.broadcast_arrays(rows, base, np.array(item.predicted), whole)).reshape(4, -1)


def _over_the_vocabulary(
    head: Head, h: torch.Tensor, row: Index, base: Index, token: Index, count: int
) -> tuple[NDArray[np.float32], Index, NDArray[np.float32], NDArray[np.float32]]:
    """Each token's logprob, its row's top tokens with theirs, and KL(base, row), from a few rows' logits at a time."""
    pairs, pair = np.unique((base + 1) * len(h) + row, return_inverse=True)  # by base, so that a part needs few
    order, step = np.argsort(pair, kind="stable"), max(_LOGITS_AT_ONCE // head.logit_count // 2, 1)
    bounds = pair[order].searchsorted(np.arange(0, len(pairs) + step, step))
    logprobs, kls = torch.empty(len(row), device=head.device), torch.zeros(len(pairs), device=head.device)
    top_logprobs = torch.empty(len(pairs), count, device=head.device)  # all made beforehand: see `in_parts`
    tops = torch.empty_like(top_logprobs, dtype=torch.int64)

    def fill(part: slice, questions: slice) -> None:
        bases, rows = np.divmod(pairs[part], len(h))
        compared, asked = np.flatnonzero(bases > 0), order[questions]
        needed, places = np.unique(np.concatenate([rows, bases[compared] - 1]), return_inverse=True)
        own, against = (upload(one, head.device) for one in np.split(places, [len(rows)]))
        logits = head.logits(h[upload(needed, head.device)])
        ranked = logits.topk(count).indices if count > 1 else None
        log_p, best = head.softmax.logprobs(logits)
        tops[part] = (best[:, None] if ranked is None else ranked)[own]
        top_logprobs[part] = log_p[own[:, None], tops[part]]
        at_row, at_token = (upload(one, head.device) for one in (pair[asked] - part.start, token[asked]))
        logprobs[questions] = log_p[own[at_row], at_token]
        if len(compared):
            kls[part][compared[0] :] = head.softmax.divergences(log_p, against, own[compared[0] :]).clamp_min(0)

    for index, start in enumerate(range(0, len(pairs), step)):
        fill(slice(start, start + step), slice(*bounds[index : index + 2].tolist()))
    logprob, top, top_logprob, kl = (one.cpu().numpy() for one in (logprobs, tops, top_logprobs, kls))
    return logprob[np.argsort(order)], top[pair], top_logprob[pair], kl[pair]
